"""The enqueuing process's side: adds rows, and relays them as soon as they have committed."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from django.db import Error as DatabaseError
from django.db import connections, transaction

from duly.client.core import Core
from duly.client.enqueue import EnqueueBatch
from duly.client.signals import OutgoingSignal
from duly.interop.django import manual_commits
from duly.interop.django.outbox.relay import PAGE_ROWS, Relay
from duly.interop.django.outbox.rows import groups_of, pack
from duly.interop.django.outbox.table import drop_if_broken, outside_transactions
from duly.model.batches import batches

T = TypeVar("T")
Write = EnqueueBatch | OutgoingSignal

_MOST_AT_COMMIT = 10_000  # Rows. The rest of a larger transaction is left to the workers.
_EXTRA_PAGES = 2  # For the earlier jobs of a group.
_SLOW_FAILURE, _PAUSE = 1.0, 10.0


class Writer:
    def __init__(self, core: Core) -> None:
        self._relay = Relay(core)
        # By connection: the key, the group and the databases of each row that it has added.
        self._added: WeakKeyDictionary[Any, deque[tuple[str, str, list[str]]]] = WeakKeyDictionary()
        self._paused_until = 0.0

    def add(self, write: Write, joined: Sequence[Any]) -> None:
        """Writes it in each of these connections' transactions. It runs if they all commit."""
        aliases = [connection.alias for connection in joined]
        rows = pack(write, aliases)
        for connection in joined:
            self._relay.table(connection.alias).add(rows)
        for connection in joined:
            added = self._added.setdefault(connection, deque(maxlen=_MOST_AT_COMMIT))
            added.extend((row.key, row.group, aliases) for row in rows)
            committed = partial(self._committed, connection.alias)
            if manual_commits.is_manual(connection):
                manual_commits.expect_commit(connection, committed)
            else:
                connection.on_commit(committed)

    def alias_ahead_of(self, write: Write, ignored: Collection[str]) -> str | None:
        """A database whose outbox still has a row of one of its groups."""
        groups = groups_of(write)
        return query_committed(partial(self._find, groups, ignored)) if groups else None

    def add_behind_its_group(self, write: Write) -> bool:
        """Even outside a transaction, a job must not pass one of its group in an outbox."""
        if alias := self.alias_ahead_of(write, []):
            query_committed(partial(self._add_and_commit, write, alias))
        return bool(alias)

    def _add_and_commit(self, write: Write, alias: str) -> None:
        with transaction.atomic(alias):
            self.add(write, [connections[alias]])

    def _find(self, groups: Collection[str], ignored: Collection[str]) -> str | None:
        for alias in self._relay.readable_aliases():
            with self._relay.unless_unreadable(alias):
                if alias not in ignored and self._has_group(alias, groups):
                    return alias
        return None

    def _has_group(self, alias: str, groups: Collection[str]) -> bool:
        try:
            return self._relay.table(alias).has_group(groups)
        except DatabaseError:  # Outside a request, nothing else replaces a connection that died.
            drop_if_broken(alias)
            return self._relay.table(alias).has_group(groups)

    def _committed(self, alias: str) -> None:
        """Never raises. The caller's work has committed, and the jobs are safe in the outbox."""
        added = self._added.pop(connections[alias], ())
        # A row that also waits for another database is relayed at that one's commit.
        ours = [
            (key, group)
            for key, group, aliases in added
            if not any(manual_commits.is_pending(connections[other]) for other in aliases)
        ]
        if not ours or (started := time.monotonic()) < self._paused_until:
            return
        try:
            with outside_transactions():
                for some in batches(ours, PAGE_ROWS):
                    self._relay_rows(alias, dict(some))
        except Exception as error:
            if time.monotonic() - started > _SLOW_FAILURE:  # Or every request would wait as long.
                self._paused_until = time.monotonic() + _PAUSE
            self._relay.log_error(
                alias,
                f"Jobs or signals are waiting in the outbox of {alias!r}, and a worker or the "
                f"autoscaler will relay them. {error}",
            )

    def _relay_rows(self, alias: str, groups_by_key: dict[str, str]) -> None:
        left, extra_pages = set(groups_by_key), _EXTRA_PAGES
        groups = set(filter(None, groups_by_key.values()))
        while left and extra_pages:
            page = self._relay.move_page(alias, {"key": left, "group": groups})
            if not (keys := {row.key for row in page}):
                return
            extra_pages -= left.isdisjoint(keys)
            left -= keys


def query_committed(work: Callable[[], T]) -> T:
    """Runs it outside any transaction, and off the event loop, where Django refuses a query."""
    work = outside_transactions()(work)
    if not on_event_loop():
        return work()
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        thread.submit(connections.close_all)
    return done.result()


def on_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
