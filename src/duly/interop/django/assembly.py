"""Builds a project's app from its settings."""

import os
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from duly.client.app import App
from duly.interop.django import connections
from duly.interop.django.databases import url_of
from duly.interop.django.outbox.lookup import Lookup
from duly.interop.django.outbox.poller import Poller, outbox_warnings
from duly.interop.django.sandbox import under_test
from duly.interop.django.transactions import Transactions
from duly.model.errors import Error
from duly.stores import resolve
from duly.stores.memory import MemoryStore
from duly.stores.protocol import Store

_KEYS = ("url", "database", "namespace", "max_connections", "history")


def options() -> dict[str, Any]:
    given = getattr(settings, "DULY", {})
    if not isinstance(given, dict) or given.keys() - set(_KEYS):
        raise ImproperlyConfigured(f"settings.DULY must be a dict of only {', '.join(_KEYS)}.")
    if "database" in given and given["database"] not in settings.DATABASES:
        raise ImproperlyConfigured(
            f"DULY['database'] must be an alias in DATABASES: {', '.join(settings.DATABASES)}."
        )
    return {"url": None, "database": "default", **given}


def make_app() -> App:
    given = options()
    alias, chosen = given.pop("database"), given.pop("url") or os.environ.get("DULY_URL")
    own, problem = "", None
    try:
        own = resolve(url_of(settings.DATABASES.get(alias, {})))
    except Error as error:
        # Raised at first use. Test settings often name a database in memory, and need no other.
        problem = f"DATABASES[{alias!r}] can't hold jobs. {error} Or set DULY = {{'url': ...}}."

    app = App(chosen or own or "sqlite:///unusable", **given)
    core = app._core
    real, in_memory = core.open_store, MemoryStore()
    in_memory.keeps_history = core.history is not None

    def current_store() -> Store:
        if under_test():  # Asked at each use, since tests begin after the import.
            return in_memory
        if problem and not chosen:
            raise Error(problem)
        return real()

    core.open_store = current_store
    core.health_checks.append(
        lambda: [] if under_test() else outbox_warnings(core.namespace, outbox_is_unused)
    )
    core.framework_transaction = transactions = Transactions(core, alias, own)
    outbox_is_unused = list(settings.DATABASES) == [transactions.shared_database.alias]
    core.outbox = None if outbox_is_unused else Lookup(core)
    core.feeds += [Poller(core, each, outbox_is_unused).step for each in settings.DATABASES]
    connections.install(app)
    return app
