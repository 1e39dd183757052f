"""The store protocol on MySQL and MariaDB."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from duly.runtime.forks import PerProcess
from duly.runtime.sending import about_to_send
from duly.stores.backoff import WriteNumbers
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.durability import Durability
from duly.stores.migrations import MIGRATION_TIMEOUT, check_format, check_revision
from duly.stores.mysql import health, polls, schema
from duly.stores.mysql.connection import MysqlConnection
from duly.stores.mysql.crowding import Crowding
from duly.stores.mysql.history import MysqlHistoryTable
from duly.stores.mysql.migrations import Migrations
from duly.stores.mysql.options import read_url
from duly.stores.mysql.transaction import MysqlTransaction, any_due, bind
from duly.stores.mysql.transactional import IDENTITY, MysqlEnqueue
from duly.stores.protocol import ClaimRequest, Groups, HeartbeatResult, Lease, ServerMetrics
from duly.stores.server import MissingTables, Server, unmigrated
from duly.stores.sql.store import InterpretedSqlStore, OwnDatabase
from duly.stores.sql.transaction import Transaction
from duly.stores.sql.writer import Mode, SqlWriter
from duly.stores.tables import interpreter
from duly.stores.urls import redact

T = TypeVar("T")

_RECEIPTS_KEPT = 3600
_FOLDED_AT_ONCE = 20_000


class MysqlStore(InterpretedSqlStore):
    DATABASE = "MySQL"
    wait_sees_all = True

    def __init__(self, url: str, namespace: str, clock: Clock | None = None) -> None:
        super().__init__(MysqlHistoryTable)
        options = PerProcess(partial(read_url, url))  # No TLS context survives a monkey-patch.
        options()  # Reports a bad URL before any call.
        self._server = Server(f"MySQL at {redact(url)}", lambda: MysqlConnection(options()))
        self._namespace = namespace
        self._clock = clock
        self._numbers = WriteNumbers()
        self._crowding = Crowding(namespace)
        self._migrations = Migrations(self._server.name, namespace)
        self.latest_revision = self._migrations.latest
        self._own = OwnDatabase(self._server.name, lambda: self._read(lambda db: db.row(IDENTITY)))

    def _apply_each(self, groups: Groups) -> list[bool]:
        def work(db: MysqlTransaction) -> list[bool]:
            # This waits for an earlier try whose commit is still on its way.
            expires = db.after(_RECEIPTS_KEPT)
            sql = "INSERT INTO $receipts (sender, expires) VALUES (?, ?)"
            db.write(f"{sql} ON DUPLICATE KEY UPDATE expires = ?", sender, expires, expires)
            last, answer = db.row("SELECT number, answer FROM $receipts WHERE sender = ?", sender)
            if last >= number:
                return msgspec.json.decode(answer, type=list[bool])
            if len(groups) > 1:
                db.prefetch(groups)
            applied = [interpreter.apply(db, group) for group in groups]
            sql = "UPDATE $receipts SET number = ?, answer = ? WHERE sender = ?"
            db.write(sql, number, msgspec.json.encode(applied).decode(), sender)
            return applied

        with self._numbers.next() as (sender, number):
            return self._run("durable write", work)

    def heartbeat(self, leases: Sequence[Lease]) -> HeartbeatResult:
        if not leases:
            return super().heartbeat(leases)
        return self._run("quick write", lambda db: polls.heartbeat(db, leases))

    def peek(self, records: Sequence[str], lanes: Sequence[str]) -> dict[str, str]:
        return dict(self._poll(*polls.first_under(records, lanes, self._now_in_sql())))

    def purge(self, limit: int = 1000) -> int:
        def work(db: MysqlTransaction) -> int:
            sql = "SELECT sender FROM $receipts WHERE expires <= ? LIMIT ?"
            for sender in db.column(sql, db.now, limit):
                db.write("DELETE FROM $receipts WHERE sender = ? AND expires <= ?", sender, db.now)
            return interpreter.purge(db, limit)

        return self._run("write", work)

    def revision(self) -> int:
        return self._server.run(self._migrations.revision)

    def migrate(self) -> None:
        if self.revision() < self.latest_revision:
            self._server.run(self._migrations.apply, MIGRATION_TIMEOUT)

    def migration(self, since: int = 0) -> list[str]:
        return self._migrations.statements(since)

    def erase(self) -> None:
        tables = schema.for_namespace(", ".join(schema.TABLES), self._namespace)
        self._server.run(lambda connection: connection.ask(f"DROP TABLE IF EXISTS {tables}"))

    def read_durability(self) -> Durability:
        name = self._server.name
        return self._server.run(lambda it: health.durability(it, name, self._namespace))

    def warnings(self) -> list[str]:
        return self._server.run(lambda connection: health.warnings(connection, self._server.name))

    def server_metrics(self) -> ServerMetrics:
        def work(db: Transaction) -> ServerMetrics:
            _, clients = db.row("SHOW GLOBAL STATUS LIKE 'Threads_connected'")
            limit = db.value("SELECT @@max_connections")
            return ServerMetrics(clients=int(clients), client_limit=limit)

        return self._read(work)

    def close(self) -> None:
        self._server.close()

    def _fold_counts(self) -> None:
        # The rows that a long outage of the workers left may need several transactions.
        stop = time.monotonic() + 1
        while self._run("write", lambda db: db.fold_counts(_FOLDED_AT_ONCE)) == _FOLDED_AT_ONCE:
            if time.monotonic() > stop:
                break

    def _any_claimable(self, request: ClaimRequest) -> bool:
        is_any_due = (queues := request.queues) and self._poll(*any_due(queues, self._now_in_sql()))
        return bool(is_any_due) and super()._any_claimable(request)

    def _poll(self, sql: str, values: Sequence[object]) -> Sequence[Any]:
        """One round trip. It skips the check of the format, which each heartbeat makes."""
        try:
            return self._server.run(lambda it: it.ask(bind(it, self._namespace, sql, values)))
        except MissingTables:
            raise unmigrated(self._server.name, self._namespace) from None

    def _now_in_sql(self) -> str:
        return str(self._now() or schema.CLOCK)

    def _quick_read(self, work: Callable[[Transaction], T]) -> T:
        return self._run("quick read", work)

    def _transactional(self) -> MysqlEnqueue:
        return MysqlEnqueue(self, self._own, self._namespace, self._now())

    def _now(self) -> int | None:
        return to_milliseconds(self._clock()) if self._clock else None

    def _run_exchange(self, request: ClaimRequest, work: Callable[[SqlWriter], T]) -> T:
        queue = request.steps[-1][0] if request.slots and request.steps else ""
        return self._run("write", work, claims_from=queue)

    def _run(self, mode: Mode, work: Callable[[MysqlTransaction], T], claims_from: str = "") -> T:
        def attempt(connection: MysqlConnection) -> T:
            if not claims_from:
                return transact(connection)
            with self._crowding.turn(connection, claims_from) as release:
                return transact(connection, *release)

        def transact(connection: MysqlConnection, *after_commit: str) -> T:
            if mode.endswith("write"):
                about_to_send()
            db = MysqlTransaction(connection, self._namespace, mode)
            check_format(db.version, self._server.name)
            check_revision(db.revision, self.latest_revision, self._server.name)
            db.now = self._now() or db.now
            result = work(db)
            if db.appended:
                MysqlHistoryTable(db).append(db.appended, db.now)
            db.commit(*after_commit)
            return result

        try:
            return self._server.run(attempt)
        except MissingTables:
            raise unmigrated(self._server.name, self._namespace) from None
