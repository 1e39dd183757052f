"""Reads and writes the outbox's table, in each of a project's databases."""

import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DatabaseError, connections, router, transaction
from django.db.models import Min, Q, Sum
from msgspec.structs import asdict

from duly.interop.django.manual_commits import is_manual
from duly.interop.django.outbox.rows import Row
from duly.model.errors import Error

ColumnValues = Mapping[str, Collection[str]]  # A row matches if any column has one of its values.
# SQLite's words, and the codes of PostgreSQL, MySQL and Oracle.
_NO_TABLE = re.compile(r"no such table|^42P01|\(1146,|ORA-00942")
_WITHOUT_BODY = [name for name in Row.__struct_fields__ if name != "body"]
_CONNECT_TIMEOUT = 5


class NoTable(Error):
    """A database has no outbox."""


def outbox_aliases() -> list[str]:
    """The databases that have an outbox once they are migrated."""
    if not apps.is_installed("duly.interop.django"):
        return []
    return [
        alias
        for alias, entry in connections.settings.items()
        if entry["ENGINE"] != "django.db.backends.dummy"
        and router.allow_migrate_model(alias, _model())
    ]


def _model() -> Any:
    # Looked up late, since this module is imported before Django has loaded any model.
    return apps.get_model("duly", "OutboxRow")


class Table:
    """Uses this thread's connection, and names it in every query, so no router can divert one."""

    def __init__(self, alias: str, namespace: str) -> None:
        self.alias = alias
        self._namespace = namespace

    def add(self, rows: Sequence[Row]) -> None:
        if self.alias not in outbox_aliases():  # No relay would ever look here.
            raise self._missing()
        ours = {"id": None, "alias": self.alias, "namespace": self._namespace}
        with self._rows() as table:
            for row in rows:
                table.bulk_create([table.model(**asdict(row) | ours)])  # It sends no signal.

    def due(self, limit: int, only: ColumnValues, skip: ColumnValues) -> list[Row]:
        """The oldest rows, without their bodies."""
        with self._rows() as table:
            found = table.filter(_any_of(only), retry_at__lte=time.time()).exclude(_any_of(skip))
            heads = found.order_by("id").values(*_WITHOUT_BODY)[:limit]
            return [Row(**head | {"alias": self.alias}) for head in heads]

    def bodies(self, rows: Sequence[Row]) -> dict[int, bytes]:
        with self._rows() as table:
            found = table.filter(id__in=[row.id for row in rows]).values_list("id", "body")
            return {row_id: _bytes(body) for row_id, body in found}

    def with_key_prefix(self, prefix: str) -> list[Row]:
        with self._rows() as table:
            found = table.filter(key__startswith=prefix).values(*Row.__struct_fields__)
            return [Row(**it | {"alias": self.alias, "body": _bytes(it["body"])}) for it in found]

    def exists(self) -> bool:
        """Unlike a query that fails, asking this leaves an open transaction usable."""
        return _model()._meta.db_table in connections[self.alias].introspection.table_names()

    def ids_of(self, keys: Collection[str]) -> dict[str, int]:
        with self._rows() as table:
            return dict(table.filter(key__in=keys).values_list("key", "id"))

    def has_group(self, groups: Collection[str]) -> bool:
        with self._rows() as table:
            return bool(table.filter(group__in=groups).exists())

    def delete(self, ids: Collection[int]) -> None:
        # One by one, or MySQL may scan the table, and wait for every open transaction's rows.
        atomic = transaction.atomic(self.alias) if len(ids) > 1 else nullcontext()
        with self._rows() as table, atomic:
            for row_id in sorted(ids):
                # `delete` would load the row, and tell the project's signal receivers.
                table.model.objects.filter(id=row_id)._raw_delete(self.alias)

    def postpone(self, row: Row, until: float, error: str = "") -> None:
        with self._rows() as table:
            table.filter(id=row.id).update(retry_at=until, error=error)

    def backlog(self) -> tuple[int, float]:
        """How many jobs could be relayed now, and when the first was enqueued."""
        with self._rows() as table:
            found = table.filter(retry_at=0).aggregate(total=Sum("jobs"), first=Min("created"))
        return found["total"] or 0, found["first"] or time.time()

    def count(self) -> int:
        """How many jobs it holds, with those whose relay has been put off."""
        with self._rows() as table:
            return table.aggregate(total=Sum("jobs"))["total"] or 0

    def errors(self, limit: int) -> list[tuple[int, str]]:
        with self._rows() as table:
            return list(table.exclude(error="").order_by("id").values_list("id", "error")[:limit])

    @contextmanager
    def _rows(self) -> Iterator[Any]:
        # A row whose alias has left the settings goes to whichever one now leads to it.
        others = [alias for alias in settings.DATABASES if alias != self.alias]
        table = _model().objects.using(self.alias)
        try:
            yield table.filter(namespace=self._namespace).exclude(alias__in=others)
        except DatabaseError as error:
            cause = error.__cause__
            code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
            if _NO_TABLE.search(f"{code} {error}"):
                raise self._missing() from None
            raise

    def _missing(self) -> NoTable:
        return NoTable(
            f"The database {self.alias!r} has no table duly_outbox, so its transactions can't "
            f"hold a job or a signal. {how_to_make_outbox(self.alias)}"
        )


def how_to_make_outbox(alias: str) -> str:
    first = ""
    if not apps.is_installed("duly.interop.django"):
        first = "add 'duly.interop.django' to INSTALLED_APPS, and "
    elif alias not in outbox_aliases():
        first = "have your database routers' allow_migrate accept the app 'duly' there, and "
    flag = "" if alias == "default" else f" --database={alias}"
    return f"To make the table, {first}run `python manage.py migrate{flag}`."


def _bytes(body: Any) -> bytes:
    return body.encode() if isinstance(body, str) else bytes(body)


def _any_of(columns: ColumnValues) -> Any:
    condition = Q()
    for column, values in columns.items():
        if values:
            condition |= Q(**{f"{column}__in": list(values)})
    return condition


def separate_connection(alias: str) -> Any:
    """One that sees only what is committed, commits each statement, and belongs to no pool."""
    connection = connections.create_connection(alias)
    entry = connection.settings_dict
    options = {key: value for key, value in entry["OPTIONS"].items() if key != "pool"}
    if connection.vendor in ("postgresql", "mysql"):
        options.setdefault("connect_timeout", _CONNECT_TIMEOUT)
    if connection.vendor == "mysql":
        options["isolation_level"] = "read committed"
    connection.settings_dict = {**entry, "AUTOCOMMIT": True, "OPTIONS": options}
    return connection


@contextmanager
def outside_transactions() -> Iterator[None]:
    """Replaces, meanwhile, each of this thread's connections that could see an uncommitted row."""
    replaced = {}
    for alias in outbox_aliases():
        theirs = connections[alias]
        level = str(theirs.settings_dict["OPTIONS"].get("isolation_level")).lower()
        if theirs.in_atomic_block or is_manual(theirs) or level == "read uncommitted":
            replaced[alias], connections[alias] = theirs, separate_connection(alias)
    try:
        yield
    finally:
        for alias, theirs in replaced.items():
            ours, connections[alias] = connections[alias], theirs
            ours.close()


def drop_if_broken(alias: str) -> None:
    """After a query has failed, so that the next one reconnects."""
    connection = connections[alias]
    if connection.connection and not connection.in_atomic_block and not connection.is_usable():
        connection.close()
