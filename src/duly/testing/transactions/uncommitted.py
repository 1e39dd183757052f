"""The jobs and signals that wait for a commit, and the way in which they get here."""

import copy
import sys
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from msgspec.structs import replace

from duly.brokers.routing import check_options
from duly.client import signals
from duly.client.core import Core
from duly.client.enqueue import EnqueueBatch, FrameworkTransaction, store_batch
from duly.client.signals import OutgoingSignal
from duly.features.entries import Entry
from duly.features.unique import has_keys, store_entries
from duly.runtime.batching import Deadline
from duly.runtime.operations import run
from duly.stores.caller_connection import AsyncCallerConnection, CallerConnection, wrap_connection
from duly.testing.eager import Eager
from duly.testing.transactions import drivers
from duly.testing.transactions.transaction import Pending, Transaction, Write
from duly.testing.workers import Workers

if TYPE_CHECKING:
    from duly.testing.transactions.django import Django
    from duly.testing.transactions.sqlalchemy import SqlAlchemy

_WATCHERS = {"SQLite": drivers.Sqlite, "PostgreSQL": drivers.Psycopg, "MySQL": drivers.PyMySql}


class Uncommitted:
    def __init__(self, workers: Workers, eager: Eager, stack: ExitStack) -> None:
        self._workers = workers
        self._eager = eager
        self._stack = stack
        self._pending: list[Pending] = []
        self._watchers: dict[int, drivers.Watcher] = {}  # By the id of a driver's connection.
        self._is_storing = False

    def install(self) -> None:
        def stand_in(core: Core) -> _StandIn:
            return _StandIn(self, core, vars(core).get("framework_transaction"))

        def keep(core: Core, framework: object) -> None:
            vars(core)["framework_transaction"] = framework

        change = patch.object(Core, "framework_transaction", property(stand_in, keep), create=True)
        self._stack.enter_context(change)
        # Now, since a `with` looks up its __exit__ before the enqueue that is inside it.
        if "django.db" in sys.modules:
            self._django  # noqa: B018
        if "sqlalchemy" in sys.modules:
            self._sqlalchemy  # noqa: B018

    def store_committed(self) -> None:
        if self._is_storing or not self._pending:
            return
        self._is_storing = True  # Storing uses the store, and every use of that leads here.
        try:
            for watcher in self._watchers.values():
                watcher.poll()
            ended = [it for it in self._pending if it.is_dropped or not it.awaited]
            for pending in ended:
                self._pending.remove(pending)
                if not pending.is_dropped:
                    self._eager.note_work()
                    _store(pending.core, pending.write)
        finally:
            self._is_storing = False

    def note(self) -> str:
        """For a test that can't find its job."""
        if not self._pending:
            return ""
        return f"\nEnqueues and signals that wait for a commit: {len(self._pending):,}."

    def take(self, core: Core, write: Write, connection: Any) -> bool:
        """With no connection, it follows Django's. False if there is no transaction to join."""
        pending = self._checked(core, write, connection)
        if connection is None or _is_from("django", connection):
            return self._keep(pending, self._django.join(connection, pending))
        if not isinstance(caller := wrap_connection(connection), CallerConnection):
            return False  # And then it is refused, as in production.
        if _is_from("sqlalchemy", connection):
            return self._keep(pending, self._sqlalchemy.join(_unscoped(connection), pending))
        caller.run((watcher := self._watcher(caller.database, connection)).join(pending))
        return self._keep(pending, [watcher])

    async def atake(self, core: Core, write: Write, connection: Any) -> bool:
        pending = self._checked(core, write, connection)
        if not isinstance(caller := wrap_connection(connection), AsyncCallerConnection):
            return False
        if _is_from("sqlalchemy", connection):
            joined = await _unscoped(connection).run_sync(self._sqlalchemy.join, pending)
            return self._keep(pending, joined)
        watcher = self._watcher(caller.database, connection)
        await caller.run(watcher.join(pending), _call)
        return self._keep(pending, [watcher])

    @cached_property
    def _django(self) -> "Django":
        from duly.testing.transactions.django import Django

        return Django(self._eager, self._stack)

    @cached_property
    def _sqlalchemy(self) -> "SqlAlchemy":
        from duly.testing.transactions.sqlalchemy import SqlAlchemy

        return SqlAlchemy(self._eager, self._stack)

    def _watcher(self, database: str, connection: object) -> drivers.Watcher:
        if id(connection) not in self._watchers:
            watcher = _WATCHERS[database](connection, self._eager, self._stack)
            self._watchers = self._watchers | {id(connection): watcher}
        return self._watchers[id(connection)]

    def _checked(self, core: Core, write: Write, connection: object) -> Pending:
        """Raises what writing it would."""
        self.store_committed()
        if isinstance(write, OutgoingSignal):
            signals.check(core, write)
        elif connection is not None:
            for call in write.calls:
                if call._options.group:
                    options = replace(call._options, connection=True)
                    check_options(core.catalog, call._definition, options)
        return Pending(core, write)

    def _keep(self, pending: Pending, joined: list[Transaction]) -> bool:
        if not pending.awaited:
            return False
        self._pending.append(pending)
        if isinstance(batch := pending.write, EnqueueBatch) and has_keys(batch.entries):
            self._find_duplicates(pending.core, batch, joined[0])
        return True

    def _find_duplicates(self, core: Core, batch: EnqueueBatch, transaction: Transaction) -> None:
        """A duplicate's handle names the first job. A trial on a copy of the store finds it."""
        keys = {key for entry in batch.entries for key in _keys_of(entry)}
        earlier = [
            entry
            for pending in transaction.writes[:-1]  # The last is this batch.
            if pending.core is core and isinstance(pending.write, EnqueueBatch)
            for entry in pending.write.entries
            if entry.id == entry.insert.id and not keys.isdisjoint(_keys_of(entry))
        ]
        entries = copy.deepcopy(batch.entries)
        with self._workers.of(core).store.copy() as store:
            for some in *([it] for it in copy.deepcopy(earlier)), entries:
                run(store_entries.operation(some, (), core.definitions), store)
        for entry, stored in zip(batch.entries, entries, strict=True):
            entry.id = stored.id


