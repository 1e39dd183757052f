"""Duly's own transactions. Each states the settings that it relies on, since the server, the
role or the last user of a pooled connection may have chosen others."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from duly.model.terms import Term
from duly.stores.caller_connection import numbered
from duly.stores.postgres import schema
from duly.stores.postgres.connection import PostgresConnection, Request
from duly.stores.postgres.terms import Condition, containing
from duly.stores.records import dump
from duly.stores.sql.transaction import UNEXPIRED, Transaction

_LANE = "$jobs WHERE lane <> '' AND lane = asked.name"
COMMIT: Request = b"COMMIT", ()
# The caller keeps its own deadline, which grows with the size of the write. It needs warnings.
_WRITING = {"statement_timeout": "0", "client_min_messages": "warning"}


def _begin(mode: str, settings: dict[str, str]) -> Callable[[PostgresConnection], list[Request]]:
    # The search path keeps an application's functions from standing in for built-in ones.
    settings = {"search_path": "pg_catalog, pg_temp", **settings}
    calls = ", ".join(f"pg_catalog.set_config('{k}', '{v}', true)" for k, v in settings.items())
    begin = f"BEGIN ISOLATION LEVEL {mode}".encode(), ()
    before_17 = f"SELECT {calls}".encode(), ()
    since_17 = f"SELECT {calls}, pg_catalog.set_config('transaction_timeout', '0', true)".encode()
    return lambda connection: [begin, (since_17, ()) if connection.version >= 17 else before_17]


# It does not ask for READ WRITE: a database that is read-only by default is full or being retired.
begin_write = _begin("READ COMMITTED", _WRITING)
_READING = {
    # Only with its values can a query be matched to a partial index.
    "plan_cache_mode": "force_custom_plan",
    # A search takes one core, and leaves the others to claims.
    "max_parallel_workers_per_gather": "0",
    # These let the server end the transaction of a process that has stalled.
    "statement_timeout": "5s",
    "idle_in_transaction_session_timeout": "5s",
}
begin_read = _begin("REPEATABLE READ READ ONLY", schema.PLANNER | _READING)
begin_migration = _begin(
    "READ COMMITTED",
    _WRITING | {"lock_timeout": "0", "idle_in_transaction_session_timeout": "30s"},
)


@lru_cache(512)
def render(sql: str, namespace: str) -> bytes:
    return numbered(schema.for_namespace(sql, namespace)).encode()


def query(connection: PostgresConnection, sql: str, *values: object) -> list[Any]:
    """One query of the server's catalog, which works whether or not Duly is set up."""
    *_, result, _ = connection.ask([*begin_read(connection), (sql.encode(), values), COMMIT])
    return connection.rows(result)


class Read(Transaction):
    """Several statements that see one moment. If it is `quick`, each has its own transaction."""

    def __init__(self, connection: PostgresConnection, namespace: str, quick: bool = False) -> None:
        self._connection = connection
        self._namespace = namespace
        self._quick = quick
        self._is_open = False
        [(self.now, self.version)] = self.rows("SELECT $clock(), version FROM $format")

    def rows(self, sql: str, *values: object) -> list[Any]:
        begin = [] if self._is_open else begin_read(self._connection)
        self._is_open = not self._quick
        requests = [*begin, (render(sql, self._namespace), values), *[COMMIT] * self._quick]
        return self._connection.rows(self._connection.ask(requests)[len(begin)])

    def containing(self, columns: Sequence[str], terms: Sequence[Term]) -> Condition:
        return containing(columns, terms)

    def first_jobs(self, lanes: Sequence[str], limit: int) -> list[list[tuple[int, str]]]:
        sql = f"""SELECT place, at, id
            FROM jsonb_array_elements_text(CAST(? AS text)::jsonb)
                WITH ORDINALITY AS asked (name, place),
            LATERAL (SELECT at, id FROM {_LANE} ORDER BY at, id LIMIT ?) AS found"""
        return list(map(sorted, _by_place(self.rows(sql, dump(lanes), limit), len(lanes))))

    def first_records(self, spans: Sequence[tuple[str, str]], limit: int) -> list[dict[str, str]]:
        sql = f"""SELECT place, name, value
            FROM jsonb_array_elements(CAST(? AS text)::jsonb)
                WITH ORDINALITY AS asked (span, place),
            LATERAL (SELECT name, value FROM $records WHERE name >= span->>0 AND name < span->>1
                AND {UNEXPIRED} ORDER BY name LIMIT ?) AS found"""
        rows = self.rows(sql, dump(spans), self.now, limit)
        return [dict(sorted(found)) for found in _by_place(rows, len(spans))]

    def end(self) -> None:
        if self._is_open:
            self._connection.ask([COMMIT])


def _by_place(rows: Sequence[Any], count: int) -> list[list[Any]]:
    """Each row starts with the place, from 1, of the question that it answers."""
    answers: list[list[Any]] = [[] for _ in range(count)]
    for row in rows:
        answers[row[0] - 1].append(row[1:])
    return answers
