"""Makes an enqueue or a signal commit or roll back with the transaction that its thread is in."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, transaction

from duly.client import signals
from duly.client.core import CALLER_COMMITS, Core
from duly.client.enqueue import EnqueueBatch, FrameworkTransaction, store_batch
from duly.client.signals import OutgoingSignal
from duly.client.storing import explained
from duly.interop.django.databases import differs_only_in_address, is_same_database
from duly.interop.django.manual_commits import expect_commit, has_begun, has_written, is_manual
from duly.interop.django.outbox.table import Table, how_to_make_outbox, outbox_aliases
from duly.interop.django.outbox.writer import Write, Writer, on_event_loop
from duly.interop.django.sandbox import under_test
from duly.model.errors import InvalidArguments, Unavailable
from duly.runtime.batching import Deadline
from duly.runtime.logs import logger
from duly.stores.caller_connection import CallerConnection, wrap_connection

_RECHECK = 30.0
_ORM_IS_BUSY = (
    "Django's thread for sync code, which must say whether a transaction is open, did not answer "
    "in time. Look for a slow query, or other slow sync_to_async work."
)
_READ_ONLY = {
    "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
    "mysql": "SELECT @@read_only NOT IN ('0', 'OFF')",
}


class Transactions(FrameworkTransaction):
    def __init__(self, core: Core, main_alias: str, main_url: str) -> None:
        self._core = core
        self._outbox = Writer(core)
        self._main_aliases = {DEFAULT_DB_ALIAS, main_alias}
        self._tables: dict[str, tuple[bool, float]] = {}  # If it has one, and when to look again.
        self._warned: set[str] = set()
        self.shared_database = SharedDatabase(core, main_alias, main_url)

    def take(self, write: Write, connection: object) -> bool:
        if under_test():
            self._take_in_test(write)
            return True
        known = connections.all(initialized_only=True)
        if connection is not None:
            # `django.db.connection` is a proxy, which equals the connection that it stands for.
            for each in (it for it in known if connection == it):
                _follow_commit(write, each)
            return False
        blocks = [each for each in known if each.in_atomic_block]
        # Atomic blocks come first: another connection may have only read, and never commit.
        joined = self._to_join(blocks) or self._to_join(self._manual_to_join(known))
        if not joined:
            self._warn_of_crashes(blocks)
            return self._outbox.add_behind_its_group(write) or self._defer(write, blocks)
        [first, *others] = joined
        if (
            not others
            and self.shared_database.is_store(first)
            and not self._outbox.alias_ahead_of(write, [first.alias])
        ):
            _follow_commit(write, first)
            self._store(write, first)
            if is_manual(first):
                expect_commit(first)
        else:
            self._check(write)
            self._outbox.add(write, joined)
        return True

    async def atake(self, write: Write, connection: object, deadline: Deadline) -> bool:
        if connection is not None and not under_test():
            return False
        # The ORM's thread and a caller who gives up race to set this, and the first wins.
        outcome: dict[str, str] = {}

        def take() -> bool:
            known = connections.all(initialized_only=True)
            place = (
                "inside" if any(it.in_atomic_block or is_manual(it) for it in known) else "outside"
            )
            return outcome.setdefault("take", place) == "never" or self.take(write, connection)

        def expire() -> None:
            # Inside a transaction, the time-outs are those of the caller's own connection.
            if outcome.setdefault("take", "never") != "inside":
                limit.reschedule(0)

        timer = asyncio.get_running_loop().call_later(deadline.left(), expire)
        try:
            async with asyncio.timeout(None) as limit:
                # On the ORM's thread, since that is where a sync caller's transaction is.
                return await sync_to_async(take)()
        except TimeoutError:
            if not limit.expired():
                raise
            error = Unavailable(_ORM_IS_BUSY, uncertain=outcome["take"] != "never")
            if isinstance(write, OutgoingSignal):
                raise signals.explained(error, write) from None
            raise explained(error, write.entries) from None
        finally:
            timer.cancel()
            outcome.setdefault("take", "never")

    def open_block(self) -> str | None:
        for each in connections.all(initialized_only=True):
            if not all(block._from_testcase for block in each.atomic_blocks):
                return "transaction.atomic()"
        return None

    def _store(self, write: Write, connection: Any) -> None:
        if isinstance(write, OutgoingSignal):
            signals.store(self._core, write, connection)
        else:
            store_batch(self._core, write, connection)

    def _check(self, write: Write) -> None:
        """For what is stored after the commit, when its sender can no longer be told."""
        if isinstance(write, OutgoingSignal):
            with suppress(Unavailable):  # It outlasts an outage, and its relay checks again.
                signals.check(self._core, write)

    def _manual_to_join(self, known: list[Any]) -> list[Any]:
        """The connections with autocommit off whose commits an enqueue must wait for."""
        manual = [each for each in known if is_manual(each) and not each.in_atomic_block]
        written = {each: has_written(each) for each in manual}
        # Without a write, only these can be expected to commit.
        likely = [
            each
            for each in manual
            if each.settings_dict["AUTOCOMMIT"]
            or (each.alias in self._main_aliases and has_begun(each))
        ]
        writers = [it for it in manual if written[it] or (written[it] is None and it in likely)]
        if writers:
            return writers
        if on_event_loop() or not CALLER_COMMITS.get():
            return []
        # The enqueue is a transaction's first write. It can join only one, since the caller may
        # never commit the others.
        if likely:
            return [min(likely, key=lambda each: each.alias != DEFAULT_DB_ALIAS)]
        default = connections[DEFAULT_DB_ALIAS]
        return [default] if is_manual(default) else []

    def _to_join(self, candidates: list[Any]) -> list[Any]:
        """Those of these connections whose transactions the job is written in."""
        writable = [each for each in candidates if not self._is_read_only(each)]
        # A test mirror is a replica or a second way to the same database, so the other one decides.
        writable = [it for it in writable if not it.settings_dict["TEST"]["MIRROR"]] or writable
        main = [each for each in writable if each.alias in self._main_aliases]
        with_outbox = [each for each in writable if self._has_outbox(each)]
        default = [it for it in main if it.alias == DEFAULT_DB_ALIAS and it not in with_outbox]
        if default and self.shared_database.is_store(default[0]):
            return default
        # Without an outbox, a main database must be the store itself, or the enqueue raises.
        return with_outbox or main

    def _has_outbox(self, connection: Any) -> bool:
        if (alias := connection.alias) not in outbox_aliases():
            return False
        if alias in self._main_aliases or not connection.settings_dict["ATOMIC_REQUESTS"]:
            return True
        # Every request opens a block here, even if it is a legacy database that nobody migrates.
        exists, check_at = self._tables.get(alias, (False, 0.0))
        if not exists and time.monotonic() >= check_at:
            exists = Table(alias, self._core.namespace).exists()
            self._tables[alias] = exists, time.monotonic() + _RECHECK
        return exists

    def _warn_of_crashes(self, blocks: list[Any]) -> None:
        for each in blocks:
            if each.alias not in self._warned and not self._is_read_only(each):
                self._warned.add(each.alias)
                logger.warning(
                    f"The database {each.alias!r} has no table duly_outbox, so a job or a signal "
                    "from its transaction is stored after the commit, and a crash then loses it. "
                    + how_to_make_outbox(each.alias)
                )

    def _is_read_only(self, connection: Any) -> bool:
        """ATOMIC_REQUESTS may open a transaction on a replica, which has nothing to commit."""
        if connection.alias in self._main_aliases:
            return False
        if connection.vendor not in _READ_ONLY:
            return "mode=ro" in str(connection.settings_dict["NAME"])  # SQLite's way.
        with connection.cursor() as cursor:
            cursor.execute(_READ_ONLY[connection.vendor])
            return bool(cursor.fetchone()[0])

    def _take_in_test(self, write: Write) -> None:
        for entry in () if isinstance(write, OutgoingSignal) else write.entries:
            entry.for_broker = False  # A queue's broker is as real as the store.
        # A TestCase never commits, so a job that waited for that would never be seen.
        committing = [
            each
            for each in connections.all(initialized_only=True)
            if not any(block._from_testcase for block in each.atomic_blocks)
        ]
        if not self._defer(write, committing):
            self._store(write, None)

    def _defer(self, write: Write, candidates: list[Any]) -> bool:
        """Stores it after these connections commit. It is the fallback when none has an outbox."""
        awaited = {it.alias for it in candidates if it.in_atomic_block and not is_manual(it)}

        def committed(alias: str) -> None:
            awaited.discard(alias)
            if awaited:
                return
            if isinstance(write, OutgoingSignal):
                signals.send_committed(self._core, write)
            else:
                store_batch(self._core, write, None)

        if awaited:
            self._check(write)
        for alias in awaited:
            connections[alias].on_commit(partial(committed, alias))
        return bool(awaited)


def _follow_commit(write: Write, connection: Any) -> None:
    """With autocommit off there is no `on_commit`, so a worker calls the hooks."""
    if isinstance(write, EnqueueBatch) and connection.in_atomic_block and not is_manual(connection):
        write.at_commit = connection.on_commit


class SharedDatabase:
    """Whether a connection leads to the store. A "no" is safe: the job goes through the outbox."""

    def __init__(self, core: Core, alias: str, url: str) -> None:
        self._core = core
        self._alias = alias
        self._shared = bool(url) and is_same_database(core.url, url)
        self.alias = alias if self._shared else None  # If the settings alone show it.
        # A server has many names, so only the two connections can tell if they reach the same.
        in_doubt = url and not self._shared and differs_only_in_address(core.url, url)
        self._check_at = 0.0 if in_doubt else math.inf

    def is_store(self, connection: Any) -> bool:
        if connection.alias != self._alias:
            return False
        if time.monotonic() >= self._check_at:
            try:
                self._shared, self._check_at = self._check(connection), math.inf
            except (Unavailable, DatabaseError):
                self._check_at = time.monotonic() + _RECHECK
        return self._shared

    def _check(self, connection: Any) -> bool:
        wrapped = wrap_connection(connection)
        assert isinstance(wrapped, CallerConnection)
        # A savepoint, so that a query which fails leaves the caller's transaction usable.
        with transaction.atomic(connection.alias):
            try:
                wrapped.run(self._core.store.transactional(wrapped.database).begin())
            except InvalidArguments:
                return False
        return True
