"""The little that must be remembered of a dead job, to group it and to know it again."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, json

from duly.model.jobs import Failure, StoredJob, meta_of, storable
from duly.model.secrets import scrub, secrets_in
from duly.model.secrets.screening import may_hold_secret
from duly.model.tracebacks import Frame, origin

_LONGEST = 600  # Characters of a message. A longer one keeps its two ends.
_TYPE = re.compile(r"[^\W\d][\w.]{0,199}(?=:|$)")
_KINDS = {"crash": "Crashed", "unreadable": "Unreadable"}
_NO_FAILURE = Failure(0, "error", "")


class Letter(Struct, frozen=True, gc=False):
    """One death of one job. An id that is deleted and stored again starts its versions again."""

    at: float
    id: str
    version: int
    queue: str
    pages: int  # Its size, in units of 4 kB.
    error: str  # Masked.
    reading: int  # Which of an index's refreshes found it.

    def is_of(self, job: StoredJob) -> bool:
        return (job.at, job.version) == (self.at, self.version)


by_death = attrgetter("at", "id")


class Cause(NamedTuple):
    """What a group's members share. The line's text stands for its number, which deploys change."""

    job: str
    error_type: str
    file: str = ""
    function: str = ""
    code: str = ""
    equal_lines: int = 0  # Those before it in its function.
    line: int = 0  # Only if the traceback has no source.


def examine(job: StoredJob, reading: int) -> tuple[Letter, Cause, int]:
    """Also returns the number of the line that raised, or 0."""
    meta = meta_of(job)
    failure = meta.failures[-1] if meta.failures else _NO_FAILURE
    frame, error = _frame_and_error(failure, job.name)
    # Earlier releases stored errors with less masking.
    is_suspect = may_hold_secret(job.payload) or may_hold_secret(json.encode(meta.headers))
    secrets = secrets_in(job.payload, meta.headers) if is_suspect else ()
    error = _masked(error, secrets)
    named = _TYPE.match(error)
    error_type = _KINDS.get(failure.kind) or (named[0] if named else "")
    cause = _cause(job.name, error_type, frame, meta.equal_lines)
    if secrets:
        cause = cause._replace(code=_masked(cause.code, secrets))
    pages = (len(job.payload) + len(job.meta)) >> 12
    letter = Letter(job.at, job.id, job.version, _shared(job.queue), pages, error, reading)
    return letter, cause, frame.line if frame else 0


def error_of(job: StoredJob) -> str:
    """Its message as a group lists it, but whole."""
    return _frame_and_error((meta_of(job).failures or [_NO_FAILURE])[-1], job.name)[1]


def fingerprint(letters: Iterable[Letter]) -> str:
    """The same, in any process and any order, for the same deaths of the same jobs."""
    total = sum(int(digest(f"{it.id} {it.version} {it.at}"), 16) for it in letters)
    return digest(str(total))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _frame_and_error(failure: Failure, job: str) -> tuple[Frame | None, str]:
    # A time-out strikes wherever the job happens to be.
    frame, member = origin("" if failure.kind == "timeout" else failure.traceback, job)
    return frame, f"{failure.error}, first {member}" if member else failure.error


@lru_cache(1000)
def _cause(job: str, error_type: str, frame: Frame | None, equal_lines: int) -> Cause:
    if frame is None:
        return Cause(job, error_type)
    file, function, code = (storable(scrub(it), 200) for it in frame[:3])
    return Cause(job, error_type, file, function, code, equal_lines, 0 if code else frame.line)


@lru_cache(1000)
def _masked(text: str, secrets: Sequence[str]) -> str:
    return storable(scrub(text, secrets), _LONGEST)


@lru_cache(1000)
def _shared(text: str) -> str:
    """One copy for all the letters that have it."""
    return text
