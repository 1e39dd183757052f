"""`assert_resumable`: running a job with no crash, and then with one at each point in turn."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from duly.client.enqueue import Call
from duly.model.errors import InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import ENDED
from duly.testing.calling import Steps
from duly.testing.crashes import Crashes
from duly.testing.enqueued import all_enqueued, shown, spelt
from duly.testing.failures import explained, failed_among
from duly.testing.snapshot import snapshot
from duly.testing.trial import Signals, Trial, check_call, read_signals
from duly.testing.workers import Workers
from duly.worker.dispatcher.outcome import Outcome

MOST_POINTS = 1000  # The whole job is run again for each.
_OUTSIDE = "Code outside a step runs again after a crash. Put each side effect in run.step(...)."
_INSIDE = (
    "Work that is not yet saved runs again. Make it safe to repeat: inside a step, "
    "duly.current().idempotency_key is the same in every run."
)


class Effects(NamedTuple):
    observed: object
    result: object
    enqueued: dict[str, int]  # How many of each call.


_LABELS = "What observe() returns", "Its result", "What it enqueued"


class Resuming:
    def __init__(
        self,
        workers: Workers,
        call: Call,
        observe: Callable[[], object],
        reset: Callable[[], object] | None,
        signals: Signals,
        inside_steps: bool,
    ) -> None:
        check_call(call)
        self._workers = workers
        self._call = call
        self._name = call._definition.name
        self._observe = observe
        self._reset = reset
        self._signals = read_signals(call, signals)
        self._inside_steps = inside_steps
        self._id = new_id()  # One for all the trials, since steps' keys are made from it.
        self._start: list[object] = []  # What was observed before the first.

    def check(self) -> Steps[None]:
        __tracebackhide__ = True
        clean, points = yield from self._try(None)
        for number, point in enumerate(points):
            try:
                crashed, _ = yield from self._try(number)
            except Exception as error:
                error.add_note(f"This was the trial of {self._name} with a crash {point}.")
                raise
            if difference := _difference(clean, crashed, "With no crash: ", "With the crash:"):
                yield from self._check_repeatable(clean)
                raise AssertionError(
                    f"{self._name} does not survive a crash {point}. {difference}\n"
                    + (_INSIDE if point.startswith("inside") else _OUTSIDE)
                )

    def _check_repeatable(self, clean: Effects) -> Steps[None]:
        """So that a crash is not blamed for what differs anyway."""
        __tracebackhide__ = True
        again, _ = yield from self._try(None)
        if difference := _difference(clean, again, "First: ", "Second:"):
            raise InvalidArguments(
                f"{self._name} can't be checked, since two runs with no crash are unlike. "
                f"{difference}\nHave reset= undo all that the job does, and keep new ids, "
                "times and random values out of what is compared."
            )

    def _try(self, crash_at: int | None) -> Steps[tuple[Effects, list[str]]]:
        __tracebackhide__ = True
        yield from self._start_afresh()
        crashes = Crashes(self._id, crash_at, self._inside_steps)
        with self._workers.set_aside(), patch("duly.client.steps.Journal", crashes.journal):
            trial = Trial(self._workers, self._call, self._id, self._signals)
            effects = yield from self._effects(trial, crashes)
        if crash_at is None:
            trial.check_all_sent()
        return effects, crashes.points

    def _start_afresh(self) -> Steps[None]:
        __tracebackhide__ = True
        if self._reset:
            yield self._reset
        seen = snapshot((yield self._observe))
        self._start = self._start or [seen]
        if seen != self._start[0]:
            raise InvalidArguments(
                f"{self._name} is run many times, and each must start alike. observe() returned "
                f"{self._start[0]!r} before the first, and now returns {seen!r}. "
                "Give reset= a function that undoes what the job did, like reset=sent.clear."
            )

    def _effects(self, trial: Trial, crashes: Crashes) -> Steps[Effects]:
        __tracebackhide__ = True
        last = yield from self._run_to_its_end(trial, crashes)
        if failed := failed_among([last]):
            raise explained(failed)
        yield from trial.run_others()
        trial.check_others()
        others = {it.id: it for it in all_enqueued(self._workers)} | {
            it.job.id: shown(worker, it.job) for worker, it in trial.others
        }
        calls = Counter(sorted(spelt(it.job, it.arguments) for it in others.values()))
        observed = snapshot((yield self._observe))
        return Effects(observed, _comparable(last.event().result), dict(calls))

    def _run_to_its_end(self, trial: Trial, crashes: Crashes) -> Steps[Outcome]:
        __tracebackhide__ = True
        while True:
            task = yield from trial.run()
            if not (crashes.is_down or task.has_failed or task.decode_error):
                wait = task.report and task.report.wait
                crashes.reach(f"as it begins to wait for {wait.reason}" if wait else "as it ends")
            if len(crashes.points) > MOST_POINTS:
                raise InvalidArguments(
                    f"{self._name} has over {MOST_POINTS:,} points to crash at, and would be run "
                    "again for each. Give it a smaller input, or one that lets it end."
                )
            if crashes.is_down:
                crashes.is_down = False
                trial.worker.crash(task)
                continue
            [outcome] = yield from trial.worker.settle(task)
            if outcome.kind == "cancelled":
                raise AssertionError(f"{self._name} was cancelled before it could finish.")
            if outcome.kind in ENDED:
                return outcome


def _comparable(result: object) -> object:
    try:
        return snapshot(result)
    except InvalidArguments:  # It is equal only to itself, so no two runs could agree.
        return type(result)


def _difference(first: Effects, second: Effects, one: str, other: str) -> str:
    for label, ours, theirs in zip(_LABELS, first, second, strict=True):
        if ours != theirs:
            return f"{label} differs.\n  {one} {ours!r}\n  {other} {theirs!r}"
    return ""
