"""The store protocol on MongoDB."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pymongo import UpdateOne
from pymongo.errors import OperationFailure

from duly.model.errors import Error, LeaseLost
from duly.model.jobs import State
from duly.model.terms import Term
from duly.runtime.sending import about_to_send
from duly.stores.backoff import WriteNumbers
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.durability import Durability
from duly.stores.migrations import MIGRATION_TIMEOUT, check_format, check_revision
from duly.stores.mongodb import health, schema
from duly.stores.mongodb.chunks import in_chunks, next_chunk
from duly.stores.mongodb.connection import Document, MongoConnection
from duly.stores.mongodb.errors import standalone
from duly.stores.mongodb.history import MongoHistoryTable
from duly.stores.mongodb.reader import MongoReader
from duly.stores.mongodb.server import Server
from duly.stores.mongodb.terms import reads_payloads
from duly.stores.mongodb.writer import EXCHANGE_RECEIPT, MongoWriter
from duly.stores.protocol import (
    ClaimRequest,
    Cursor,
    ExchangeResult,
    Groups,
    Lease,
    OnWait,
    SearchStep,
    ServerMetrics,
)
from duly.stores.tables import interpreter
from duly.stores.tables.history import TableHistory
from duly.stores.tables.store import InterpretedStore, replay

T = TypeVar("T")

_RECEIPTS_KEPT = 300
_FOLDED_AT_ONCE = 5000
_HEADER = {"version": 1, "revision": 1, "now": {"$toLong": "$$NOW"}}


class MongoStore(InterpretedStore):
    wait_sees_all = True

    def __init__(self, url: str, namespace: str, clock: Clock | None = None) -> None:
        super().__init__()
        self._server = Server(url, namespace)
        self._namespace = namespace
        self._clock = clock
        self._numbers = WriteNumbers()
        self._migrations = schema.MIGRATIONS
        self.latest_revision = len(self._migrations)
        self._reads_payloads: bool | None = None  # Asked at the first search.
        self.history = TableHistory(
            lambda work: self._read(lambda db: work(MongoHistoryTable(db.connection))),
            lambda work: self._write(lambda db: work(MongoHistoryTable(db.connection))),
        )

    def _apply_each(self, groups: Groups) -> list[bool]:
        def work(most: int, db: MongoWriter) -> list[bool] | None:
            # An earlier try whose commit is still on its way conflicts with this one's receipt.
            last = db.receipts.get(sender)
            applied: list[bool] = last["held"] if last and last["number"] == number else []
            if chunk := next_chunk(groups, len(applied), most):
                applied = applied + db.apply_each(chunk)
                expires = db.after(_RECEIPTS_KEPT)
                db.write_receipt(sender, number=number, held=applied, expires=expires)
            return applied if len(applied) == len(groups) else None

        with self._numbers.next() as (sender, number):
            return in_chunks(lambda most: self._write(partial(work, most)), len(groups))

    def exchange(
        self, owner: str, turn: int, writes: Groups, request: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        def work(most: int, db: MongoWriter) -> ExchangeResult | None:
            if db.lock_lease(owner) is None:
                raise LeaseLost(owner)
            last = db.receipts.get(receipt := EXCHANGE_RECEIPT + owner) or {}
            applied = last.get("held", [])
            if turn < last.get("number", 0):
                return replay(db, owner, [], [])
            if turn > last.get("number", 0):
                applied = []
                db.receipts.put(receipt, number=turn, claimed=None, expires=None)
            elif (claimed := last.get("claimed", [])) is not None:  # None if chunks remain.
                return replay(db, owner, _refused(applied), claimed)
            applied = applied + db.apply_each(next_chunk(writes, len(applied), most), owner)
            if len(applied) < len(writes):
                db.write_receipt(receipt, held=applied)
                return None
            jobs, next_due = self._claimer.claim(db, owner, request, min(request.slots, most))
            db.write_receipt(receipt, held=applied, claimed=[job.id for job in jobs])
            return ExchangeResult(db.now / 1000, _refused(applied), jobs, next_due)

        queues = request.queues if request.slots else []
        most = max(len(writes), request.slots)
        return in_chunks(lambda most: self._write(partial(work, most), queues), most)

    def search(
        self,
        where: tuple[str, State] | str,
        terms: Sequence[Term],
        after: Cursor | None = None,
        backwards: bool = False,
    ) -> SearchStep:
        if self._reads_payloads is None:  # Outside the search's transaction, which an error ends.
            self._reads_payloads = self._quick_read(lambda db: reads_payloads(db.connection))
        return super().search(where, terms, after, backwards)

    def purge(self, limit: int = 1000) -> int:
        def work(db: MongoWriter) -> int:
            purged = interpreter.purge(db, limit)
            db.fold_receipts(limit)
            return purged

        return self._write(work)

    def revision(self) -> int:
        header = self._server.run(self._header)
        return schema.revision_of(header) if header else 0

    def migrate(self) -> None:
        found = self.revision()
        for revision, migration in enumerate(self._migrations[found:], found + 1):
            work = partial(schema.apply, revision=revision, migration=migration)
            self._server.run(work, MIGRATION_TIMEOUT)

    def erase(self) -> None:
        def attempt(connection: MongoConnection) -> None:
            # A drop waits for every open transaction, and a killed worker's lasts a minute.
            with suppress(OperationFailure):
                self._server.stalls.end_all(connection)
            schema.drop(connection)

        self._server.run(attempt, MIGRATION_TIMEOUT)

    def read_durability(self) -> Durability:
        return self._server.run(lambda connection: health.durability(self._server, connection))

    def warnings(self) -> list[str]:
        return self._quick_read(lambda db: health.warnings(self._server, db.connection))

    def server_metrics(self) -> ServerMetrics:
        return self._quick_read(lambda db: health.server_metrics(db.connection))

    def close(self) -> None:
        self._server.close()

    def disconnect(self) -> None:
        self._server.disconnect()

    def _renew(self, leases: Sequence[Lease]) -> None:
        def work(db: MongoWriter) -> None:
            db.owners.load(lease.owner for lease in leases)
            for lease in leases:
                is_new = lease.new and not db.owners.get(lease.owner)
                if is_new or db.lock_lease(lease.owner) is not None:
                    expires = db.after(lease.ttl)
                    db.owners.put(lease.owner, expires=expires, info=lease.info, revoked=False)

        self._write(work)

    def _fold_counts(self) -> None:
        self._write(lambda db: db.fold_receipts(_FOLDED_AT_ONCE))

    def _quick_read(self, work: Callable[[MongoReader], T]) -> T:
        return self._server.run(lambda it: work(MongoReader(it, self._begin(it))))

    def _read(self, work: Callable[[MongoReader], T]) -> T:
        def attempt(connection: MongoConnection) -> T:
            with connection.transaction(writes=False):
                db = MongoReader(connection, self._begin(connection))
                db.tests_terms = bool(self._reads_payloads)
                return work(db)

        return self._server.run(attempt)

    def _write(self, work: Callable[[MongoWriter], T], queues: Sequence[str] = ()) -> T:
        def attempt(connection: MongoConnection) -> T:
            locks = _claim_locks(connection, queues)
            with connection.transaction(writes=True):
                connection.write("receipts", locks)  # First, since that starts the snapshot.
                db = MongoWriter(connection, self._begin(connection))
                about_to_send()  # Only now is the driver known to have a connection.
                result = work(db)
                db.flush()
                return result

        return self._server.run(attempt)

    def _begin(self, connection: MongoConnection) -> int:
        """Checks that this release can use the store, and returns the time."""
        if not (header := self._header(connection)):
            raise Error(
                f"{self._server.name} has no collections for Duly's namespace "
                f"{self._namespace!r}. Run `duly migrate` to add them."
            )
        check_revision(schema.revision_of(header), self.latest_revision, self._server.name)
        return to_milliseconds(self._clock()) if self._clock else int(header["now"])

    def _header(self, connection: MongoConnection) -> Document | None:
        """None if the store is not set up."""
        if found := connection.find("format", {}, _HEADER, limit=1):
            check_format(found[0]["version"], self._server.name)
            return found[0]
        with connection.limit():
            hello = connection.database.client.admin.command("hello")
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise standalone(self._server.name)
        return None


def _claim_locks(connection: MongoConnection, queues: Sequence[str]) -> list[UpdateOne]:
    """A write for each queue, on which its claimants conflict. A claim is safe without it.

    Claimants all want the same first jobs, and MongoDB can't skip those that are locked. This way
    the loser finds out before it has done any work, and a slow winner can't be overtaken.
    """
    if not queues:
        return []
    # Only queues with a ready job, or idle workers would wait for each other to find nothing.
    ready = {"queue": {"$in": queues}, "state": "ready"}
    with connection.limit():
        contested = sorted(connection.collection("jobs").distinct("queue", ready))
    return [UpdateOne({"_id": f"claims/{q}"}, {"$inc": {"version": 1}}, True) for q in contested]


def _refused(applied: Sequence[bool]) -> list[int]:
    return [position for position, succeeded in enumerate(applied) if not succeeded]
