"""What happens as Django starts: finding jobs, and joining `migrate` and `check`."""

import logging
from typing import Any

from django import VERSION
from django.apps import AppConfig
from django.core import checks
from django.core.management import CommandError
from django.db import connections
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules

from duly.interop.django import app
from duly.interop.django.assembly import options
from duly.interop.django.sandbox import under_test
from duly.model.errors import Error
from duly.stores.urls import redact


class DulyConfig(AppConfig):  # type: ignore[misc]
    name = "duly.interop.django"
    label = "duly"

    def ready(self) -> None:
        # A LOGGING without disable_existing_loggers has just silenced the worker.
        logging.getLogger("duly").disabled = False
        # Before the project's migrations, so that those may enqueue.
        pre_migrate.connect(_migrate, sender=self)
        checks.register(_check_sqlite)
        autodiscover_modules("jobs")
        autodiscover_modules("tasks")  # Second, since a task may name a queue that those declare.


def _migrate(using: str, verbosity: int, stdout: Any, **_: object) -> None:
    if under_test() or using != options()["database"]:
        return
    try:
        app._core.store.migrate()
    except Error as error:
        raise CommandError(
            f"Duly's store was not set up, and nothing was migrated. {error}"
        ) from None
    if verbosity:
        stdout.write(f"Duly's store is ready: {redact(app._core.url)}\n")


def _check_sqlite(**_: object) -> list[Any]:
    alias = app._core.ambient.alias
    if under_test() or not alias or connections[alias].vendor != "sqlite":
        return []
    mode = connections[alias].settings_dict["OPTIONS"].get("transaction_mode")
    if str(mode).upper() in ("IMMEDIATE", "EXCLUSIVE"):
        return []
    return [
        checks.Warning(
            "Workers write to this SQLite file, so a transaction that reads and then writes "
            "may fail with 'database is locked'.",
            hint=f"Add 'OPTIONS': {{'transaction_mode': 'IMMEDIATE'}} to DATABASES[{alias!r}]."
            if VERSION >= (5, 1)
            else "Give jobs a file of their own: DULY = {'url': 'sqlite:///duly.db'}.",
            id="duly.W001",
        )
    ]
