"""A child's main loop. It waits for a task to finish, an order or new work, and turns the cycle."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from duly.client.core import Core
from duly.client.error_tracker import tracker_in
from duly.features.isolation import CRASHES_TO_RUN_ALONE
from duly.model.errors import Error, LeaseLost
from duly.model.jobs import StoredJob
from duly.runtime import periodic, timing
from duly.runtime.periodic import store_outage
from duly.runtime.run import running
from duly.stores.job_source import JobSource, Reply
from duly.worker import messages
from duly.worker.dispatcher.claims import ClaimPlanner
from duly.worker.dispatcher.cycle import Cycle
from duly.worker.dispatcher.deadlocks import DeadlockDetector
from duly.worker.dispatcher.hooks import Hooks
from duly.worker.dispatcher.linger import Linger
from duly.worker.dispatcher.reporting import Reporter
from duly.worker.dispatcher.shutdown import Shutdown
from duly.worker.dispatcher.statistics import StatisticsBuffer
from duly.worker.dispatcher.take_overs import TakeOvers
from duly.worker.dispatcher.waiter import Waiter
from duly.worker.executors.slots import Slots
from duly.worker.executors.task import Task
from duly.worker.maintenance.scheduler import Scheduler
from duly.worker.run_counts import Journal

_POLL = 1.0
_LONGEST_REST = 120.0  # Between exchanges, while waits show that there is nothing to claim.
_RETRY = 0.25
_REPORT_DELAY = 0.002
_MEGABYTE = 2**20


class Wake(Enum):
    WAIT_ENDED = auto()
    NOTHING_FOUND = auto()
    JOBS_RELEASED = auto()
    TERMINATED = auto()


class Dispatcher:
    def __init__(
        self,
        core: Core,
        source: JobSource,
        assignment: messages.Assignment,
        slots: Slots,
        journal: Journal,
        channel: messages.Channel,
        inbox: "SimpleQueue[object]",
    ) -> None:
        self._core = core
        self._assignment = assignment
        self._channel = channel
        self._inbox = inbox
        self._slots, slots.isolated = slots, assignment.isolated
        self._scheduler = scheduler = Scheduler(core)
        self._cycle = Cycle(core, source, assignment.owner, scheduler.breaker, self._slots.stop)
        self._statistics = StatisticsBuffer(self._cycle, assignment.owner, journal)
        self._claims = ClaimPlanner(assignment, core.store.wait_sees_all)
        self._shutdown = Shutdown(lambda reason: channel.send(messages.Retiring(reason)))
        self._linger = Linger(assignment.plan)
        self._waiter = Waiter(
            source, lambda found: inbox.put(Wake.WAIT_ENDED if found else Wake.NOTHING_FOUND)
        )
        self._take_overs = TakeOvers(core.store, assignment.owner)
        self._deadlocks = DeadlockDetector(assignment.plan, slots.may_wait_for_a_thread)
        hooks = Hooks(core, slots.start_up)
        core.post_event, scheduler.notices.backlog = hooks.add, hooks.backlog
        self.reporter = Reporter(
            hooks, scheduler, assignment.plan.queues, tracker_in(core.middleware)
        )
        self._health = messages.Health(is_claiming=False)
        self._skew = 0.0  # From the monotonic clock to the store's.
        self._claim_at = self._flush_at = self._rest_until = 0.0
        self._has_loops = self._is_asked_to_drain = False
        running.runs = lambda: [task.run for task in list(self._cycle.tasks.values())]

    def run(self) -> None:
        cycle, shutdown, take_overs = self._cycle, self._shutdown, self._take_overs
        if self._assignment.is_quarantine:
            shutdown.go_quiet(leave=False)
        else:
            on_release = partial(self._inbox.put, Wake.JOBS_RELEASED)
            self._scheduler.start(lambda: self.reporter.targets, on_release)
        while time.monotonic() < shutdown.deadline:
            self._listen()
            leaving = shutdown.is_leaving and not cycle.tasks
            if leaving or time.monotonic() >= self._flush_at or self._statistics.needs_flush:
                self._flush()
            try:
                self._take_over()
                self._tell_loops()
                if self._must_send() or time.monotonic() >= self._claim_at:
                    self._exchange()
                if cycle.doubted and not cycle.buffer.unsettled:
                    cycle.doubted -= self._claims.elsewhere | take_overs.pending.keys()
                    cycle.reconcile(self._now())
            except LeaseLost:
                self._claims.unstarted = []
                cycle.abandon()
                self._halt()
                self._statistics.abandon()
                take_overs.pending.clear()
                self._claim_at = math.inf
            except Error as error:
                self._start_claimed()
                store_outage.failed(error, self)
                self._report_health(is_claiming=False)
                self._claim_at = 0
                time.sleep(_RETRY)
            if leaving and not (cycle.tasks or cycle.doubted):
                self._flush()
                if not (cycle.buffer.unsettled or cycle.handover.is_pending):
                    return

    def finish_reports(self) -> None:
        """Returns once the log and the hooks have heard of all that happened here."""
        self._scheduler.notices.close()
        self.reporter.catch_up()
        self.reporter.hooks.join()

    def _now(self) -> float:
        return (time.monotonic() + self._skew) * 1000 // 1 / 1000

    def _must_send(self) -> bool:
        return bool(self._cycle.buffer.unsent) and not self._linger.queues

    def _listen(self) -> None:
        cycle, finished = self._cycle, False
        has_work = self._must_send() or (cycle.doubted and not cycle.buffer.unsettled)
        until = 0 if has_work else min(self._claim_at, self._flush_at, self._shutdown.deadline)
        with suppress(Empty):
            item = self._next_item(until)
            now = self._now()
            while True:
                if isinstance(item, Task):
                    finished |= self._finish(item, now)
                else:
                    self._obey(item)
                item = self._inbox.get_nowait()
        if finished and self._claim_at < math.inf and not self._linger.queues:
            self._claim_at = 0
        if finished and (limit := self._assignment.plan.max_memory):
            self._shutdown.check_memory(limit)

    def _finish(self, task: Task, now: float) -> bool:
        if not self._slots.release(task):
            return False
        if task.error is not None and self._slots.move_to_main_thread(task, now):
            self._channel.send(messages.NeedsMainThread(task.run.job, task.raised.summary))
        if self._linger.queues and not self._linger.can_hold(task):
            self._linger.end()
        self._cycle.finish(task, now)
        return True

    def _next_item(self, until: float) -> object:
        if self.reporter.is_behind:
            # When busy, reports are made while the store works on the next exchange.
            with suppress(Empty):
                return self._inbox.get(timeout=_REPORT_DELAY if until else 0)
            self.reporter.catch_up()
        return self._inbox.get(timeout=max(0, until - time.monotonic()))

    def _obey(self, order: object) -> None:
        self._start_claimed()  # An order must find a task for each job that this child holds.
        match order:
            case Wake.NOTHING_FOUND if time.monotonic() < min(self._rest_until, self._claim_at):
                self._wait_again()
            case Wake.WAIT_ENDED | Wake.NOTHING_FOUND:
                self._waiter.ended()
                self._claim_at = 0
            case Wake.JOBS_RELEASED:
                self._claim_at = 0
            case Wake.TERMINATED:
                self._shutdown.retire("it was sent a signal")
            case messages.OwnedJobs(versions):
                self._cycle.compare(versions)
            case messages.TakeOver(job_id, claimant):
                self._take_overs.pending[job_id] = claimant
                self._claims.elsewhere.discard(job_id)
            case messages.Isolate(jobs):
                self._slots.isolated = jobs
            case messages.Freed(job_ids):
                self._claims.elsewhere -= set(job_ids)
                self._claim_at = 0
            case messages.Inherit(queues):
                self.reporter.serve([*self._assignment.plan.queues, *queues])
                self._claims.inherited, self._claim_at = [queue.name for queue in queues], 0
            case messages.Pace(look_every):
                self._claims.look_every = look_every
            case messages.Quiet(leave):
                self._shutdown.go_quiet(leave)
            case messages.Halt():
                self._halt()
        if self._shutdown.is_quiet:
            self._linger.end()
        self._set_draining()

    def _halt(self) -> None:
        self._shutdown.halt()
        self._linger.end()
        for task in self._cycle.tasks.values():
            self._slots.stop(task, task.stopped or "halted")

    def _flush(self) -> None:
        """Progress and statistics ride along with the next exchange."""
        self._cycle.write_progress()
        self._has_loops = self._cycle.write_deferred()
        # Twice as often for a loop, whose cursor must be stored within a second.
        self._flush_at = time.monotonic() + timing.STATISTICS / (1 + self._has_loops)
        self.reporter.catch_up()
        self._statistics.flush(self.reporter.targets, self._now())
        self._report_health(
            unhealthy=periodic.unhealthy(),
            waits_for=self._deadlocks.check(self._cycle.tasks.values()),
            slot_memory=self._slots.processes.memory() // _MEGABYTE * _MEGABYTE,
        )

    def _tell_loops(self) -> None:
        """A loop stops between two items once this worker is stopping, or is being scaled in."""
        if self._has_loops:  # Read once after each flush, since only a claim would show it.
            self._has_loops = False
            self._is_asked_to_drain = self._core.store.record(self._claims.quiet_key) is not None
            self._set_draining()

    def _set_draining(self) -> None:
        shutdown = self._shutdown
        is_quiet = shutdown.is_leaving if self._assignment.is_quarantine else shutdown.is_quiet
        self._slots.set_draining(is_quiet or self._is_asked_to_drain)

    def _report_health(self, **changes: object) -> None:
        if (health := replace(self._health, **changes)) != self._health:
            self._health = health
            self._channel.send(health)

    def _exchange(self) -> None:
        cycle, paused, linger = self._cycle, self._scheduler.paused, self._linger
        linger.end()
        is_open = not (self._shutdown.is_quiet or self.reporter.hooks.are_backed_up())
        request = self._claims.to_claim(cycle.tasks.values(), paused, is_open)
        self._statistics.before_exchange(self._now())
        reply, settled, woke_lanes = cycle.exchange(request, self._meanwhile)
        self._start_claimed()
        self._statistics.answered(reply)
        if woke_lanes:
            self._scheduler.hurry_limiter()
        self._skew = reply.now - time.monotonic()
        if not self._health.is_claiming:
            store_outage.ended(self)
            self._report_health(is_claiming=True)
        self.reporter.settled(settled, reply.now)
        self._claims.routed.note(reply.jobs)
        if len(reply.jobs) == self._claims.half:
            self._claims.unstarted, self._claim_at = reply.jobs, 0
            if cycle.doubted or not is_open:  # Either might hand back a job that has no task.
                self._start_claimed()
            return
        tasks = self._start(reply.jobs, self._quarantine)
        if len(tasks) == len(reply.jobs) and not (cycle.buffer.unsettled or cycle.doubted):
            linger.claimed(request, tasks, time.monotonic())
        self._plan_next_claim(reply, is_idle=len(reply.jobs) < request.slots)

    def _plan_next_claim(self, reply: Reply, is_idle: bool) -> None:
        """Sets the latest time for it. With a slot free, the waiter may bring that forward."""
        cycle, paused, linger = self._cycle, self._scheduler.paused, self._linger
        pause = math.inf if reply.next_due is None else reply.next_due - reply.now + 0.001
        # While the waiter waits, the end of its wait is the poll.
        poll = _RETRY if cycle.buffer.unsettled else 2 * _POLL if is_idle else _POLL
        if cycle.handover.is_pending:  # On a busy worker, it rides along with the next outcomes.
            pause = min(pause, _REPORT_DELAY)
        if is_idle and not self._waiter.request:
            wanted = self._claims.to_wait_for(cycle.tasks.values(), paused)
            self._waiter.wait_for(wanted, but_for=linger.queues)
        polled = linger.queues | self._waiter.left_out if is_idle else {}
        self._claim_at = time.monotonic() + min(pause, poll, *polled.values())
        may_rest = is_idle and self._claims.wait_sees_all and not (polled or cycle.buffer.unsettled)
        self._rest_until = time.monotonic() + min(pause, _LONGEST_REST) if may_rest else 0

    def _wait_again(self) -> None:
        """In place of a claim, which is a write, and would find nothing."""
        wanted = self._claims.to_wait_for(self._cycle.tasks.values(), self._scheduler.paused)
        self._waiter.wait_for(wanted, but_for={})
        self._claim_at = min(self._rest_until, time.monotonic() + 2 * _POLL)

    def _meanwhile(self) -> None:
        self._start_claimed()
        self.reporter.catch_up()

    def _start_claimed(self) -> None:
        if jobs := self._claims.unstarted:
            self._claims.unstarted = []
            self._start(jobs, self._quarantine)

    def _start(
        self, jobs: list[StoredJob], quarantine: Callable[[Task], None] | None
    ) -> list[Task]:
        if tasks := self._cycle.prepare(jobs, self._now(), quarantine):
            self.reporter.hooks.watch(tasks)
            self._slots.start(tasks)
            self._statistics.started(tasks, self._now())
            self.reporter.started(tasks)
        return tasks

    def _quarantine(self, task: Task) -> None:
        self._claims.elsewhere.add(task.job.id)
        is_required = task.meta.crashes >= CRASHES_TO_RUN_ALONE
        self._channel.send(messages.Quarantine(task.job.id, is_required))

    def _take_over(self) -> None:
        take_overs, tasks = self._take_overs, self._cycle.tasks
        if self._shutdown.is_leaving:  # The supervisor hands these back, or asks another child.
            take_overs.pending.clear()
        while take_overs.pending and len(tasks) < self._assignment.plan.concurrency:
            self._skew = self._core.store.now() - time.monotonic()
            self._start(take_overs.take_next(), None)
        if ended := take_overs.ended(tasks):
            self._channel.send(messages.Freed(ended))
