"""Reading one job's history."""

from collections.abc import Sequence

from msgspec import Struct

from duly.model.history import Attempt, Record, Steps, parse_attempt, parse_record, parse_steps
from duly.runtime.operations import Operation
from duly.stores.requests import ReadHistory, store_operation


class JobHistory(Struct):
    record: Record | None = None
    attempts: list[Attempt] = []  # Oldest first.
    steps: Steps | None = None


@store_operation
def history_of(job_id: str) -> Operation[JobHistory]:
    entries: list[bytes] = yield ReadHistory(job_id)
    steps = next(filter(None, map(parse_steps, reversed(entries))), None)
    return JobHistory(_last_record(entries), [*filter(None, map(parse_attempt, entries))], steps)


@store_operation
def record_of(job_id: str) -> Operation[Record | None]:
    """Read it after the job itself, which leaves the store in the write that adds this."""
    return _last_record((yield ReadHistory(job_id)))


def _last_record(entries: Sequence[bytes]) -> Record | None:
    """A job ends twice if its broker delivers it again."""
    return next(filter(None, map(parse_record, reversed(entries))), None)
