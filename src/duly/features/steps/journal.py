"""One run's view of what its job has saved, and its only way to save more."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import msgspec

from duly.features.steps.scopes import check_items, current_item
from duly.model.changes import Change
from duly.model.errors import Refused, Unavailable
from duly.model.ids import new_id
from duly.model.jobs import NOT_STORED, StoredJob, meta_of
from duly.model.keys import HAS_STEPS
from duly.model.secrets import scrub
from duly.model.steps import (
    MOST_SAVED_BYTES,
    MOST_STEPS,
    InvalidStep,
    Kind,
    Part,
    Records,
    Saved,
    StepId,
    Suspended,
    Wait,
    journal_prefix,
    key_of,
    progress_mark,
    saving,
)
from duly.runtime import logs, timing
from duly.runtime.operations import Blocking, Operation, Pause, Request
from duly.runtime.run import RunControl, running
from duly.stores.protocol import ALL
from duly.stores.records import dump
from duly.stores.requests import ReadPrefixes, ReadTime, Write

_RETRY = 0.25
_LONGEST_NAME = 200

# The job and the step whose function this code is running in.
inside: ContextVar[tuple[str, StepId] | None] = ContextVar("duly.step", default=None)
_decode = msgspec.json.Decoder(Saved).decode


def check_name(name: object, error: type[Exception] = InvalidStep) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise error(
            f"{name!r:.60} can't name a step or a signal. "
            f"Give a name first, of 1 to {_LONGEST_NAME} printable characters."
        )


def parse_journal(records: dict[str, str]) -> dict[str, Saved]:
    """A damaged record is an error, since to ignore it would be to repeat its step."""
    parsed = {}
    for key, text in records.items():
        try:
            parsed[key] = _decode(text)
        except msgspec.DecodeError as error:
            raise InvalidStep(
                f"The record {key!r} is damaged: {error}. Delete it to run that step again."
            ) from None
    return parsed


class Journal:
    def __init__(
        self, job: StoredJob, control: RunControl, open_block: Callable[[], str | None]
    ) -> None:
        """`open_block` names a framework's transaction, if the calling code is inside one."""
        self.job = job
        self.control = control
        self.saved: dict[str, Saved] = {}  # By key.
        self.wait: Wait | None = None
        self.fatal: Exception | None = None  # It fails the run, even if the job catches it.
        self.size = 0
        self._open_block = open_block
        self._secrets = control.saved_secrets()
        self._is_read = False
        self._opened = time.monotonic()
        # When the job was last known to be this worker's, which at first is when it was claimed.
        self._owned_at = self._opened - max(time.time() - job.at, 0)
        self._follows_crash = meta_of(job).crashes > 0
        self._orders = 0
        self._used: set[StepId] = set()
        self._received = Counter[StepId]()
        self._unwritten: Records = {}  # Deferred, and not yet written by `save`.
        self._lock = threading.Lock()

    def begin(self, kind: Kind, name: str) -> Operation[StepId]:
        """Takes the name for this run. The first call reads the whole journal."""
        check_name(name)
        if self.fatal:
            raise self.fatal
        if self.wait:  # The job caught its suspension, or this is in a `finally`.
            raise Suspended(self.wait.reason)
        if (outer := inside.get()) and outer[0] == self.job.id:
            raise InvalidStep(
                f"{kind}({name!r}) was called inside {outer[1]}, whose function does not run "
                "again once it is saved. Call it from the job itself, before or after that step."
            )
        if block := self._open_block():
            raise InvalidStep(
                f"{kind}({name!r}) was called inside {block}. A wait or a crash would roll back "
                "work that is saved as done. Open the transaction inside a step's function instead."
            )
        check_items(self.job.id, StepId(kind, name))
        step = self._take(StepId(kind, name, current_item(self.job.id)))
        if not self._is_read:
            yield from self._read()
        return step

    def give_back(self, step: StepId) -> None:
        """A step that raised may be tried again under its name."""
        with self._lock:
            if step.kind == "receive":
                self._received[step._replace(repeat=0)] -= 1
            self._used.discard(step._replace(kind="step"))

    def find(self, step: StepId, part: Part, piece: int = 0) -> Saved | None:
        return self.saved.get(key_of(self.job.id, step, part, piece))

    def check_room(self, step: StepId) -> None:
        """Before new work, so that no result is refused for the sake of earlier ones."""
        if self.control.stop or self.control.time_left() < 0:
            self.control.saw_stop = True
        self.check_finished()
        advice = "Give part of its work to other jobs."
        if self._orders >= MOST_STEPS:
            raise InvalidStep(
                f"{step} is one too many: a job may have {MOST_STEPS:,} steps. {advice}"
            )
        if self.size >= MOST_SAVED_BYTES:
            raise InvalidStep(
                f"{step} can't begin: a job may save {MOST_SAVED_BYTES >> 20} MB. "
                "Have its steps return ids, and keep the data elsewhere."
            )

    def check_finished(self) -> None:
        """Code that has seen `stopping` may have returned with its work unfinished."""
        if self.control.saw_stop:
            raise Suspended("it was told to stop")

    def new(self, step: StepId, part: Part, **fields: Any) -> Saved:
        with self._lock:
            if not (state := self.find(step, "state")):
                self._orders += 1
            order = state.order if state else self._orders
        at = round(self.job.at + time.monotonic() - self._opened, 3)
        if (secrets := self._secrets()) and (name := scrub(step.name, secrets)) != step.name:
            fields["masked_name"] = name
        return Saved(step, part, order, at, **fields)

    def record(self, saved: Saved) -> Records:
        """Adds it to this run's view, and returns what must be written."""
        key, text = key_of(self.job.id, saved.step, saved.part, saved.piece), dump(saved)
        if key not in self.saved:
            self.size += len(text)
        self.saved[key] = saved
        self._secrets.add_saved(saved)
        if self._follows_crash and (saved.part == "result" or saved.count):
            self._follows_crash = False
            self.defer(progress_mark(self.job))
        return {key: text}

    def forget(self, saved: Saved) -> Records:
        del self.saved[key := key_of(self.job.id, saved.step, saved.part, saved.piece)]
        return {key: None}

    def defer(self, records: Records) -> None:
        """The worker writes these within a second, and before the run's outcome."""
        with self._lock:
            self._unwritten |= records
            self.control.deferred = self.control.deferred or {}
            self.control.deferred |= records
        self.control.changed()

    def save(self, records: Records) -> Operation[None]:
        """Writes them now, with any that were deferred. Ends the run if the job is another's."""
        try:
            is_saved = yield from self.write(records)
        except BaseException as error:  # The work is done, so the outcome still tries to save it.
            self.defer(records)
            if isinstance(error, Exception):  # The job must not take it for its step's failure.
                self.fatal = self.fatal or error
            raise
        if not is_saved:
            self.lost()

    def write(self, records: Records, more: Sequence[Change] = ()) -> Operation[bool]:
        with self._lock:
            records, self._unwritten = self._unwritten | records, {}
        sent = time.monotonic()
        [is_written] = yield from self.ask(Write([[*saving(self.job, records, True), *more]]))
        if is_written:
            self._owned_at = sent
        return bool(is_written)

    def check_owned(self) -> Operation[None]:
        """A run that was held up may have lost its job, and its successor saved the next step."""
        for _ in range(2):  # The first check may itself be held up.
            if time.monotonic() - self._owned_at > timing.HEARTBEAT:
                yield from self.save({})

    def ask(self, request: Request) -> Operation[Any]:
        """It outlasts an outage of the store, which should cost the job no attempt."""
        is_logged = False
        while True:
            try:
                return (yield request)
            except Unavailable as error:
                if isinstance(error, Refused) or self.control.stop or self.control.time_left() < 0:
                    raise
                if not is_logged:
                    is_logged = True
                    logs.warning("a step waits for the store", id=self.job.id, error=str(error))
            yield Pause(_RETRY)

    def has_passed(self, moment: float) -> Operation[bool]:
        """By the store's clock, which need not be read if the run began after that."""
        return moment <= self.job.at or moment <= (yield from self.ask(ReadTime()))

    def suspend(self, wait: Wait) -> NoReturn:
        """If concurrent calls all wait, the job waits for the first, and then for the others."""
        if secrets := self._secrets():
            wait.reason = scrub(wait.reason, secrets)
        self.wait = self.wait or wait
        raise Suspended(wait.reason)

    def lost(self) -> NoReturn:
        self.suspend(Wait("another worker has taken it over"))

    def _take(self, step: StepId) -> StepId:
        with self._lock:
            if step.kind == "receive":
                self._received[step] += 1
                return step._replace(repeat=self._received[step] - 1)
            if (name := step._replace(kind="step")) in self._used:
                raise InvalidStep(
                    f"The name {step.name!r} is used twice in one run, so its second use would get "
                    f"what the first saved. Give each its own, like f'{step.name}-{{n}}'."
                )
            self._used.add(name)
        return step

    def _read(self) -> Operation[None]:
        job = self.job
        if job.version == NOT_STORED:  # Only a stored job has an owner that writes can check.
            yield from self.ask(Blocking(lambda _: running.hand_off(job.id)))
            if not (yield from self.write({})):
                self.lost()
        [records] = yield from self.ask(ReadPrefixes((journal_prefix(job.id),), ALL))
        with self._lock:
            if self._is_read:  # By a concurrent call.
                return
            self.saved = parse_journal(records)
            for saved in self.saved.values():
                self._secrets.add_saved(saved)
            self.size = sum(map(len, records.values()))
            self._orders = max((it.order for it in self.saved.values()), default=0)
            self._is_read = True
        if not records:
            self.defer({HAS_STEPS + job.id: new_id()})
