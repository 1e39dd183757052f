"""The supervisor's main loop. It never imports the app, let alone runs a job.

Other threads only put calls in its inbox, so its state changes on one thread. That thread waits
for neither the store nor the log, so time-outs are enforced through an outage.
"""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from duly.features.crashes import safe_error
from duly.features.isolation import Isolated
from duly.model.errors import Error
from duly.model.ids import new_id
from duly.runtime import log_buffer, logs, timing
from duly.runtime.signals import stop_signals
from duly.stores.urls import redact
from duly.stores.workers import Worker
from duly.worker import messages, release
from duly.worker.plan import Request
from duly.worker.running_jobs import Begun, Place
from duly.worker.supervisor.child_process import Child, Phase
from duly.worker.supervisor.children import Children
from duly.worker.supervisor.connection import Connection
from duly.worker.supervisor.crash_reports import CrashReports
from duly.worker.supervisor.heartbeat import Heartbeat
from duly.worker.supervisor.shutdown import Shutdown
from duly.worker.supervisor.watchdog import Culprit

_TICK = 0.25
_EXIT_TIMEOUT = 2.0  # How long to try handing jobs back to a store that doesn't answer.


class Supervisor:
    _connection: Connection  # Opened with `_heartbeat`, once a child has said where the store is.

    def __init__(
        self,
        app: str,
        request: Request,
        *,
        name: str | None,
        processes: int,
        grace: float,
        log_level: int,
        tags: list[str],
        watcher: str,
    ) -> None:
        """Each child calls `watcher`, a module:function, with the app. It returns a way to stop."""
        log_buffer.install()
        host, pid = socket.gethostname(), os.getpid()
        name = name or f"{host}-{pid}-{new_id()[-4:]}"
        self._worker = Worker(name, host, pid, [], grace=grace, tags=tags)
        self._request = request
        self._crashes = CrashReports(app, request)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        on_report, on_exit = self._defer(self._report), self._defer(self._exited)
        spawn = partial(Child, app, log_level, watcher, on_report, on_exit)
        self._children = Children(processes, spawn)
        self._shutdown = Shutdown(name, grace, self._children, self._went_quiet)
        self._heartbeat: Heartbeat | None = None
        self._has_started = False
        self._looped_at = time.monotonic()
        self._failing_since = math.inf  # When a child first failed to start, if none has since.

    def run(self) -> None:
        """Returns once it has been told to stop and has handed back what was unfinished."""
        for number in (*stop_signals(), signal.SIGTSTP):
            signal.signal(number, self._defer(self._shutdown.on_signal))
        while self._children.all or not self._shutdown.is_stopping:
            self._looped_at = time.monotonic()
            self._supervise()
            with suppress(Empty):
                self._inbox.get(timeout=self._pause())()
        self._crashes.finish(_EXIT_TIMEOUT if self._shutdown.failure else 0)
        if self._heartbeat:
            deadline = time.monotonic() + (_EXIT_TIMEOUT if self._has_started else _TICK)
            if not self._heartbeat.recovery.wait(deadline) and self._has_started:
                message = "the store is away: other workers will recover this one's jobs"
                logs.error(message)
            self._connection.close(deadline)
        if self._shutdown.failure:
            raise self._shutdown.failure
        logs.info("worker stopped", worker=self._worker.name)

    def is_alive(self) -> bool:
        now = time.monotonic()
        if now - self._looped_at > timing.LEASE:
            return False
        if any(child.phase >= Phase.STARTED for child in self._children):
            return not any(child.health.unhealthy for child in self._children)
        return now - self._failing_since < timing.UNHEALTHY

    def is_ready(self) -> bool:
        """Whether it can claim jobs, once it has a free slot."""
        claimers = filter(self._children.takes_jobs, self._children)
        is_renewed = self._heartbeat is not None and self._heartbeat.is_recent()
        return is_renewed and any(child.health.is_claiming for child in claimers)

    def _defer(self, method: Callable[..., None]) -> Callable[..., None]:
        """A callback for any thread, which runs the method in the main loop."""
        return lambda *arguments: self._inbox.put(partial(method, *arguments))

    def _pause(self) -> float:
        looks = [
            it.watchdog.look_at for it in self._children if it.watchdog and it.watchdog.look_at
        ]
        return min(_TICK, max(0, min(looks, default=math.inf) - time.monotonic()))

    def _supervise(self) -> None:
        self._shutdown.enforce_grace()
        for child in self._children:
            for job, blocker in child.watchdog.look().items() if child.watchdog else ():
                self._connection.isolated_jobs.add(job, blocker)
        self._children.supervise()
        if not self._shutdown.is_stopping:
            try:
                self._children.start_missing()
            except OSError as error:
                self._could_not_start(f"A child process can't be started: {error}.")
            if self._heartbeat:
                self._heartbeat.grant_leases()

    def _report(self, child: Child, report: object) -> None:
        if child not in self._children.all:
            return
        is_stopping = self._shutdown.is_stopping
        match report:
            case messages.Loaded() if not is_stopping:
                child.phase, child.interpreter_data = Phase.LOADED, report.interpreter_data
                self._children.needs_spare = report.import_time > timing.SLOW_IMPORT
                if not self._heartbeat:
                    self._connect(report)
            case messages.Failed(error, store):
                child.kill()
                self._crashes.address = self._crashes.address or store
                self._could_not_start(error, child)
            case messages.Started():
                if not self._has_started or self._failing_since < math.inf:
                    self._crashes.started(self._connection.plan.queue_names)
                child.phase, self._failing_since = Phase.STARTED, math.inf
                self._started()
            case messages.Health():
                child.health = report
            case messages.Quarantine() if not is_stopping:
                self._children.quarantine.add(report, child)
            case messages.Freed(job_ids):
                self._children.quarantine.ended(job_ids, child)
            case messages.NeedsMainThread(job, error):
                self._isolate(job, Isolated(f"it needs the main thread ({error})"))
            case messages.Retiring(reason) if not is_stopping:
                child.phase = Phase.RETIRING
                logs.info("replacing a child", pid=child.pid, reason=reason)
            case messages.Finished():
                child.phase = Phase.RETIRING
                child.kill_within(timing.GRACE)

    def _connect(self, loaded: messages.Loaded) -> None:
        inherit, isolate = self._defer(self._children.inherit), self._defer(self._children.isolate)
        stop, set_pace = self._shutdown.stop, self._defer(self._children.set_pace)
        release.watch(loaded.folders, self._defer(stop))
        self._crashes.address = loaded.url, loaded.namespace
        try:
            self._connection = Connection(
                loaded, self._request, self._worker.name, inherit, isolate, set_pace
            )
        except Error as error:
            self._crashes.failed(safe_error(str(error)))
            stop(error)
        else:
            self._crashes.store = self._connection.store
            self._heartbeat = Heartbeat(
                self._worker, self._children, self._connection, self._defer, stop
            )

    def _started(self) -> None:
        assert self._heartbeat
        self._heartbeat.task.hurry()  # To say that the child's slots are open.
        if not self._has_started:
            self._has_started, plan = True, self._connection.plan
            logs.info(
                "worker started",
                worker=self._worker.name,
                store=redact(self._connection.url),
                queues=plan.queue_names,
                concurrency=plan.concurrency,
                processes=self._children.processes,
            )

    def _went_quiet(self) -> None:
        if self._heartbeat:
            self._connection.stop_receiving()
            self._heartbeat.task.hurry()

    def _isolate(self, job: str, why: Isolated) -> None:
        if job not in self._children.isolated:
            self._children.isolate({job})
            self._connection.isolated_jobs.add(job, why)
            message = "a job runs in a process slot from now on, unless it says isolation='thread'"
            logs.warning(message, job=job, reason=why.reason, line=why.line)

    def _could_not_start(self, error: str, child: Child | None = None) -> None:
        if child and child.is_quarantine:
            self._children.quarantine.give_up()
        self._crashes.failed(error)
        if self._has_started:
            self._failing_since = min(self._failing_since, time.monotonic())
            logs.error("a child could not start, retrying", error=error)
            self._children.back_off()
        else:
            self._shutdown.stop(Error(error))

    def _exited(self, child: Child) -> None:
        self._children.all.remove(child)
        now, running = time.monotonic(), child.running()
        culprits = child.watchdog.culprits if child.watchdog else []
        timed_out = [job.job_id for job in running if job.deadline < now]
        reason = child.close()
        crash = None if child.was_stopped else reason
        if crash and child.phase < Phase.STARTED:
            self._could_not_start(f"The app did not start: {reason}.", child)
        elif culprits:
            logs.warning(
                "child replaced: a job would not stop",
                pid=child.pid,
                reason=str(culprits[0]),
                ids=[it.job_id for it in culprits if it.job_id],
                lines=[it.line for it in culprits if it.line],
            )
        elif crash and (running or not child.exited_cleanly()):
            logs.error("child crashed", pid=child.pid, reason=reason)
        for culprit in culprits:
            if culprit.is_to_be_moved:
                self._isolate(culprit.name, Isolated(f"it {culprit.fault}", culprit.line))
        if self._heartbeat and child.owner:
            seen = child.last_seen()
            restarted = _restarted(seen.begun, culprits, crash)
            self._heartbeat.recovery.add_dead(child.owner, crash, timed_out, restarted, seen)


def _restarted(
    begun: Mapping[str, Begun], culprits: list[Culprit], crash: str | None
) -> dict[str, str]:
    """The jobs that must run again through no fault of their own, each with the reason.

    Recovery passes over those whose outcomes were stored.
    """
    if culprits:
        return dict.fromkeys(begun, f"{culprits[0]}, so the process that they shared was killed")
    why = f"the child that its process slot belonged to crashed: {crash}"
    return {job_id: why for job_id, it in begun.items() if crash and it.place is Place.PROCESS}
