"""`assert_idempotent`: running a job to its end twice, as if its first outcome had been lost."""

from collections.abc import Callable

from duly.client.enqueue import Call
from duly.model.ids import new_id
from duly.testing.calling import Steps
from duly.testing.enqueued import all_enqueued, listing
from duly.testing.snapshot import snapshot
from duly.testing.trial import Signals, Trial, check_call, read_signals
from duly.testing.workers import Workers


def run_twice(
    workers: Workers, call: Call, observe: Callable[[], object], signals: Signals
) -> Steps[None]:
    __tracebackhide__ = True
    check_call(call)
    name, seen, waiting = call._definition.name, [], []
    trial = Trial(workers, call, new_id(), read_signals(call, signals))
    try:
        for which in ("first", "second"):
            yield from _run_to_its_end(trial, which)
            seen.append(snapshot((yield observe)))
            waiting.append({it.id: it for it in all_enqueued(workers) if it.id != trial.id})
    finally:
        trial.remove()
    trial.check_others()
    trial.check_all_sent()
    if seen[0] != seen[1]:
        raise AssertionError(
            f"{name} is not idempotent.\n"
            f"  After one run:  {seen[0]!r}\n  After two runs: {seen[1]!r}"
        )
    if more := [it for key, it in waiting[1].items() if key not in waiting[0]]:
        raise AssertionError(
            f"{name} is not idempotent. Its second run enqueued:{listing(more)}\n"
            "Enqueue with idempotency_key=duly.current().idempotency_key."
        )


def _run_to_its_end(trial: Trial, which: str) -> Steps[None]:
    __tracebackhide__ = True
    while (task := (yield from trial.run())).report and task.report.wait:
        yield from trial.worker.settle(task)
    if error := task.error or task.decode_error:
        error.add_note(f"Raised by the {which} run of {task.definition.name}.")
        raise error
    trial.worker.crash(task)