class _StandIn(FrameworkTransaction):
    """Takes the place of an app's framework, where it is offered every enqueue and signal."""

    def __init__(self, uncommitted: Uncommitted, core: Core, framework: Any) -> None:
        self._uncommitted = uncommitted
        self._core = core
        self._framework = framework

    def __getattr__(self, name: str) -> Any:
        return getattr(self._framework, name)

    def take(self, write: Write, connection: object) -> bool:
        if connection is None and not self._framework:
            return False
        return self._uncommitted.take(self._core, write, connection)

    async def atake(self, write: Write, connection: object, deadline: Deadline) -> bool:
        if self._framework and (connection is None or _is_from("django", connection)):
            from asgiref.sync import sync_to_async

            return await sync_to_async(self._take_for_django)(write, connection)
        return connection is not None and await self._uncommitted.atake(
            self._core, write, connection
        )

    def open_block(self) -> str | None:
        return self._framework.open_block() if self._framework else None

    def _take_for_django(self, write: Write, connection: object) -> bool:
        """On the ORM's thread, since that is where a sync caller's transaction is."""
        return self.take(write, connection) or bool(self._framework.take(write, connection))


def _store(core: Core, write: Write) -> None:
    if isinstance(write, OutgoingSignal):
        signals.send_committed(core, write)
        return
    for entry in write.entries:
        entry.id = entry.insert.id
    store_batch(core, write, None)


def _keys_of(entry: Entry) -> list[str]:
    return [*(put.key for put in (*entry.idempotency, *entry.unique)), *entry.debounce]


def _is_from(library: str, connection: object) -> bool:
    return any(kind.__module__.startswith(f"{library}.") for kind in type(connection).__mro__)


def _unscoped(holder: Any) -> Any:
    return holder() if hasattr(holder, "session_factory") else holder


async def _call(function: Any) -> object:
    return function()
