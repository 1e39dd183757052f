"""A job as it is stored."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from duly.model.errors import Corrupt


class State(StrEnum):
    SCHEDULED = "scheduled"
    BLOCKED = "blocked"
    READY = "ready"
    RUNNING = "running"
    DONE = "done"
    DEAD = "dead"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"  # What a handle says when there is no record. Never stored.


UNFINISHED = (State.SCHEDULED, State.BLOCKED, State.READY, State.RUNNING)
ENDED = frozenset({State.DONE, State.DEAD, State.CANCELLED})
STORED = tuple(state for state in State if state is not State.UNKNOWN)
NOT_STORED = 0  # The version of a job that is still only a broker's message.
LOG_CONTEXT = "log."  # Begins the name of each header that is a field of the log context.
MAX_HEADER_BYTES = 16 * 2**10
CANARY = "duly.canary"  # A drill's job, which every worker knows and which does nothing.
CHILDREN = "u"  # Ends the `flow` of the children of a gather. No other id ends with it.
STORED_NAMES = {"meta": "trail", "finalizers": "ending"}  # In columns, scripts and messages.
_EXPIRED = "it expired before it could"
_UNKNOWN = "(unknown)"  # Where an `_Extensible` keeps such fields in memory. Never stored.


class StoredJob(Struct, array_like=True, gc=False):
    id: str
    version: int  # Goes up with every change, a claim included.
    state: State
    queue: str
    name: str
    payload: bytes
    enqueued: float
    due: float
    at: float  # What its state is dated by: when it is due, or when it started or ended.
    priority: int = 0
    tenant: str = ""
    lane: str = ""  # Where a blocked job waits.
    owner: str = ""  # The process that is running it.
    meta: str = ""  # A `Metadata`, which stores carry without reading.

    @property
    def wait(self) -> float:
        """From when a running job was due to when it started, by the store's clock."""
        return round((self.at - self.due) * 1000) / 1000 if self.at > self.due else 0.0


