"""Cancels a Celery worker's consumers before it is removed, and adds them back if it stays."""

import hashlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from msgspec import Struct

from duly.autoscale.controller.drainer import WorkerDrainer
from duly.autoscale.platforms.protocol import Busy
from duly.interop.celery.worker_info import WorkerInfo
from duly.interop.celery.workers import CeleryWorkers
from duly.model.changes import Drop, Put
from duly.model.errors import Unavailable
from duly.model.keys import CELERY_CANCELLED
from duly.model.queues import Pool
from duly.runtime import logs, timing
from duly.stores.protocol import Store
from duly.stores.records import dump, parse
from duly.stores.workers import Worker

_CANCELLED_TTL = 86400  # Renewed in every round for as long as the worker is leaving.


class _Cancelled(Struct):
    queues: list[str]
    pid: int
    uptime: float


class CeleryDrainer(WorkerDrainer):
    """It notes what it cancels, and adds back only that, so an operator's own pause stays."""

    starts_unseen = True
    hands_jobs_back = False  # By default, a task is acknowledged before it runs.

    def __init__(
        self, store: Store, workers: CeleryWorkers, restore: Callable[[Collection[str]], None]
    ) -> None:
        """`restore` puts back the tasks that dead workers took from some queues."""
        super().__init__(store)
        self._workers = workers
        self._restore = restore
        self._requeued_by: dict[str, float] = {}
        self._last: dict[str, Sequence[str]] = {}
        self._recalled: set[str] = set()  # Sent `add_consumer` since their last cancellation.
        self._warned_of: set[str] = set()
        self._resumed_at: dict[str, float] = {}

    def drain(self, pool: Pool, leaving: Sequence[str], staying: Sequence[str]) -> None:
        self._restore(pool.queues)
        self._last[pool.name] = [] if staying else leaving[-1:]
        if any(it.scheduled for it in self._workers.known if it.host in leaving[:-1]):
            self._requeued_by[pool.name] = time.monotonic() + 3 * timing.LEASE
        if set(leaving) - {info.host for info in self._workers.known}:
            self._check_unknown_hosts(pool, staying)
        for info in self._workers.known:
            if info.host in leaving:
                self._cancel(info)
            elif info.host in staying:
                self._keep(info)
        nodes = {info.node for info in self._workers.known}
        for node in set(self._resumed_at) - nodes:
            self._resumed_at.pop(node, None)
        self._recalled &= nodes
        self._warned_of &= nodes

    def is_drained(self, worker: Worker) -> bool:
        on_host = [it for it in self._workers.known if it.host == worker.name]
        if any(it.is_busy or it.silent_since or not self._is_quiet(it) for it in on_host):
            return False
        # A task with a far-off ETA is requeued for another worker. The pool's last worker stays
        # for such tasks, because revocations are kept only in a live worker's memory.
        return not any(
            any(it.scheduled for it in on_host) or time.monotonic() < self._requeued_by.get(pool, 0)
            for pool, last in [*self._last.items()]
            if worker.name in last
        )

    def is_exiting(self, worker: Worker) -> bool:
        """One that somebody else paused is theirs to resume, so it stands in for no worker."""
        on_host = [it for it in self._workers.known if it.host == worker.name]
        return bool(on_host) and all(it.quiet and not self._cancelled(it) for it in on_host)

    def _cancel(self, info: WorkerInfo) -> None:
        # A poll between two cancellations sees only some of a worker's queues, so they add up.
        queues = self._cancelled(info).union(() if info.quiet else info.queues)
        if queues:
            record = dump(_Cancelled(sorted(queues), info.pid, info.uptime))
            self._store.apply([Put(_key(info), record, _CANCELLED_TTL)])
            if not self._is_quiet(info):
                self._recalled.discard(info.node)
                self._workers.command("cancel_consumer", info.node, queues)

    def _keep(self, info: WorkerInfo) -> None:
        queues, is_recalled = self._cancelled(info), info.node in self._recalled
        if not queues:
            self._warn_if_paused(info)
        elif is_recalled and info.polled_at <= self._resumed_at.get(info.node, -math.inf):
            pass  # The next poll shows whether it heard.
        elif is_recalled and not info.quiet and queues.issubset(info.queues):
            self._store.apply([Drop(_key(info))])
        else:
            with suppress(Unavailable):  # It is sent again, and must not stop the pool's growth.
                self._workers.command("add_consumer", info.node, queues)
                self._recalled.add(info.node)
            self._resumed_at[info.node] = time.monotonic()

    def _cancelled(self, info: WorkerInfo) -> set[str]:
        """The queues that an autoscaler has taken from this worker."""
        key = _key(info)
        if not (found := parse(key, self._store.record(key), _Cancelled)):
            return set()
        if found.pid == info.pid and found.uptime <= info.uptime:
            return set(found.queues)
        self._store.apply([Drop(key)])  # It was about an earlier worker with the same name.
        return set()

    def _warn_if_paused(self, info: WorkerInfo) -> None:
        if not info.quiet:
            self._warned_of.discard(info.node)
        elif info.node not in self._warned_of:
            self._warned_of.add(info.node)
            logs.warning(
                "This worker was paused by somebody else, or by an autoscaler that had no "
                "DULY_URL, so it stays paused. To resume it, run `celery control add_consumer`.",
                worker=info.node,
            )

    def _is_quiet(self, info: WorkerInfo) -> bool:
        """A poll from before it was resumed is stale."""
        return info.quiet and info.polled_at > self._resumed_at.get(info.node, -math.inf)

    def _check_unknown_hosts(self, pool: Pool, staying: Sequence[str]) -> None:
        """An unknown host counts as booting, but may have begun a task since the last poll."""

        def busy() -> set[str]:
            ours = [it for it in self._workers.known if set(it.queues) & set(pool.queues)]
            return {it.host for it in ours if it.is_busy and it.host not in staying}

        before = busy()
        self._workers.poll()
        if self._workers.failure or busy() - before:
            raise Busy(self._workers.failure or "A worker that was to be removed has begun a task.")


def _key(info: WorkerInfo) -> str:
    return CELERY_CANCELLED + hashlib.sha256(info.node.encode()).hexdigest()[:32]
