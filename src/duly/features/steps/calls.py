"""`step` and `sleep`."""

import inspect
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from duly.features.steps import values
from duly.features.steps.failures import Failures
from duly.features.steps.journal import Journal, inside
from duly.features.steps.scopes import check_items
from duly.model.codec import Codec, SerializationError
from duly.model.steps import InvalidStep, StepId, Wait
from duly.runtime.operations import Operation
from duly.stores.requests import ReadTime

_KEYS = uuid.UUID("6d1f3a52-7c0e-4b8a-9f41-2e5d8b7c9a10")


def idempotency_key(job_id: str, step: StepId) -> str:
    """A UUID, since some payment providers take nothing longer."""
    return str(uuid.uuid5(_KEYS, f"{job_id}\t{step.name}\t{step.item}"))


def look_up(
    journal: Journal, failures: Failures, name: str
) -> Operation[tuple[StepId, str | None]]:
    """The step and its saved result, or None if it must be run."""
    step = yield from journal.begin("step", name)
    if failures.keep_caught(step):  # Now, so that a crash in this step resumes in its branch.
        yield from journal.save({})
    failures.replay(step)
    if saved := journal.find(step, "result"):
        return step, saved.value
    yield from journal.check_owned()
    journal.check_room(step)
    return step, None


@contextmanager
def running(journal: Journal, failures: Failures, step: StepId) -> Iterator[None]:
    token = inside.set((journal.job.id, step))
    try:
        with failures.noting(step):
            yield
    finally:
        inside.reset(token)
    journal.check_finished()


def save(journal: Journal, step: StepId, codec: Codec, result: object) -> Operation[str]:
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidStep(
            f"The function of {step} is async, so it has not run. Await astep instead."
        )
    try:
        text = values.encode(codec, "result", result)
    except SerializationError as error:
        raise InvalidStep(
            f"{step} ran, but its result can't be stored: {error}. Give its function a return type "
            "that fits and is imported at run time, give the class an app.codec(...), or return "
            "plain data such as an id. `duly dead retry` then runs that step again."
        ) from None
    yield from journal.save(journal.record(journal.new(step, "result", value=text)))
    check_items(journal.job.id, step)
    return text


def sleep(journal: Journal, name: str, delay: float, at: float) -> Operation[None]:
    """Its end is fixed by the first run that gets here."""
    step = yield from journal.begin("sleep", name)
    if state := journal.find(step, "state"):
        is_over = yield from journal.has_passed(state.until or 0)
    else:
        journal.check_room(step)
        now = yield from journal.ask(ReadTime())
        state = journal.new(step, "state", until=round(max(now + delay, at), 3))
        journal.defer(journal.record(state))
        is_over = (state.until or 0) <= now
    if not is_over:
        journal.suspend(Wait(f"the end of the sleep {name!r}", state.until))
