"""The part of the store protocol that only the SQL databases share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from duly.model.errors import InvalidArguments, LeaseLost
from duly.stores.protocol import ClaimRequest, ExchangeResult, Groups, Lease, OnWait
from duly.stores.sql.transaction import MOST_IDS, Transaction
from duly.stores.sql.writer import Mode, SqlWriter
from duly.stores.tables.history import HistoryTable, TableHistory
from duly.stores.tables.store import InterpretedStore, TableStore, replay
from duly.stores.transactional import TransactionalEnqueue

T = TypeVar("T")


class SqlStore(TableStore):
    DATABASE: str
    _IDS_AT_ONCE = MOST_IDS

    @abstractmethod
    def _transactional(self) -> TransactionalEnqueue: ...

    def transactional(self, database: str) -> TransactionalEnqueue:
        if database != self.DATABASE:
            raise InvalidArguments(
                f"connection= is a {database} connection, and this app keeps its jobs in "
                f"{self.DATABASE}. Pass a connection to the database that the app's URL names."
            )
        return self._transactional()


class InterpretedSqlStore(SqlStore, InterpretedStore):
    """SQLite and MySQL."""

    def __init__(self, history_table: Callable[[SqlWriter], HistoryTable]) -> None:
        super().__init__()
        self.history = TableHistory(
            lambda work: self._run("read", lambda db: work(history_table(db))),
            lambda work: self._run("write", lambda db: work(history_table(db))),
        )

    @abstractmethod
    def _run(self, mode: Mode, work: Callable[[SqlWriter], T]) -> T:
        """Runs the work in a transaction, and again if an attempt fails."""

    def exchange(
        self, owner: str, turn: int, writes: Groups, request: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        def work(db: SqlWriter) -> ExchangeResult:
            sql = f"SELECT turn, answer FROM $owners WHERE id = ? AND NOT revoked {db.LOCK}"
            if not (last := db.row(sql, owner)):
                raise LeaseLost(owner)
            if turn <= last[0]:
                refused, claimed = msgspec.json.decode(last[1]) if turn == last[0] else ([], [])
                return replay(db, owner, refused, claimed)
            refused = db.settle(writes, owner)
            jobs, next_due = self._claimer.claim(db, owner, request, request.slots)
            answer = msgspec.json.encode([refused, [job.id for job in jobs]]).decode()
            db.write("UPDATE $owners SET turn = ?, answer = ? WHERE id = ?", turn, answer, owner)
            return ExchangeResult(db.now / 1000, refused, jobs, next_due)

        return self._run_exchange(request, work)

    def _run_exchange(self, request: ClaimRequest, work: Callable[[SqlWriter], T]) -> T:
        return self._run("write", work)

    def _read(self, work: Callable[[Transaction], T]) -> T:
        return self._run("read", work)

    def _renew(self, leases: Sequence[Lease]) -> None:
        self._run("write", lambda db: renew(db, leases))


def renew(db: SqlWriter, leases: Sequence[Lease]) -> None:
    for lease in leases:
        values = db.after(lease.ttl), lease.info, lease.owner
        if lease.new and not db.row("SELECT 1 FROM $owners WHERE id = ?", lease.owner):
            sql = "INSERT INTO $owners (expires, info, id, answer) VALUES (?, ?, ?, ?)"
            db.write(sql, *values, "[[],[]]")
        else:
            sql = "UPDATE $owners SET expires = ?, info = ? WHERE id = ? AND NOT revoked"
            db.write(sql, *values)


class OwnDatabase(msgspec.Struct):
    """The store's own database, to tell whether a caller's connection leads to it."""

    name: str
    identify: Callable[[], tuple[Any, ...]]
    identity: tuple[Any, ...] = ()


def elsewhere(found: object, ours: str) -> InvalidArguments:
    return InvalidArguments(
        f"connection= leads to {found}, and this app keeps its jobs in {ours}, so no worker would "
        "see what it wrote. Pass a connection to the database that the app's URL names."
    )
