"""Retrying and deleting dead letters, and saying what became of them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from duly.admin.dead_letters.letters import Letter
from duly.admin.jobs import get_job
from duly.admin.results import CutOff, Result
from duly.client.core import Core
from duly.features.debounce.replaced import give_way, is_replaceable, later_jobs
from duly.features.workflows.failure_steps import past_retrying
from duly.model import history
from duly.model.changes import Group, Move, Put, Remove
from duly.model.errors import Error, Unavailable
from duly.model.finalizers import (
    cancel_and_record,
    close_steps,
    finalizers_of,
    flow_changed,
    retake_keys,
)
from duly.model.jobs import Metadata, State, StoredJob, meta_of
from duly.model.keys import PAUSED
from duly.model.routes import split
from duly.model.units import plural
from duly.stores.protocol import JobStore

Action = Literal["retry", "delete"]
_JOBS, _PAGES = 250, 500  # In one read or write. A page is 4 kB.


class Changed(Result):
    count: int  # Retried or deleted.
    skipped: int = 0  # Retried, deleted or dead again between being counted and their turn.
    cancelled: int = 0  # Expired, so not retried.
    replaced: int = 0  # Cancelled, since they are debounced and a later call has been made.
    # Of those that were retried:
    duplicates: int = 0  # An equal job holds its unique key.
    unknown: int = 0  # The code has no job of its name.
    paused: int = 0
    # Of those that were not:
    failed: int = 0  # Steps of workflows that have failed.


class _Tally(Struct):
    changed: Counter[tuple[str, str]] = field(default_factory=Counter)  # By queue and name.
    cancelled: int = 0
    replaced: int = 0
    duplicates: int = 0
    failed: Counter[str] = field(default_factory=Counter)  # By workflow.
    in_doubt: int = 0  # Those in the write that is under way.


def change_by_id(core: Core, action: Action, ids: Iterable[str]) -> Changed:
    jobs = [get_job(core, job_id) for job_id in dict.fromkeys(ids)]
    for job in jobs:
        if job.state is not State.DEAD:
            raise Error(f"Job {job.id} is {job.state}, not dead, so nothing was changed.")
    parts = (jobs[start : start + _JOBS] for start in range(0, len(jobs), _JOBS))
    return _change(core, action, parts, len(jobs))


def change(
    core: Core,
    action: Action,
    letters: Sequence[Letter],
    counted: int | None = None,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Changed:
    """Changes those that have not changed since. `counted` includes any that are known to have."""
    parts = unchanged(core.store, letters, show)
    return _change(core, action, parts, max(len(letters), counted or 0))


def unchanged(
    store: JobStore,
    letters: Sequence[Letter],
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[list[StoredJob]]:
    """Their jobs, a few at a time."""
    part: dict[str, Letter] = {}
    pages = 0
    for done, letter in enumerate(letters, 1):
        part[letter.id], pages = letter, pages + letter.pages
        if len(part) == _JOBS or pages >= _PAGES or done == len(letters):
            yield [job for job in store.read(list(part)) if part[job.id].is_of(job)]
            show(done, len(letters))
            part, pages = {}, 0


def retry_dead(store: JobStore, jobs: Sequence[StoredJob], tally: _Tally | None = None) -> int:
    """Each gets all its attempts back and keeps its failures, or is cancelled if it is out of date.

    A step of a failed workflow stays dead. Returns how many left the dead letters.
    """
    tally, now = tally or _Tally(), store.now()
    jobs = [job for job in jobs if job.state is State.DEAD]
    failed = past_retrying(store, jobs)
    tally.failed.update(failed.values())
    dead = [(job, _afresh(job)) for job in jobs if job.id not in failed]
    keys = [key for _, meta in dead for key in meta.keys]
    holders = store.read_records(keys) if keys else {}
    expired = {job.id for job, meta in dead if meta.is_expired(job.enqueued, now)}
    later = later_jobs(store, [job for job, _ in dead])

    def group(job: StoredJob, meta: Metadata) -> Group:
        if job.id in later:
            return give_way(job, later[job.id], now)
        return _expire(job, meta, now) if job.id in expired else _retry(job, meta)

    groups = [group(*it) for it in dead]
    applied = _apply(store, groups, tally)
    for job, meta in (each for each, is_applied in zip(dead, applied, strict=True) if is_applied):
        if job.id in later:
            tally.replaced += 1
        elif job.id in expired:
            tally.cancelled += 1
        else:
            tally.changed[job.queue, job.name] += 1
            tally.duplicates += bool(
                {holders.setdefault(it, job.id) for it in meta.keys} - {job.id}
            )
    return sum(applied)


def purge_dead(store: JobStore, jobs: Sequence[StoredJob], tally: _Tally | None = None) -> int:
    tally, now = tally or _Tally(), store.now()
    dead = [job for job in jobs if job.state is State.DEAD]
    applied = _apply(store, [_delete(job, now) for job in dead], tally)
    tally.changed.update((it.queue, it.name) for it, ok in zip(dead, applied, strict=True) if ok)
    return sum(applied)


def _afresh(job: StoredJob) -> Metadata:
    old = meta_of(job)
    return Metadata(
        failures=old.failures,
        headers=old.headers,
        expires=old.expires,
        idempotency_key=old.idempotency_key,
        keys=old.keys,
        calls=old.calls,
        group=old.group if old.calls else "",
        step=old.step and replace(old.step, counted=True),
        lane=old.lane,
        keyed_by=old.keyed_by,
        limited_at=round(time.time() - job.enqueued, 3) if old.lane else 0,
        origin=old.origin,
        has_steps=old.has_steps,
        timeout=old.timeout,
        soft_timeout=old.soft_timeout,
        cause=old.cause,
        unknown=old.unknown,
    )


def _retry(job: StoredJob, meta: Metadata) -> Group:
    lane, keys = meta.group or meta.lane, retake_keys(job.id, meta)
    state, finalizers = State.BLOCKED if lane else State.READY, finalizers_of(job.id, meta)
    move = Move(job.id, job.version, state, 0, lane, meta=meta.dump(), finalizers=finalizers)
    if is_replaceable(meta):  # It is refused if a later call has come since `later_jobs` looked.
        keys = [replace(put, optional=False) for put in keys]
    return [move, *keys]


def _expire(job: StoredJob, meta: Metadata, now: float) -> Group:
    meta.attempts = meta_of(job).attempts
    return [*cancel_and_record(job, meta.expired(), now), *_tell_workflow(meta)]


def _delete(job: StoredJob, now: float) -> Group:
    return [
        Remove(job.id, job.version),
        history.deletion(job, now),
        *close_steps(job.id, meta_of(job)),
        *_tell_workflow(meta_of(job)),
    ]


def _tell_workflow(meta: Metadata) -> list[Put]:
    return [flow_changed(meta.step.flow, meta.step.watched)] if meta.step else []


def _apply(store: JobStore, groups: Sequence[Group], tally: _Tally) -> list[bool]:
    tally.in_doubt = len(groups)
    applied = store.apply_each(groups) if groups else []
    tally.in_doubt = 0
    return applied


def _change(
    core: Core, action: Action, parts: Iterable[Sequence[StoredJob]], counted: int
) -> Changed:
    store, tally, apply = core.store, _Tally(), retry_dead if action == "retry" else purge_dead
    try:
        # Read first, so that no failure after the last write can hide what was done.
        pauses = {key.removeprefix(PAUSED) for key in store.all_records(PAUSED)}
        for jobs in parts:
            apply(store, jobs, tally)
    except Unavailable as error:
        in_doubt = tally.in_doubt if error.uncertain else 0
        message = f"{_cut_off(action, tally, in_doubt, counted)} {error}"
        raise CutOff(
            message, uncertain=bool(tally.changed or tally.cancelled or tally.replaced or in_doubt)
        ) from error
    count, changed = tally.changed.total(), tally.changed.items()
    skipped = counted - count - tally.cancelled - tally.replaced - tally.failed.total()
    result = Changed("", count, skipped, tally.cancelled, tally.replaced, tally.duplicates)
    result.failed, notes = tally.failed.total(), []
    if action == "retry":
        unknown, paused = Counter[str](), Counter[str]()
        for (queue, name), jobs_retried in changed:
            if name not in core.definitions:
                unknown[name[:100]] += jobs_retried
            if pauses & {queue, split(queue)[0]}:
                paused[split(queue)[0]] += jobs_retried
        result.unknown, result.paused = unknown.total(), paused.total()
        notes = [*_caveats(result, unknown, paused), *_left_dead(tally.failed)]
    result.message = " ".join([*_outcomes(action, result), *notes])
    return result


def _outcomes(action: Action, result: Changed) -> Iterator[str]:
    if result.count or not (result.cancelled or result.replaced or result.skipped or result.failed):
        yield f"{'Retried' if action == 'retry' else 'Deleted'} {plural(result.count, 'job')}."
    elif not (result.cancelled or result.replaced):
        yield "Nothing was changed."
    if result.cancelled:
        yield f"Cancelled {plural(result.cancelled, 'job')} that had expired, and so can't run."
    if result.replaced:
        yield _replaced(result.replaced)
    if result.skipped:
        yield f"Left alone: {result.skipped:,} that had changed since."


def _replaced(count: int) -> str:
    return f"Cancelled {plural(count, 'debounced job')} whose arguments a later call had replaced."


def _caveats(result: Changed, unknown: Counter[str], paused: Counter[str]) -> list[str]:
    def who(count: int) -> str:
        return "It" if result.count == 1 else "They" if count == result.count else f"{count:,}"

    notes = []
    if unknown:
        notes.append(
            f"{who(result.unknown)} can't run yet: the code has no job {_some(unknown)}, "
            "and a worker that has none will park it."
        )
    if paused:
        notes.append(f"{who(result.paused)} won't start while {_some(paused)} is paused.")
    if result.duplicates:
        notes.append(
            f"{who(result.duplicates)} will run as well as an equal job that holds the unique key."
        )
    return notes


def _left_dead(failed: Counter[str]) -> Iterator[str]:
    if failed:
        flows = f"{len(failed):,} workflows" if len(failed) > 1 else f"workflow {min(failed)}"
        yield (
            f"Not retried: {plural(failed.total(), 'step')} of {flows}, which failed and so took "
            "the on_failure branch. To try again, start a new workflow, "
            "with a new key if it had one."
        )


def _some(names: Counter[str]) -> str:
    shown = [repr(name) for name, _ in names.most_common(3)]
    return " or ".join(shown + ([plural(len(names) - 3, "other")] if len(names) > 3 else []))


def _cut_off(action: Action, tally: _Tally, in_doubt: int, counted: int) -> str:
    verb, count = "retried" if action == "retry" else "deleted", tally.changed.total()
    if not (count or tally.cancelled or tally.replaced or in_doubt):
        return f"Nothing was {verb}."
    parts = [f"Cut off after {count:,} of {plural(counted, 'job')} had been {verb}."]
    if tally.cancelled:
        parts.append(f"Cancelled {plural(tally.cancelled, 'job')} that had expired.")
    if tally.replaced:
        parts.append(_replaced(tally.replaced))
    if in_doubt:
        parts.append(f"Another {in_doubt:,} may or may not have been {verb}.")
    if rest := counted - count - tally.cancelled - tally.replaced - in_doubt:
        parts.append(f"The other {rest:,} were not touched.")
    return " ".join(parts)
