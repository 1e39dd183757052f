"""A job's steps, wait and unread signals as they are shown: masked, and cut to previews."""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct

from duly.admin.redaction import Redactor
from duly.admin.steps.children import Children, attached, collected
from duly.admin.steps.reading import JournalReader, SavedStep, awaited
from duly.features.steps import inbox
from duly.model import history
from duly.model.jobs import State, StoredJob
from duly.model.secrets.saved import secrets_in_value
from duly.stores.protocol import Store

_STEPS_ON_A_PAGE, _SIGNALS_ON_A_PAGE = 50, 20
_PAGE_BYTES = 4 * 2**20
_PREVIEW = 200
# Masking must see all of a value, so a page previews only this much of the large ones.
_LARGE, _LARGE_ON_A_PAGE = 2**13, 2**20
_LEARNT_FROM = 100

Status = Literal["done", "waiting", "unfinished", "failed", "timed out", "ended"]


class StepView(Struct):
    number: int
    kind: str
    name: str
    status: Status  # History knows only whether it "ended".
    at: float  # When it ended, or else began.
    in_loop: bool = False
    saved: str | None = None  # A preview of its result or its signal.
    error: str | None = None  # The last that the job caught from it.
    until: float | None = None  # The end of a sleep, or a signal's time-out.
    expects: str | None = None  # A signal's type.
    cursor: str | None = None  # The key of the last item that a loop finished.
    count: int | None = None  # How many it has finished.
    children: Children | None = None


class Awaited(Struct):
    kind: str
    name: str
    since: float
    until: float | None
    expects: str | None

    def __str__(self) -> str:
        if self.kind == "receive":
            return f"the signal {self.name!r}, of type {self.expects}"
        what = "its children in" if self.kind == "gather" else "the end of the sleep"
        return f"{what} {self.name!r}"


class UnreadSignal(Struct):
    name: str
    sent: float
    value: str  # A preview.
    misfit: bool  # The job has found that it is not of the type that it awaits.


class Steps(Struct):
    """These are fields of `JobDetails`."""

    awaits: Awaited | None = None
    steps: list[StepView] = []
    step_count: int = 0
    steps_complete: bool = True
    earlier_steps: int | None = None
    signals: list[UnreadSignal] = []
    signal_count: int = 0


def steps_of(
    store: Store,
    job: StoredJob,
    past: history.Steps | None,
    redactor: Redactor,
    is_page: bool,
    before: int = 0,
) -> Steps:
    """It teaches the redactor the secrets that the steps saved."""
    reader = JournalReader(store, job.id, _PAGE_BYTES if is_page else math.inf)
    saved = reader.steps()
    if past and not saved:
        return _from_history(job, past, redactor)
    shown = [it for it in saved if not before or it.latest.order < before]
    has_earlier = is_page and len(shown) > _STEPS_ON_A_PAGE
    shown = shown[-_STEPS_ON_A_PAGE:] if is_page else shown
    signals = inbox.signals_in(job.id, store.all_records(inbox.prefix_of(job.id)))
    # A token is usually fetched by one of the first steps, or just before its use.
    for step in saved[:_LEARNT_FROM] + shown[-_LEARNT_FROM:]:
        for record in filter(None, (step.result, step.failure)):
            redactor.learn(_secrets(step.id.name if record is step.result else "", record.value))
    for step in saved:
        if masked := step.latest.masked_name:
            lane, masked_lane = (inbox.lane_of(job.id, it) for it in (step.id.name, masked))
            redactor.masked_by_run |= {step.id.name: masked, lane: masked_lane}
    now = store.now() if saved else 0
    viewer = _Viewer(store, redactor, now, _LARGE_ON_A_PAGE if is_page else math.inf)
    wait = awaited(job, saved, now)
    misfits = {key for it in saved if it.state for key in it.state.misfits}
    return Steps(
        viewer.wait(wait) if wait else None,
        [viewer.step(it, is_awaited=it is wait) for it in reversed(shown)][::-1],
        len(saved),
        reader.is_complete,
        shown[0].latest.order if has_earlier else None,
        [
            viewer.signal(it, it.key in misfits)
            for it in signals[: _SIGNALS_ON_A_PAGE if is_page else None]
        ],
        len(signals),
    )


