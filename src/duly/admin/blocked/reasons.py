"""What one blocked job waits for, and what a person must do about it, if anything."""

from functools import cached_property
from typing import Literal, NamedTuple

from duly.admin.blocked.overdue import overdue_waits
from duly.admin.limits.key_values import values_in, written
from duly.admin.limits.usage import Usage
from duly.client.core import Core
from duly.features import workflows
from duly.features.steps.inbox import WakeUp
from duly.features.workflows.held import Holder, held_steps
from duly.model import keys
from duly.model.codec import SerializationError
from duly.model.controls import Limit
from duly.model.definition import as_enqueued
from duly.model.errors import Corrupt, InvalidJob
from duly.model.jobs import CHILDREN, State, StoredJob, meta_of, storable
from duly.model.secrets import scrub, secrets_in

Kind = Literal[
    "parked",
    "limit",
    "group",
    "batch",
    "delayed",
    "parents",
    "held_flow",
    "signal",
    "children",
    "overdue_wait",
    "retries_held",
    "outbox",
    "moving",
    "other",
]


class Reason(NamedTuple):
    kind: Kind
    waiting_for: str
    fix: str = ""  # Only if it needs a person.


RETRIES_HELD = Reason(
    "retries_held",
    "a trial run to succeed, since nearly every run fails and the circuit breaker is open",
    "Fix what makes the job fail. `duly jobs list --state blocked` shows the errors.",
)
_BY_LANE = {
    keys.BREAKER_LANE: RETRIES_HELD,
    keys.OUTBOX_LANE: Reason("outbox", "the outbox to send it to its broker"),
    keys.MOVING_LANE: Reason(
        "moving", "`duly jobs move` to finish", "If that command has stopped, run it again."
    ),
    keys.UNUSABLE_LANE: Reason("other", "its move to the dead letters, since it can't be read"),
}


