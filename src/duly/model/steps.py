"""What a job saves as it goes, and what it can wait for between two runs."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from duly.model.changes import Change, Drop, Owned, Put
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import Metadata, StoredJob
from duly.model.keys import HAS_STEPS, SAVED
from duly.model.retry import Abort

MOST_STEPS = 20_000  # Sleeps, signals received, gathers and loops count too.
MOST_SAVED_BYTES = 64 * 2**20  # They are read in one call.
MOST_CHILDREN = 20_000
MOST_UNREAD = 2000

Kind = Literal["step", "sleep", "receive", "gather", "iterate"]
# A `state` is of something that has begun. A `page` holds some of a gather's results.
Part = Literal["state", "result", "failure", "page"]
Records = dict[str, str | None]  # By key. None deletes one.


class InvalidStep(InvalidJob, Abort):
    """A job uses its steps in a way that another attempt would not fix, so it is dead at once."""


class Suspended(BaseException):
    """Unwinds a job that must give up its slot. Like `CancelledError`, it must not be caught."""


class StepId(NamedTuple):
    kind: Kind
    name: str
    item: str = ""  # Inside `iterate`, a digest of the item's key.
    repeat: int = 0  # How many signals of this name were received before.

    def __str__(self) -> str:
        return f"{self.kind}({self.name!r})"


class Saved(Struct, omit_defaults=True, gc=False):
    """One record of a job's journal."""

    step: StepId
    part: Part
    order: int  # The records of one step share it.
    at: float
    piece: int = 0  # Which failure, or which page.
    value: str = ""  # A result, a signal, an exception or a cursor, as a codec wrote it.
    until: float | None = None  # When a sleep ends, or the wait for a signal does.
    expects: str = ""  # A signal's type, for people to read.
    misfits: list[str] = []  # The keys of the signals that did not fit that type.
    timed_out: bool = False
    waited: bool = False  # The job has waited since it caught this failure.
    flow: str = ""  # What the ids of a gather's children start with.
    count: int = 0  # Of children, or of the items that a loop has finished.
    started: int = 0  # How many of the children have been enqueued.
    masked_name: str = ""  # If the step's name quotes a secret from an earlier result or signal.


# A page has each child's job, and what it returned.
decode_page = msgspec.json.Decoder(list[tuple[str, str]]).decode


def journal_prefix(job_id: str) -> str:
    return f"{SAVED}{job_id}/step/"


def key_of(job_id: str, step: StepId, part: Part, piece: int = 0) -> str:
    kind, name, item, repeat = step
    return f"{journal_prefix(job_id)}{kind}\t{name}\t{item}\t{repeat}\t{part}\t{piece}"


class Wait(Struct):
    """With a lane the job is blocked, and else it is due at `until`, or at once."""

    reason: str
    until: float | None = None
    lane: str = ""
    # Written with the move to that lane. If a condition fails, what it awaits may have come.
    changes: list[Change] = []
    masked_signal: str = ""  # If the name in the lane quotes a secret.


class Report(Struct):
    """What a run that used steps leaves for its outcome."""

    wait: Wait | None
    closing: list[Change]  # For if the job is done.


def saving(job: StoredJob, records: Records, awaited: bool = False) -> list[Change]:
    writes = [
        Drop(key) if text is None else Put(key, text, awaited=awaited)
        for key, text in records.items()
    ]
    return [Owned(job.id, job.owner), *writes]


def progress_mark(job: StoredJob) -> Records:
    """Says that this run has finished something. Only a run that follows a crash writes it."""
    return {HAS_STEPS + job.id: f"{new_id()} {job.version}"}


def forgive_crashes(job: StoredJob, meta: Metadata, records: Mapping[str, str | None]) -> None:
    """For a run that has crashed. If it got further than those before, theirs no longer count."""
    if (records.get(HAS_STEPS + job.id) or "").endswith(f" {job.version}"):
        meta.crashes = meta.vanished = 0


def is_suspension(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_suspension, error.exceptions))
    return isinstance(error, Suspended)
