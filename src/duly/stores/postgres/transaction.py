"""A read: several statements that see one moment."""

from functools import lru_cache
from typing import Any

from duly.stores.borrowed import numbered
from duly.stores.postgres import schema
from duly.stores.postgres.link import PostgresLink
from duly.stores.sql.transaction import Transaction

# The time-outs let the server end the read of a process that has stalled.
_SETTINGS = schema.PLANNER | {
    "statement_timeout": "5s",
    "idle_in_transaction_session_timeout": "5s",
}
_SET = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())


@lru_cache(512)
def spelled(sql: str, namespace: str) -> bytes:
    return numbered(schema.for_namespace(sql, namespace)).encode()


class Read(Transaction):
    def __init__(self, link: PostgresLink, namespace: str) -> None:
        self._link = link
        self._namespace = namespace
        *_, opened = link.ask(
            [
                (b"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ()),
                (spelled(f"SELECT $clock(), version, {_SET} FROM $format", namespace), ()),
            ]
        )
        [(self.now, self.version, *_)] = link.rows(opened)

    def rows(self, sql: str, *values: object) -> list[Any]:
        [result] = self._link.ask([(spelled(sql, self._namespace), values)])
        return self._link.rows(result)

    def end(self) -> None:
        self._link.ask([(b"COMMIT", ())])
