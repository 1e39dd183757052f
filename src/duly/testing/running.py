"""`run`: taking one call through a worker, and giving the test its result."""

from collections.abc import Iterable
from typing import Any

from duly.client.enqueue import Call
from duly.model.errors import InvalidArguments, JobFailed
from duly.model.ids import new_id
from duly.model.retry import Snooze, is_only
from duly.testing.calling import Steps
from duly.testing.failures import explained, failed_among
from duly.testing.trial import Signals, Trial, check_call, read_signals
from duly.testing.workers import Workers


def run_once(
    workers: Workers, call: Call, inputs: Iterable[Any] | None, attempt: int, signals: Signals
) -> Steps[Any]:
    __tracebackhide__ = True
    check_call(call)
    _check(call, inputs, attempt)
    trial = Trial(workers, call, new_id(), read_signals(call, signals), attempt)
    given = list(inputs or ())
    try:
        while True:
            task = yield from trial.run(given)
            if inputs is not None and not (task.has_failed or task.unrun_reason):
                task.encode(task.result)  # A step's result is always kept.
            outcomes = yield from trial.worker.settle(task)
            if not any(it.kind == "waiting" for it in outcomes):
                break
    finally:
        trial.remove_if_unfinished()
    if failed := failed_among(outcomes):
        raise explained(failed, will_retry=False)
    if task.has_failed and is_only(task.exception, Snooze):
        raise task.exception
    if not any(it.kind == "done" for it in outcomes):
        raise JobFailed(f"{task.definition.name} was cancelled before it could finish.")
    if task.encode_error:
        raise JobFailed(
            f"{task.definition.name} ran, but its result can't be stored: {task.encode_error}"
        ) from task.encode_error
    trial.check_others()
    trial.check_all_sent()
    if (text := task.encoded_result) is None:
        return task.result
    decode = task.definition.signature.result.decode
    return (yield trial.worker.lifetime.piece(lambda: decode(text.encode())))


def _check(call: Call, inputs: object, attempt: object) -> None:
    if inputs is not None and (
        isinstance(inputs, str | bytes | dict) or not isinstance(inputs, Iterable)
    ):
        raise InvalidArguments(
            f"inputs= can't be a {type(inputs).__name__}. Give a list, with each parent's result."
        )
    most = call._definition.retry.attempts
    if type(attempt) is not int or not 1 <= attempt <= most:
        raise InvalidArguments(
            f"attempt={attempt!r:.60} must be a whole number from 1 to {most}, "
            f"the attempts that {call._definition.name} has."
        )
