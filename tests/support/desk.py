"""A worker's own cycle, turned by hand by a test that also moves the store's clock."""

import itertools
from contextvars import Context
from functools import cached_property

import msgspec

import duly
from duly.client.error_tracker import tracker_in
from duly.features import statistics, workflows
from duly.stores.job_source import StoreJobSource
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.workers import Worker
from duly.worker.dispatcher.cycle import Cycle
from duly.worker.dispatcher.hooks import Hooks
from duly.worker.dispatcher.reporting import Reporter
from duly.worker.dispatcher.statistics import StatisticsBuffer
from duly.worker.executors.start_up import StartUpContext
from duly.worker.maintenance.recovery import recover
from duly.worker.maintenance.scheduler import Scheduler
from duly.worker.run_counts import Journal
from tests.support.leftovers import leftovers

_names = itertools.count()


class Desk:
    keeps_history = False
    must_sweep = False  # Once, as a process does when it starts. Otherwise wake-ups must suffice.

    def __init__(self, store, clock):
        self.store, self.clock = store, clock
        self.app = duly.App("sqlite:///unused.db")
        self.core = self.app._core
        self.core.open_store = lambda: store
        self.settled = []
        self._hire()

    def another(self):
        """A second process on the same store, with no jobs declared yet."""
        other = Desk(self.store, self.clock)
        other.must_sweep = True
        return other

    def job(self, function=lambda key="", other=0: key, *, name="job", within="5s", **options):
        return self.app.job(name=name, within=within, **options)(function)

    @cached_property
    def scheduler(self):
        return Scheduler(self.core)

    @cached_property
    def cycle(self):
        source = StoreJobSource(self.store, self._owner)
        return Cycle(self.core, source, self._owner, self.scheduler.breaker)

    @cached_property
    def statistics(self):
        return StatisticsBuffer(self.cycle, self._owner, Journal())

    def run_tasks(self, seconds=0):
        self.clock.advance(seconds)
        while self.must_sweep:
            self.must_sweep = self.scheduler.sweep.step() <= 0
        scheduler = self.scheduler
        first = scheduler.cron, scheduler.breaker, scheduler.closer, scheduler.waker
        last = scheduler.batch_sweep, scheduler.batcher
        for chore in *first, scheduler.failure_steps, scheduler.limiter, *last:
            while chore.step() <= 0:
                pass
        workflows.close_ended(self.store)

    def claim(self, count=100, after=0):
        """Starts what it can, and returns those tasks."""
        self.run_tasks(after)
        steps = [(queue, count) for queue in self.core.catalog.queues]
        reply = self.cycle.exchange(ClaimRequest(count, steps)).reply
        tasks = self.cycle.prepare(reply.jobs, reply.now)
        for task in tasks:
            if not task.decode():
                self.cycle.finish(task, reply.now)
        self.settle()
        return [task for task in tasks if task.arguments]

    def finish(self, *tasks, error=None):
        """Returns the outcomes that the store accepted."""
        for task in tasks:
            task.error = error
            if error is None:
                task.returned(task.definition.function(*task.arguments[0], **task.arguments[1]))
            self.cycle.tasks[task.job.id] = task  # Tests also finish stale runs, and runs twice.
            self.cycle.finish(task, self.clock())
        return self.settle()

    def settle(self):
        if self.keeps_history:
            self.statistics.before_exchange(self.clock())
        reply, outcomes, _ = self.cycle.exchange(ClaimRequest(0, []))
        if self.cycle.handover.is_pending:
            self.cycle.exchange(ClaimRequest(0, []))
        self.settled += outcomes
        hooks = Hooks(self.core, StartUpContext(Context()))
        queues, tracker = self.core.catalog.queues.values(), tracker_in(self.core.middleware)
        reporter = Reporter(hooks, self.scheduler, queues, tracker)
        reporter.settled(outcomes, self.clock())
        reporter.catch_up()
        if self.keeps_history:
            self.statistics.answered(reply)
            self.statistics.flush(reporter.targets, self.clock())
            self.statistics.answered(self.cycle.exchange(ClaimRequest(0, [])).reply)
            statistics.fold(self.store)
        return outcomes

    def run(self, after=0, error=None):
        """Runs every job that can start now, and returns their first arguments."""
        tasks = self.claim(after=after)
        self.finish(*tasks, error=error)
        return keys_of(tasks)

    def drain(self):
        return [key for keys in iter(self.run, []) for key in keys]

    def crash(self):
        recover(self.store, self._owner, known_dead=True, crash="killed")
        self._hire()

    def leftovers(self, after=0):
        self.run_tasks(after)
        return leftovers(self.store)

    def _hire(self):
        self._owner = f"desk-{next(_names)}"
        info = msgspec.json.encode(Worker(self._owner, "host", 1, [])).decode()
        self.store.heartbeat([Lease(self._owner, 10**8, info, new=True)])
        vars(self).pop("cycle", None)
        vars(self).pop("statistics", None)


def keys_of(tasks):
    return [next(iter(t.definition.signature.values(t.job.payload).values())) for t in tasks]
