"""The store protocol on PostgreSQL. The functions in sql/ do the writing; this file calls them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from duly.model.changes import Insert
from duly.model.errors import LeaseLost
from duly.model.jobs import StoredJob
from duly.runtime.sending import about_to_send
from duly.stores.backoff import WriteNumbers
from duly.stores.clock import Clock, Sleep, to_milliseconds
from duly.stores.durability import Durability
from duly.stores.migrations import MIGRATION_TIMEOUT, check_format
from duly.stores.postgres import health, migrations, schema
from duly.stores.postgres.claim_cursors import ClaimCursors
from duly.stores.postgres.connection import PostgresConnection, Request
from duly.stores.postgres.history import PostgresHistory
from duly.stores.postgres.notifier import Listener, Notifier
from duly.stores.postgres.options import read_url
from duly.stores.postgres.requests import RequestEncoder, single_job
from duly.stores.postgres.transaction import COMMIT, Read, begin_write, render
from duly.stores.postgres.transactional import IDENTITY, PostgresEnqueue
from duly.stores.protocol import (
    ClaimRequest,
    ExchangeResult,
    Groups,
    Lease,
    OnWait,
    ServerMetrics,
)
from duly.stores.records import dump
from duly.stores.server import TIMEOUT, MissingTables, Server, unmigrated
from duly.stores.sql.store import OwnDatabase, SqlStore
from duly.stores.sql.transaction import Transaction, marks
from duly.stores.sql.writer import plain_removals
from duly.stores.urls import redact

T = TypeVar("T")


class _Reply(Struct):
    now: int
    refused: list[int] = []
    jobs: list[StoredJob] | None = None  # None if they need a second call.
    next_due: int | None = None
    pages: int = 0
    repeated: bool = False


_decode_reply = msgspec.json.Decoder(_Reply).decode


class PostgresStore(SqlStore):
    DATABASE = "PostgreSQL"
    latest_revision = schema.LATEST_REVISION
    _SEARCHED_AT_ONCE = 20_000

    def __init__(self, url: str, namespace: str, clock: Clock | None = None) -> None:
        name, connect = f"PostgreSQL at {redact(url)}", partial(PostgresConnection, read_url(url))
        self._namespace, self._schema = namespace, schema.name_of(namespace)
        self._clock = clock
        self._server = Server(name, connect)
        self._listener = Listener(name, connect, self._schema)
        self._notifier = Notifier(self._schema)
        self._numbers = WriteNumbers()
        self._cursors = ClaimCursors()
        self._own = OwnDatabase(name, lambda: self._read(lambda db: db.row(IDENTITY)))
        self.history = PostgresHistory(self._rows, self._call)

    def _apply_each(self, groups: Groups) -> list[bool]:
        def attempts() -> Iterator[Request]:
            if not notifies and number % schema.RECEIPTS and (job := single_job(groups)):
                yield self._request("enqueue", sender, number, *job, self._now())
            encoder = RequestEncoder()
            changes, history = dump(encoder.groups(groups)), dump(encoder.history(groups))
            values = sender, number, changes, history, encoder.payloads, self._now()
            yield from repeat(self._request("apply", *values))

        queues = {change.queue for group in groups for change in group if type(change) is Insert}
        with self._numbers.next() as (sender, number), self._notifier.requests(queues) as notifies:
            refused = set(msgspec.json.decode(self._write(attempts(), notifies=notifies)))
        return [position not in refused for position in range(len(groups))]

    def exchange(
        self, owner: str, turn: int, writes: Groups, wanted: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        self._listener.drain()
        plain, encoder, started = plain_removals(writes), RequestEncoder(), time.monotonic()
        request = {
            "leading": list(plain),
            "outcomes": encoder.groups(writes[len(plain) :]),
            "history": encoder.history(writes),
            "slots": wanted.slots,
            "steps": wanted.steps,
            "unless": wanted.unless,
            "tenants": self._cursors.tenants,
            "floors": self._cursors.floors(),
        }
        values = owner, turn, dump(plain), dump(request), encoder.payloads, self._now()
        if not (reply := self._call("exchange", *values, meanwhile=meanwhile)):
            raise LeaseLost(owner)
        answer = whole = _decode_reply(reply)
        if answer.jobs is None:
            whole = _decode_reply(self._call("answer", owner, turn, self._now()))
        jobs = whole.jobs or []
        if wanted.slots and not answer.repeated:
            self._cursors.advance(jobs, answer.pages, time.monotonic() - started)
        next_due = answer.next_due and answer.next_due / 1000
        return ExchangeResult(answer.now / 1000, whole.refused, jobs, next_due)

    def purge(self, limit: int = 1000) -> int:
        return int(self._call("purge", limit, self._now()))

    def revision(self) -> int:
        return self._server.run(lambda it: migrations.revision(it, self._namespace))

    def migrate(self) -> None:
        self.revision()  # A server that is down is reported sooner than a migration would give up.
        migrate = partial(migrations.migrate, namespace=self._namespace, server=self._server.name)
        self._run(migrate, MIGRATION_TIMEOUT)

    def migration(self, since: int = 0) -> list[str]:
        return schema.statements(self._namespace, since)

    def erase(self) -> None:
        drop = f'DROP SCHEMA IF EXISTS "{self._schema}" CASCADE'.encode(), ()
        self._server.run(lambda it: it.ask([*begin_write(it), drop, COMMIT]))
        self.close()

    def read_durability(self) -> Durability:
        return self._server.run(lambda it: health.durability(it, self._server.name, self._schema))

    def warnings(self) -> list[str]:
        return self._read(lambda db: health.warnings(db, self._server.name, self._schema))

    def server_metrics(self) -> ServerMetrics:
        return self._read(lambda db: health.server_metrics(db, self._schema))

    def close(self) -> None:
        self._server.close()
        self._listener.close()

    def _renew(self, leases: Sequence[Lease]) -> None:
        self._call("renew", dump(leases), self._now())

    def _fold_counts(self) -> None:
        self._call("fold_counts")

    def _any_claimable(self, wanted: ClaimRequest) -> bool:
        values = dump(wanted.queues), wanted.unless, self._now()
        return self._call("claimable", *values) == b"true"

    def _listening(self, queues: Sequence[str]) -> AbstractContextManager[Sleep]:
        return self._listener.listening(queues)

    def _transactional(self) -> PostgresEnqueue:
        return PostgresEnqueue(self._own, self._namespace, self._now())

    def _now(self) -> int | None:
        return to_milliseconds(self._clock()) if self._clock else None

    def _rows(self, sql: str, *values: object) -> Sequence[Any]:
        return self._quick_read(lambda db: db.rows(sql, *values))

    def _quick_read(self, work: Callable[[Transaction], T]) -> T:
        return self._read(work, quick=True)

    def _read(self, work: Callable[[Transaction], T], quick: bool = False) -> T:
        def attempt(connection: PostgresConnection) -> T:
            self._check(connection)
            db = Read(connection, self._namespace, quick)
            check_format(db.version, self._server.name)
            db.now = self._now() or db.now
            result = work(db)
            db.end()
            return result

        return self._run(attempt)

    def _check(self, connection: PostgresConnection) -> None:
        # Only a pass is remembered, so a process that is refused recovers once the store migrates.
        if not connection.checked:
            migrations.check(connection, self._namespace, self._server.name)
            connection.checked = True

    def _request(self, function: str, *values: object) -> Request:
        return render(f"SELECT ${function}({marks(values)})", self._namespace), values

    def _call(self, function: str, *values: object, meanwhile: OnWait = None) -> bytes:
        return self._write(repeat(self._request(function, *values)), meanwhile)

    def _write(
        self, calls: Iterator[Request], meanwhile: OnWait = None, notifies: Sequence[Request] = ()
    ) -> bytes:
        def work(connection: PostgresConnection) -> bytes:
            self._check(connection)
            about_to_send()
            requests = [*begin_write(connection), next(calls), COMMIT]
            *_, answer, _ = connection.ask(requests, meanwhile, notifies, writes=True)
            return answer.get_value(0, 0) or b""

        return self._run(work)

    def _run(self, work: Callable[[PostgresConnection], T], timeout: float = TIMEOUT) -> T:
        try:
            return self._server.run(work, timeout)
        except MissingTables:
            raise unmigrated(self._server.name, self._namespace) from None