class _Extensible(Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """Stored JSON that a later release may add to, and that this one must write back whole."""

    unknown: dict[str, Any] = msgspec.field(default_factory=dict, name=_UNKNOWN)


class Failure(_Extensible):
    """One run that went wrong."""

    at: float
    kind: str  # "error", "timeout", "crash", "restart" or "unreadable".
    error: str
    attempt: int = 0
    worker: str = ""
    traceback: str = ""


class Cancellation(_Extensible):
    reason: str
    force: bool = False

    @property
    def is_expiry(self) -> bool:
        return self.reason.startswith(_EXPIRED)


class Step(_Extensible):
    """A job's place in a workflow, or in a gather. Steps and joins go by number."""

    flow: str
    parents: list[int] = []
    always: bool = False
    joins_on_done: list[int] = []
    joins_on_end: list[int] = []
    counted: bool = False  # It has ended once already, and was retried.
    watched: bool = False  # Its workflow has failure steps.
    keep: float | None = None  # How long a child stays once its parent has its result.

    @property
    def is_child(self) -> bool:
        return self.flow.endswith(CHILDREN)


class Origin(Struct, array_like=True, frozen=True):
    """What enqueued a job, if that was not simply the application."""

    # "job", "parent", "death", "schedule", "run now", "workflow", "command", "django", or the name
    # of another system.
    kind: str
    name: str = ""  # Of that job or schedule.
    id: str = ""  # Of that job, workflow or message.


HISTORY_LENGTH = 25
CRASHES_TO_DIE = 3
OTHER_ARGUMENTS = "?"  # As `keyed_by`: its permits are for arguments that it no longer has.
VANISHED = "its worker vanished"
RESTART = "restart"  # The kind of failure that was not the job's fault, and is not charged.


class Metadata(_Extensible, rename={"permit_token": "ticket", "breaker_wait": "held"}):
    """A job's attempts, failures and features' state. Most jobs have none, and store nothing."""

    attempts: int = 0
    crashes: int = 0
    vanished: int = 0  # The times that its whole worker died.
    failures: list[Failure] = []
    equal_lines: int = 0  # In its function, before the line that it died of. See tracebacks.py.
    headers: dict[str, str] = {}
    cancel: Cancellation | None = None
    parked_at: float | None = None
    # Set by a supervisor, which has no retry policies. The next worker to claim it decides.
    timed_out_on: str | None = None
    new_crash: bool = False  # Likewise: its next run tells the app's error tracker.
    result: str | None = None  # As JSON.
    tagged_result: str | None = None  # If `result` is a plain copy, for code that knows no tags.
    result_error: str | None = None
    expires: float | None = None  # In seconds from its enqueue.
    started: bool = False  # Noted only if it can expire, or is debounced.
    idempotency_key: str | None = None
    keys: list[str] = []  # The records that make it unique, or that lead debounced calls to it.
    calls: int = 0  # How many a debounced job stands for.
    due_by: float = 0  # Further calls can't put it off past this, in seconds from its enqueue.
    step: Step | None = None
    lane: str = ""  # Where it waits for its limits.
    permits: dict[str, float] = {}  # Each one's record, and its period if it is a rate's.
    permit_token: str = ""  # The value of those records while they are this job's.
    keyed_by: str = ""  # The arguments whose values chose that lane.
    limited_at: float = 0  # When it began to wait there, in seconds from its enqueue.
    admitted: float | None = None  # When it got its permits, or its group's turn.
    breaker_wait: float = 0  # The seconds for which open circuit breakers have delayed it.
    probe: bool = False  # This run tests whether its breaker can close.
    group: str = ""  # The lane of its FIFO group.
    origin: Origin | None = None
    masked_signal: str = ""  # The name that it last waited for, if that quotes a secret.
    has_steps: bool = False  # An earlier run used them, so the next resumes its work.
    timeout: float | None = None  # Given at its enqueue, in place of the job's own.
    soft_timeout: float | None = None  # Likewise.
    cause: str = ""  # If it is an `on_dead` job, the error that its origin died of.

    @property
    def enqueued_by(self) -> Origin | None:
        if self.step and not self.step.is_child:
            return Origin("workflow", id=self.step.flow)
        return self.origin

    def is_expired(self, enqueued: float, now: float) -> bool:
        return self.expires is not None and now > enqueued + self.expires

    def expired(self) -> "Metadata":
        if self.error:
            reason = f"{_EXPIRED} be retried, after {self.error}"
        else:
            reason = f"{_EXPIRED} {'run again' if self.started else 'start'}"
        self.cancel = Cancellation(storable(reason, 1000))
        return self

    def dump(self) -> str:
        text = msgspec.json.encode(self).decode()
        if _UNKNOWN in text:
            fields = msgspec.to_builtins(self)
            for _, part in _parts(fields):
                part |= part.pop(_UNKNOWN, {})
            text = msgspec.json.encode(fields).decode()
        return "" if text == "{}" else text

    def add_failure(self, failure: Failure) -> None:
        # Ten retries that fail alike need one traceback, not ten.
        for earlier in self.failures:
            if earlier.traceback == failure.traceback:
                earlier.traceback = ""
        self.failures = [*self.failures[1 - HISTORY_LENGTH :], failure]

    def limit_wait(self, job: "StoredJob") -> float | None:
        """How long its limits or its group put off this run's due time."""
        if self.admitted is None:
            return None
        return round(max(job.due - job.enqueued - self.limited_at, 0), 3)

    @property
    def exact_result(self) -> str | None:
        return self.tagged_result or self.result

    @property
    def error(self) -> str | None:
        return self.failures[-1].error if self.failures else None


_decode_meta = msgspec.json.Decoder(Metadata).decode


def parse_meta(text: str) -> Metadata:
    try:
        try:
            return _decode_meta(text) if text else Metadata()
        except msgspec.ValidationError:
            fields = msgspec.json.decode(text, type=dict[str, Any])
        for kind, part in _parts(fields):
            unknown = [name for name in part if name not in kind.__struct_encode_fields__]
            part[_UNKNOWN] = {name: part.pop(name) for name in unknown}
        return msgspec.convert(fields, Metadata)
    except (ValueError, RecursionError) as error:
        raise Corrupt(f"its history reads {text!r}: {error}") from None


def _parts(meta: dict[str, Any]) -> list[tuple[type[_Extensible], dict[str, Any]]]:
    """The JSON objects in a job's metadata, each with its class."""
    failures = meta["failures"] if isinstance(meta.get("failures"), list) else []
    parts: list[tuple[type[_Extensible], Any]] = [(Failure, failure) for failure in failures]
    parts += (Cancellation, meta.get("cancel")), (Step, meta.get("step")), (Metadata, meta)
    return [(kind, part) for kind, part in parts if isinstance(part, dict)]


def read_meta(text: str) -> Metadata:
    """For showing or ending a job, which corrupt metadata must not prevent."""
    try:
        return parse_meta(text)
    except Corrupt:
        return Metadata()


def meta_of(job: StoredJob) -> Metadata:
    return read_meta(job.meta)


class Progress(Struct, frozen=True):
    """What a running job last reported."""

    done: float
    total: float | None = None
    message: str = ""


def are_headers(headers: Mapping[Any, Any]) -> bool:
    texts = [*headers, *headers.values()]
    try:
        joined = "".join(texts)
        joined.encode()  # A file's name, say, may hold a lone surrogate, which JSON can't.
    except (TypeError, UnicodeEncodeError):
        return False
    return len(joined) <= MAX_HEADER_BYTES


def storable(text: str, limit: int) -> str:
    """Users' text, cut in the middle to fit, and free of what some store would refuse."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
