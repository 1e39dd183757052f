"""What a burst of calls with one key comes to. Nothing here reads or writes a store."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from duly.features.debounce.replaced import is_replaceable
from duly.features.entries import Entry, due_time, later_expiry
from duly.model.changes import Contents, Insert
from duly.model.finalizers import finalizers_of
from duly.model.jobs import ENDED, OTHER_ARGUMENTS, Metadata, State, read_meta
from duly.model.keys import LIMIT_LANE, MOVING_LANE
from duly.stores.transactional import JobSnapshot


class Merged(NamedTuple):
    """What a waiting job becomes. Its state stays, so a caller's transaction can write this too."""

    due: float
    lane: str
    meta: Metadata
    contents: Contents


def bursts(entries: Iterable[Entry]) -> list[list[Entry]]:
    """In order of key, so that two writers with the same keys don't deadlock."""
    by_key: dict[str, list[Entry]] = {}
    for entry in entries:
        by_key.setdefault(entry.debounce[0], []).append(entry)
    return [by_key[key] for key in sorted(by_key)]


def takes_calls(job: JobSnapshot) -> bool:
    """Whether it has yet to read its arguments, or will start afresh when it next does."""
    if job.running or job.state in ENDED or job.lane.startswith(MOVING_LANE):
        return False
    meta = read_meta(job.meta)
    return is_replaceable(meta) and not meta.cancel


def merge(job: JobSnapshot, calls: Sequence[Insert], now: float) -> Merged:
    meta, due, lane = read_meta(job.meta), job.due, job.lane
    # Putting off a job that is already due would hide how late its queue is.
    keeps_place = job.state is State.READY or due <= now
    old_lane = meta.lane
    for call in calls:
        new, wanted = read_meta(call.meta), due_time(call, now)
        made = now if call.enqueued is None else call.enqueued
        meta.due_by = min(meta.due_by, round(made + new.due_by - job.enqueued, 3))
        latest = job.enqueued + meta.due_by
        if not keeps_place:  # Past `latest`, it is a retry or a snooze that it waits for.
            due = min(wanted, latest if latest > now else due)
        meta.expires = later_expiry(meta, job.enqueued, call, now)
        meta.calls += 1
        meta.headers, meta.origin = new.headers, new.origin
        # The job may have run already. A provider must not take new arguments for a repeat of that.
        meta.idempotency_key = new.idempotency_key or call.id
        if new.lane:
            meta.lane, meta.keyed_by = new.lane, meta.keyed_by if meta.permits else new.keyed_by
    # The failures were those of other arguments, so these get every attempt.
    meta.attempts = meta.crashes = meta.vanished = 0
    meta.timed_out_on, meta.started = None, False
    if meta.permits and meta.lane != old_lane:  # Its worker will trade them for the right ones.
        meta.lane, meta.keyed_by = old_lane, OTHER_ARGUMENTS
    if lane.startswith(LIMIT_LANE):
        lane = meta.lane or lane
    if not keeps_place:
        meta.limited_at = round(due - job.enqueued, 3)
    last = calls[-1]
    return Merged(due, lane, meta, Contents(last.payload, last.priority, last.tenant))


def group_for(first: Insert, earlier: JobSnapshot | None) -> str:
    """That of the job before it, whose name or queue a deploy may have changed since."""
    return (earlier and read_meta(earlier.meta).group) or read_meta(first.meta).group


def new_job(calls: Sequence[Insert], group: str, has_turn: bool, now: float) -> Insert:
    """It has the id of the first call."""
    first, *others = calls
    meta, due = read_meta(first.meta), due_time(first, now)
    enqueued = now if first.enqueued is None else first.enqueued
    if others:
        job = JobSnapshot(State.SCHEDULED, "", enqueued, due, first.meta, first.payload)
        due, _, meta, _ = merge(job, others, now)
    meta.group = group
    return replace(
        calls[-1],
        id=first.id,
        enqueued=first.enqueued,
        delay=due - enqueued,
        at=0,
        lane=meta.lane if has_turn else group,
        meta=meta.dump(),
        finalizers=finalizers_of(first.id, meta),
    )
