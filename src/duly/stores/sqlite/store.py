"""The store protocol on SQLite."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from duly.stores.borrowed import Script
from duly.stores.changes import Insert
from duly.stores.protocol import Clock, check_format, to_milliseconds
from duly.stores.sql import changes
from duly.stores.sql.stepwise import StepwiseStore
from duly.stores.sql.store import Doze, elsewhere
from duly.stores.sql.transaction import Mode, Writer
from duly.stores.sqlite import schema
from duly.stores.sqlite.database import Database

T = TypeVar("T")


class SqliteStore(StepwiseStore):
    DATABASE = "SQLite"

    def __init__(self, path: str, namespace: str, clock: Clock = time.time) -> None:
        super().__init__()
        self._path = path
        self._namespace = namespace
        self._clock = clock
        self._database = Database(path, namespace, clock)

    def migrate(self) -> None:
        self._database.close()  # Connecting is what sets the file up and checks its format.
        self.now()

    def migration(self) -> list[str]:
        return [schema.for_namespace(sql, self._namespace) for sql in schema.STATEMENTS]

    def erase(self) -> None:
        self._run("write", lambda db: [db.rows(f"DROP TABLE {t}") for t in schema.TABLES])
        self._database.close()

    def close(self) -> None:
        self._database.close()

    def _run(self, mode: Mode, work: Callable[[Writer], T]) -> T:
        return self._database.run(mode, work)

    @contextmanager
    def _listening(self, queues: Sequence[str]) -> Iterator[Doze]:
        with ExitStack() as stack:
            yield self._database.bells.listen(queues, stack)

    def _enlist(self, inserts: Sequence[Insert]) -> Script:
        # The store's own connection stays out of it: the caller may hold the file's one lock.
        [(_, _, file), *_] = yield "PRAGMA database_list", ()
        if not file or Path(os.fsdecode(file)).resolve() != Path(self._path).resolve():
            raise elsewhere(file or "a database in memory", self._path)
        # A write comes first, since a transaction that has read can't wait for that lock.
        touch = "UPDATE $format SET version = version RETURNING version"
        try:
            [(version,)] = yield schema.for_namespace(touch, self._namespace), ()
        except Exception as error:
            if "no such table" not in str(error):
                raise
            for statement in self.migration():
                yield statement, ()
        else:
            check_format(version, self._path)
        for rows in changes.new_rows(inserts, to_milliseconds(self._clock())):
            sql, values = changes.insertion(rows)
            yield schema.for_namespace(sql, self._namespace), values
