"""Gives each child a lease, renews it, and acts on what the store says of it and of its jobs."""

import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from duly.features.isolation import QUARANTINED
from duly.model.errors import Error, Unavailable
from duly.model.ids import new_id
from duly.model.jobs import meta_of
from duly.model.routes import addresses, process_address
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask
from duly.stores.protocol import HeartbeatResult, Lease
from duly.stores.records import dump
from duly.stores.workers import Worker
from duly.worker import store_rpc
from duly.worker.maintenance.recovery import Recovery
from duly.worker.messages import Assignment, Inherit, OwnedJobs
from duly.worker.supervisor.child_process import Child, Phase
from duly.worker.supervisor.children import Children
from duly.worker.supervisor.connection import Connection


class Heartbeat:
    def __init__(
        self,
        worker: Worker,
        children: Children,
        connection: Connection,
        defer: Callable[[Callable[..., None]], Callable[..., None]],
        on_fatal: Callable[[Error], None],
    ) -> None:
        """`defer` makes a callback that runs in the supervisor's main loop."""
        self._worker = worker
        self._children = children
        self._connection = connection
        self._on_result, self._on_fatal = defer(self._act_on), defer(on_fatal)
        self._leases: dict[str, Child] = {}  # A dead child's stays until its jobs are recovered.
        self._registered: set[str] = set()
        self._beat_at = self._steady_since = -math.inf
        self.recovery = Recovery(connection.store, connection.hand_off, self._release)
        self._cancels = PeriodicTask("forced cancels", self._find_forced_cancels, timing.HEARTBEAT)
        self._cancels.start(math.inf)
        self.task = PeriodicTask("heartbeat", self._beat, timing.HEARTBEAT)
        self.task.start(timing.HEARTBEAT)

    def is_recent(self) -> bool:
        return time.monotonic() - self._beat_at < timing.LEASE / 2

    def grant_leases(self) -> None:
        for child in self._children:
            if child.phase is Phase.LOADED and child.index is not None and not child.owner:
                suffix = QUARANTINED if child.is_quarantine else ""
                child.owner = f"{self._worker.name}/{new_id()[-8:]}{suffix}"
                self._leases[child.owner] = child
                self.task.hurry()

    def _release(self, owner: str) -> None:
        self._leases.pop(owner, None)

    def _beat(self) -> None:
        leases = [self._lease(child) for child in self._leases.copy().values()]
        try:
            result = self._connection.renew(leases)
        except Unavailable:
            raise
        except Error as error:  # Such as a store that is not migrated. Retrying would not help.
            self.task.stop()
            self._on_fatal(error)
            return
        self._registered = {lease.owner for lease in leases}
        # Every lease lapses in an outage, so live workers get time to renew theirs before this
        # one takes any of them for dead.
        now = time.monotonic()
        if now - self._beat_at > timing.LEASE / 3:
            self._steady_since = now
        self._beat_at = now
        if now - self._steady_since < timing.LEASE / 2:
            result.lapsed = []
        self._on_result(self._registered, result)

    def _lease(self, child: Child) -> Lease:
        plan = self._connection.plan
        info = replace(
            self._worker,
            queues=plan.queue_names,
            inherited=[queue.name for queue in self._children.inherited],
            pool=plan.pool,
            slots=plan.concurrency if self._children.takes_jobs(child) else 0,
            memory=child.memory(),
            waits_for=child.health.waits_for,
        )
        return Lease(child.owner, timing.LEASE, dump(info), new=child.owner not in self._registered)

    def _act_on(self, sent: set[str], result: HeartbeatResult) -> None:
        for child in self._children:
            if child.owner in result.versions:
                self._renewed(child, result.versions[child.owner])
            elif child.owner in sent and not child.was_stopped:
                logs.error("lease lost: stopping its jobs", owner=child.owner)
                child.halt()
        self.recovery.add_lapsed(result.lapsed)

    def _renewed(self, child: Child, versions: dict[str, int]) -> None:
        if child.phase is Phase.LOADED:
            self._assign(child)
        running = child.running()
        if versions or running:
            child.send(OwnedJobs(versions))
        changed = [it.job_id for it in running if versions.get(it.job_id, 0) > it.version]
        child.changed = {(job_id, versions[job_id]) for job_id in changed}
        if changed:
            self._cancels.hurry()

    def _assign(self, child: Child) -> None:
        worker, children, connection = self._worker, self._children, self._connection
        owner, plan = child.owner, connection.plan
        elsewhere = [] if child.is_quarantine else list(children.running_elsewhere(child))
        own = [*addresses(worker.host, worker.name, worker.tags), process_address(owner)]
        assignment = Assignment(
            owner, worker.name, plan, elsewhere, child.is_quarantine, children.isolated, own
        )
        child.assign(assignment, store_rpc.server(connection.store, owner, connection.messages))
        child.send(Inherit(children.inherited))
        child.send(children.pace)
        if children.quiet:
            child.send(children.quiet)

    def _find_forced_cancels(self) -> float:
        """A child sees a cancel by itself, but not while a job holds its GIL."""
        for child in self._children:
            changed = child.changed
            for job_id, _ in changed - child.checked:
                job = self._connection.store.job(job_id)
                if job and (cancel := meta_of(job).cancel) and cancel.force and child.watchdog:
                    child.watchdog.force_cancel(job_id)
            child.checked = changed
        return math.inf
