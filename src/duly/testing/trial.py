"""Taking the job of an assertion through its runs, one at a time, and through its waits."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from duly.client import signals
from duly.client.enqueue import Call, EnqueueBatch, through_middleware
from duly.features.entries import Entry
from duly.features.steps.closing import close
from duly.features.steps.inbox import lane_of
from duly.model.changes import Insert, Move, Remove
from duly.model.errors import Error, InvalidArguments
from duly.model.jobs import ENDED, Metadata, State, StoredJob, meta_of
from duly.testing.calling import Steps
from duly.testing.failures import explained, failed_among
from duly.testing.worker import OWNER, InlineWorker
from duly.testing.workers import Workers
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task

Signals = Mapping[str, object] | Iterable[tuple[str, object]]
MOST_TURNS = 50_000  # Each is a run of any job, or a move of the clock.


def check_call(call: object) -> None:
    if not isinstance(call, Call):
        raise InvalidArguments(
            f"A {type(call).__name__} is not a call. "
            "Make one with job.prepare(...), from a function that has @app.job."
        )


def read_signals(call: Call, given: Signals) -> list[tuple[str, str]]:
    """Each one's name, and its encoded value."""
    pairs = [*given.items()] if isinstance(given, Mapping) else given
    if isinstance(pairs, Iterable):
        pairs = [*pairs]
        if all(isinstance(it, tuple | list) and len(it) == 2 for it in pairs):
            return [(name, signals.encode(call._core, name, value)) for name, value in pairs]
    raise InvalidArguments(
        "signals= takes names with their values, like {'approval': True}, "
        "or a list of such pairs if a name is repeated."
    )


class Trial:
    """Its job is stored with no delay, key or limit, so that only its own waits hold it up."""

    def __init__(
        self,
        workers: Workers,
        call: Call,
        job_id: str,
        to_send: Iterable[tuple[str, str]],
        attempt: int = 1,
    ) -> None:
        self.worker = workers.of(call._core)
        self.id = job_id
        self.others: list[tuple[InlineWorker, Outcome]] = []  # Of the other jobs that ran.
        self._workers = workers
        job, options = call._definition, call._options
        self._definition = replace(job, limits=(), timeout=options.timeout or job.timeout)
        self._unsent = [*to_send]
        self._turns = 0
        meta = Metadata(attempts=attempt - 1, idempotency_key=options.idempotency_key)
        meta.headers, meta.timeout = {**options.headers}, options.timeout
        insert = Insert(job_id, job.queue, job.name, call._payload, meta=meta.dump())
        # Middleware may expect, around a run, the headers that it adds around an enqueue.
        with through_middleware(call._core, EnqueueBatch([call], [Entry(job_id, insert)], None)):
            self.worker.store.apply([insert])

    def run(self, inputs: Sequence[object] = ()) -> Steps[Task]:
        """Runs it once, as soon as its wait is over. The caller settles the task, or drops it."""
        __tracebackhide__ = True
        yield from self.worker.lifetime.use()
        yield from self._wait()
        store, job = self.worker.store, self._stored()
        store.apply([Move(job.id, job.version, State.RUNNING, owner=OWNER)])
        job = self._stored()
        task = Task(self.worker.core, job, meta_of(job), self._definition)
        task.run._inputs = lambda: inputs
        yield from self.worker.run(task)
        task.end_steps()
        return task

    def run_others(self) -> Steps[None]:
        """Those that are due, once it has ended."""
        while due := self._workers.most_urgent():
            self._count_turn()
            yield from self._run_other(*due)

    def check_others(self) -> None:
        """Raises as a drain would. A child's failure is for its parent to deal with."""
        __tracebackhide__ = True
        if failed := failed_among(it for _, it in self.others if not _is_child(it.job)):
            raise explained(failed)

    def check_all_sent(self) -> None:
        __tracebackhide__ = True
        if self._unsent:
            raise AssertionError(
                f"{self._definition.name} ended, and the signal {self._unsent[0][0]!r} was not "
                "sent, since the job did not wait for it. Check the names in signals=."
            )

    def remove(self) -> None:
        if job := self.worker.store.job(self.id):
            self.worker.store.apply([Remove(job.id, job.version)])
        self.worker.core.run(close(self.id, None))

    def remove_if_unfinished(self) -> None:
        if (job := self.worker.store.job(self.id)) and job.state not in ENDED:
            self.remove()

    def _wait(self) -> Steps[None]:
        __tracebackhide__ = True
        self._count_turn()
        while (job := self._stored()).state is not State.READY:
            self._count_turn()
            if self._send_what_it_awaits(job):
                continue
            due = self._workers.most_urgent()
            if self._stored().state is State.READY:  # That look has woken it.
                return
            if due:
                yield from self._run_other(*due)
            elif (at := self._workers.next_moment()) < math.inf:
                self._workers.move_to(at)
            else:
                raise AssertionError(self._why_stuck(job))

    def _run_other(self, worker: InlineWorker, queue: str) -> Steps[None]:
        self.others += [(worker, it) for it in (yield from worker.run_next(queue))]

    def _send_what_it_awaits(self, job: StoredJob) -> bool:
        for number, (name, text) in enumerate(self._unsent):
            if job.lane == lane_of(job.id, name):
                del self._unsent[number]
                signals.store(self.worker.core, signals.OutgoingSignal(job.id, name, text), None)
                return True
        return False

    def _stored(self) -> StoredJob:
        if not (job := self.worker.store.job(self.id)) or job.state in ENDED:
            raise AssertionError(f"{self._definition.name} was cancelled before it could finish.")
        return job

    def _why_stuck(self, job: StoredJob) -> str:
        wait = self.worker.wait_of(job)
        return (
            f"{job.name} can't finish: it waits for {wait.reason if wait else job.lane}, and no "
            "passing of time would end that. Give each signal that it needs in signals=."
        )

    def _count_turn(self) -> None:
        if (turns := self._turns + 1) > MOST_TURNS:
            raise Error(
                f"{self._definition.name} and the jobs around it have not finished after "
                f"{MOST_TURNS:,} runs and waits. Give it arguments or signals= that let it end."
            )
        self._turns = turns


def _is_child(job: StoredJob) -> bool:
    step = meta_of(job).step
    return bool(step and step.is_child)