def _from_history(job: StoredJob, past: history.Steps, redactor: Redactor) -> Steps:
    steps = []
    for number, (kind, name, at, has_ended) in enumerate(
        past.last, past.count - len(past.last) + 1
    ):
        # A sleep saves no result, but the job got past it.
        is_passed = kind == "sleep" and (job.state is State.DONE or number < past.count)
        status: Status = "ended" if has_ended or is_passed else "unfinished"
        steps.append(StepView(number, kind, redactor.value(name), status, at / 1000))
    return Steps(steps=steps, step_count=past.count)


def _secrets(name: str, text: str) -> list[str]:
    return [*secrets_in_value(name, text)] if len(text) <= _LARGE else []


class _Viewer:
    def __init__(self, store: Store, redactor: Redactor, now: float, budget: float) -> None:
        self._store = store
        self._redactor = redactor
        self._now = now
        self._budget = budget

    def wait(self, step: SavedStep) -> Awaited:
        state, name = step.state or step.latest, self._redactor.value(step.id.name)
        return Awaited(step.id.kind, name, state.at, state.until, self._expects(step))

    def step(self, step: SavedStep, is_awaited: bool) -> StepView:
        (kind, name, item, _), state, result = step.id, step.state, step.result
        status = "waiting" if is_awaited else self._status(step)
        at = (result or step.latest).at
        view = StepView(step.latest.order, kind, self._redactor.value(name), status, at, bool(item))
        view.until, view.expects = state.until if state else None, self._expects(step)
        view.error = self._error(step.failure.value) if step.failure else None
        if kind == "iterate":
            view.count = (result or step.latest).count
            view.cursor = self._preview("", state.value) if state and state.value else None
        elif kind == "gather" and result:
            view.children = collected(result)
        elif kind == "gather" and state:
            view.children = attached(self._store, state)
        elif result and result.value:
            view.saved = self._preview(name, result.value)
        return view

    def signal(self, signal: inbox.Signal, is_misfit: bool) -> UnreadSignal:
        text: str | None = signal.value
        if text == inbox.APART:
            text = self._store.record(signal.value_key) if self._budget > 0 else None
        value = self._preview(signal.name, text) if text else "(over 1 kB)"
        return UnreadSignal(self._redactor.value(signal.name), signal.sent, value, is_misfit)

    def _status(self, step: SavedStep) -> Status:
        if step.result:
            return "timed out" if step.result.timed_out else "done"
        if step.id.kind == "sleep" and (step.latest.until or 0) <= self._now:
            return "done"
        return "failed" if step.failure else "unfinished"

    def _expects(self, step: SavedStep) -> str | None:
        return (step.state and self._redactor.value(step.state.expects, _PREVIEW)) or None

    def _preview(self, name: str, text: str) -> str:
        if not self._may_mask(text):
            return f"({len(text) / 1000:,.0f} kB)"
        return _cut(self._redactor.named(name, text.encode(), _PREVIEW))

    def _error(self, text: str) -> str:
        if self._may_mask(text):
            match self._redactor.json(text.encode(), 2 * _PREVIEW):
                case [_, str(kind), [str(message)], *_]:
                    return f"{kind}: {message}"
                case [_, str(kind), arguments, *_]:
                    return f"{kind}: {_cut(arguments)}" if arguments else kind
        return self._preview("", text)

    def _may_mask(self, text: str) -> bool:
        if len(text) <= _LARGE:
            return True
        has_room, self._budget = self._budget > 0, self._budget - len(text)
        return has_room


def _cut(value: Any) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return text[:_PREVIEW] + "…" if len(text) > _PREVIEW else text