class Explainer:
    """For one list or page. Past a bound on what it reads, its reasons are less specific."""

    def __init__(self, core: Core, is_thorough: bool = False, names_keys: bool = True) -> None:
        """Without `names_keys`, a limited job's reason also fits others that have other keys."""
        self._core = core
        self._names_keys = names_keys
        self._lookups_left = 1000 if is_thorough else 60
        self._steps_left = 10 * workflows.MOST_STEPS if is_thorough else 1000
        self._by_lane: dict[str, Reason] = {}
        self._held: dict[str, dict[str, Holder]] = {}  # By flow.

    def reason(self, job: StoredJob) -> Reason | None:
        if job.state is not State.BLOCKED:
            return None
        match prefix := job.lane.partition("/")[0] + "/":
            case keys.PARKED_LANE:
                return self._parked(job)
            case keys.FILLING_LANE | keys.BATCH_LANE:
                return self._batched(job)
            case keys.SIGNAL_LANE:
                return self._signal(job)
            case keys.JOIN if job.lane.split("/")[1].endswith(CHILDREN):
                return Reason("children", "its children to end")
            case keys.JOIN:
                return self._step(job)
            case keys.LIMIT_LANE | keys.GROUP_LANE:
                if not (reason := self._by_lane.get(job.lane)):
                    explain = self._limited if prefix == keys.LIMIT_LANE else self._grouped
                    reason = self._by_lane[job.lane] = explain(job)
                if job.due > self._now and not reason.fix:
                    return Reason("delayed", f"its due time, and then {reason.waiting_for}")
                return reason
        return _BY_LANE.get(prefix) or Reason("other", "a release from the lane that it is in")

    @cached_property
    def overdue(self) -> dict[str, WakeUp]:
        return overdue_waits(self._core.store, self._now)

    @cached_property
    def _usage(self) -> Usage:
        return Usage(self._core.store, self._core.definitions)

    @cached_property
    def _now(self) -> float:
        return self._core.store.now()

    def _parked(self, job: StoredJob) -> Reason:
        meta, definition = meta_of(job), self._core.definitions.get(job.name)

        def safe(text: str) -> str:
            return storable(scrub(text, secrets_in(job.payload, meta.headers)), 300).rstrip(".")

        if not definition and meta.error and "/" in job.name:  # Another system's message.
            fix = "Map its name in app.consume(...), or cancel it."
            return Reason("parked", f"a job to map it to ({safe(meta.error)})", fix)
        if not definition:
            return _unknown(job, "parked")
        try:
            as_enqueued(self._core.definitions, definition, meta).signature.verify(job.payload)
        except (SerializationError, InvalidJob, Corrupt) as error:
            fix = "Deploy code that takes those arguments, or it will become a dead letter."
            return Reason("parked", f"code that its arguments fit ({safe(str(error))})", fix)
        lacking = "that can read its arguments" if meta.parked_at else "whose code has this job"
        fix = "Deploy this code to the queue's workers. Their log's `job parked` says what failed."
        return Reason("parked", f"a worker {lacking}", fix)

    def _limited(self, job: StoredJob) -> Reason:
        if job.name not in self._core.definitions:
            return _unknown(job, "limit")
        usage, definition = self._usage, self._core.definitions[job.name]
        if not (needed := usage.keys_of(job.lane)):
            return Reason("limit", "a release from limits that its code no longer has")
        if len(needed) > 1 and self._may_look_up():
            needed = usage.holding(job.lane) or needed
        names = []
        for limit in dict.fromkeys(usage.limits[key.limit].limit for key in needed):
            values = self._names_keys and limit.key and values_in(job, definition, limit.key)
            names.append(_spelt(limit) + (f" for {written(values)}" if values else ""))
        return Reason("limit", f"a permit from {' and '.join(names)}")

    def _batched(self, job: StoredJob) -> Reason:
        if job.name not in self._core.definitions:
            return _unknown(job, "batch")
        if job.lane.startswith(keys.BATCH_LANE):
            return Reason("batch", f"the run of job {job.lane.removeprefix(keys.BATCH_LANE)}")
        if job.due > self._now:
            return Reason("delayed", "its due time, and then its batch to fill")
        return Reason("batch", "its batch to fill, or half of its target to pass")

    def _grouped(self, job: StoredJob) -> Reason:
        first = self._may_look_up() and self._core.store.record(keys.GROUP_HOLDER + job.lane)
        if meta_of(job).calls:
            earlier = f"job {first}" if first else "any earlier job"
            return Reason("group", f"the end of {earlier}, which has the same debounce key")
        return Reason("group", "its turn in its group" + (f", behind job {first}" if first else ""))

    def _signal(self, job: StoredJob) -> Reason:
        meta = meta_of(job)
        name = meta.masked_signal or job.lane.split("/", 2)[-1]
        name = scrub(name, secrets_in(job.payload, meta.headers))
        if not (wake_up := self.overdue.get(job.lane)):
            return Reason("signal", f"the signal {name!r}")
        what = "has timed out" if wake_up.queue else "has been sent"
        fix = "Start a worker, an autoscaler or `duly web`. If one is running, see its log."
        return Reason("overdue_wait", f"a process to wake it, as the signal {name!r} {what}", fix)

    def _step(self, job: StoredJob) -> Reason:
        flow_id, store = job.lane.split("/")[1], self._core.store
        if flow_id not in self._held and self._may_look_up():
            flow, self._held[flow_id] = workflows.flow_of(store, flow_id), {}
            if flow and flow.steps <= self._steps_left and (it := workflows.read(store, flow_id)):
                self._steps_left -= flow.steps
                self._held[flow_id] = held_steps(it)
        if holder := self._held.get(flow_id, {}).get(job.id):
            return held_by(holder)
        return Reason("parents", f"its parents in the workflow {flow_id}")

    def _may_look_up(self) -> bool:
        self._lookups_left -= 1
        return self._lookups_left >= 0


def held_by(holder: Holder) -> Reason:
    cancel = f"`duly flows cancel {holder.id.rpartition('-')[0]}`"
    if holder.state is State.DEAD:
        fix = f"Run `duly dead retry {holder.id}`, or {cancel}."
        return Reason("held_flow", f"the workflow step {holder.id}, which is dead", fix)
    ended = "cancelled" if holder.state is State.CANCELLED else "deleted"
    return Reason(
        "held_flow", f"the workflow step {holder.id}, which was {ended}", f"Run {cancel}."
    )


def _unknown(job: StoredJob, kind: Kind) -> Reason:
    fix = "Deploy that job, name it in the aliases= of its successor, or cancel it."
    return Reason(kind, f"code that has a job named {job.name:.200}", fix)


def _period(seconds: float) -> str:
    units = (86400, "d"), (3600, "h"), (60, "m")
    length, unit = next((it for it in units if not seconds % it[0]), (1, "s"))
    return f"{seconds / length:g}{unit}"


def _spelt(limit: Limit) -> str:
    """As the code declares it."""
    terms = [str(limit.count)]
    terms += [f"per='{_period(limit.per)}'"] if limit.per else []
    terms += [f"key={limit.key if limit.key[1:] else limit.key[0]!r}"] if limit.key else []
    terms += [f"name={limit.name!r}"] if limit.name else []
    return f"{'Rate' if limit.per else 'Concurrency'}({', '.join(terms)})"
