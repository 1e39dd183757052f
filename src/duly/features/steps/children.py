"""`gather`: starting a job's children, waiting for them, and letting them go.

A child is stored like a workflow's step, which even the last release's workers count down a join
for and keep the result of. Once all have ended, the parent saves their results and detaches them.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from duly.features.steps.failures import Failures
from duly.features.steps.journal import Journal
from duly.features.workflows import step_id
from duly.model.batches import batches
from duly.model.changes import Change, Drop, Group, Move, Put, Release, Remove
from duly.model.errors import JobFailed
from duly.model.finalizers import (
    CANCELLED_KEPT,
    cancel_and_record,
    children_lane,
    children_revised,
    request_to_stop,
)
from duly.model.ids import new_id
from duly.model.jobs import CHILDREN, ENDED, Cancellation, State, StoredJob, meta_of
from duly.model.keys import JOIN
from duly.model.steps import (
    MOST_CHILDREN,
    MOST_SAVED_BYTES,
    InvalidStep,
    Records,
    Saved,
    StepId,
    Wait,
    decode_page,
)
from duly.runtime.operations import Operation, Pause
from duly.stores.records import dump
from duly.stores.requests import ReadJobs, ReadRecords, ReadTime, Write, apply, read_record

Result = tuple[str, str]  # A child's job, and what it returned.
# Given what their ids start with and the first one's number, it enqueues the next few children.
# To do so it calls the function with how many that is, and the changes to write.
Enqueue = Callable[[str, int, Callable[[int, list[Change]], Operation[Saved]]], Operation[Saved]]

_READ_AT_ONCE = 250
_PAGE_BYTES = 2**20
_ORPHANED = "the job that started it has ended"


def gather(
    journal: Journal,
    failures: Failures,
    name: str,
    count: int,
    groups: Mapping[str, str],
    enqueue: Enqueue,
) -> Operation[tuple[StepId, list[Result]]]:
    """`groups` has the names of the children's groups, by lane."""
    step = yield from journal.begin("gather", name)
    failures.replay(step)
    if not journal.find(step, "result"):
        state = journal.find(step, "state") or _new(journal, step, count)
        if state.started < state.count:
            yield from _check_groups(journal, step, groups)
            yield from _start(journal, state, count, enqueue)
        results = yield from _results(journal, failures, state)
        yield from _save(journal, step, results)
    if attached := journal.find(step, "state"):
        yield from detach(attached)
        yield from journal.save(journal.forget(attached))
    results, piece = [], 0
    while page := journal.find(step, "page", piece):
        results, piece = results + decode_page(page.value), piece + 1
    return step, results


def is_children_lane(lane: str) -> bool:
    return lane.startswith(JOIN) and lane.endswith(f"{CHILDREN}/0")


def _new(journal: Journal, step: StepId, count: int) -> Saved:
    journal.check_room(step)
    gathers = {it.step: it.count for it in [*journal.saved.values()] if it.flow}
    if (total := sum(gathers.values()) + count) > MOST_CHILDREN:
        raise InvalidStep(
            f"{step} would bring this job to {total:,} children, and the limit is "
            f"{MOST_CHILDREN:,}. Give each child more to do, or children of its own."
        )
    return journal.new(step, "state", flow=new_id() + CHILDREN, count=count)


def _check_groups(journal: Journal, step: StepId, groups: Mapping[str, str]) -> Operation[None]:
    """A waiting job keeps its group's turn, so a descendant in that group could never start."""
    job: StoredJob | None = journal.job
    while groups and job and job.state not in ENDED:
        meta = meta_of(job)
        if meta.group in groups:
            raise InvalidStep(
                f"{step} started no child. One is in the group {groups[meta.group]!r:.200}, whose "
                f"turn {job.name} ({job.id}) keeps while it waits for that child, so neither "
                "could go on. Give the children another group, or none."
            )
        if not (meta.step and meta.step.is_child and meta.origin):
            return
        job = next(iter((yield from journal.ask(ReadJobs((meta.origin.id,))))), None)


def _start(journal: Journal, state: Saved, count: int, enqueue: Enqueue) -> Operation[None]:
    """Each write records how many have started, on condition, so none can be repeated."""
    if count != state.count:
        raise InvalidStep(
            f"{state.step} has {count:,} calls, but had {state.count:,} in the run that began to "
            "start them. Make its calls from the job's arguments, or from a step's result."
        )
    while state.started < state.count:
        state = yield from enqueue(state.flow, state.started, partial(_write, journal, state))
        yield Pause()


def _write(journal: Journal, state: Saved, added: int, changes: list[Change]) -> Operation[Saved]:
    stored = dump(state) if state.started else None
    if not state.started:
        changes.append(Put(children_lane(state.flow), str(state.count)))
    state = replace(state, started=state.started + added)
    [(key, text)] = journal.record(state).items()
    is_written = yield from journal.write({}, [Put(key, text or "", expect=stored), *changes])
    # A write whose reply was lost is refused when it is sent again.
    if not is_written and (yield from journal.ask(ReadRecords((key,)))) != [text]:
        journal.lost()
    return state


def _results(journal: Journal, failures: Failures, state: Saved) -> Operation[list[Result]]:
    """Suspends the job unless every child has ended."""
    lane, revised = children_lane(state.flow), children_revised(state.flow, new_id())
    # The revision first: whatever ends after that is read will change it, or find the job blocked.
    [revised.expect] = yield from journal.ask(ReadRecords((revised.key,)))
    # The release takes the lock that a child's outcome takes first, so the two can't deadlock.
    wait = Wait(f"its children in {state.step.name!r}", None, lane, [Release(lane, 0), revised])
    if (yield from journal.ask(ReadRecords((lane,)))) != [None]:
        journal.suspend(wait)
    results: list[Result] = []
    reasons, size = [], journal.size
    for ids in _ids_of(state):
        jobs = {job.id: job for job in (yield from journal.ask(ReadJobs(ids)))}
        if any(job.state not in ENDED for job in jobs.values()):  # A dead one has been retried.
            journal.suspend(wait)
        for job_id in ids:
            if (job := jobs.get(job_id)) and job.state is State.DONE:
                results.append((job.name, meta_of(job).exact_result or "null"))
                size += len(results[-1][1])
            else:
                reasons.append(_why_no_result(job_id, job))
        if size > MOST_SAVED_BYTES:
            raise InvalidStep(
                f"The results of {state.step} can't be saved: a job may save "
                f"{MOST_SAVED_BYTES >> 20} MB. Have the children return ids, and not the data."
            )
        yield Pause()
    if reasons:
        with failures.noting(state.step):
            which = f"{len(reasons):,} of the {state.count:,} children of {state.step}"
            raise JobFailed(f"{which} ended without a result. {reasons[0]}")
    return results


def wake_if_stranded(parent: StoredJob) -> Operation[None]:
    """A child that the last release has retried or rewritten may end without waking its parent."""
    if not is_children_lane(parent.lane) or (yield from read_record(parent.lane)) is not None:
        return
    flow = parent.lane.removeprefix(JOIN).partition("/")[0]
    for numbers in batches(range(MOST_CHILDREN), _READ_AT_ONCE):
        jobs: list[StoredJob] = yield ReadJobs(tuple(step_id(flow, it) for it in numbers))
        if any(job.state not in ENDED for job in jobs):
            return
        if not jobs:
            break
    yield from apply([Release(parent.lane)])


def _why_no_result(job_id: str, job: StoredJob | None) -> str:
    if job is None:
        return f"{job_id} was cancelled or deleted."
    meta, label = meta_of(job), f"{job.name} ({job_id})"
    if meta.cancel:
        return f"{label} was cancelled: {meta.cancel.reason}"
    return f"{label} is dead: {meta.error}"


def _save(journal: Journal, step: StepId, results: list[Result]) -> Operation[None]:
    """In pages, as no store takes a record of any size. The result says that they are whole."""
    records: Records = {}
    first = piece = size = 0
    for number, (name, text) in enumerate(results, 1):
        size += len(name) + len(text)
        if size >= _PAGE_BYTES or number == len(results):
            if records:
                yield from journal.save(records)
                yield Pause()
            page = journal.new(step, "page", piece=piece, value=dump(results[first:number]))
            records, first, piece, size = journal.record(page), number, piece + 1, 0
    flow = state.flow if (state := journal.find(step, "state")) else ""
    result = journal.new(step, "result", flow=flow, count=len(results))
    yield from journal.save(records | journal.record(result))


def detach(state: Saved) -> Operation[list[str]]:
    """Each child becomes a job like any other, and is cancelled unless it has ended.

    Returns the ids of those that were cancelled and have steps of their own.
    """
    parents: list[str] = []
    for ids in _ids_of(state):
        while ids and (jobs := [job for job in (yield ReadJobs(ids)) if meta_of(job).step]):
            now: float = yield ReadTime()
            choices = [_detached(job, now) for job in jobs]
            applied = iter((yield Write([group for groups in choices for group in groups])))
            is_detached = [any([next(applied) for _ in groups]) for groups in choices]  # noqa: C419
            ids = tuple(job.id for job, done in zip(jobs, is_detached, strict=True) if not done)
            parents += [job.id for job in jobs if job.state not in ENDED and meta_of(job).has_steps]
        yield Pause()
    yield from apply([Drop(children_lane(state.flow)), Drop(children_revised(state.flow, "").key)])
    return parents


def _detached(job: StoredJob, now: float) -> list[Group]:
    """Alternatives, of which the store can apply only one."""
    meta = meta_of(job)
    keep, meta.step = meta.step.keep if meta.step else None, None
    if job.state is State.DONE and keep is None:
        return [[Remove(job.id, job.version)]]
    if job.state in ENDED:
        keep = {State.DONE: keep, State.CANCELLED: CANCELLED_KEPT}.get(job.state)
        return [[Move(job.id, job.version, job.state, meta=meta.dump(), keep=keep, ended=job.at)]]
    meta.cancel = meta.cancel or Cancellation(_ORPHANED)
    cancel = cancel_and_record(job, meta, now)
    return [[request_to_stop(job, meta)], cancel] if job.owner else [cancel]


def _ids_of(state: Saved) -> Iterator[tuple[str, ...]]:
    for numbers in batches(range(state.count), _READ_AT_ONCE):
        yield tuple(step_id(state.flow, number) for number in numbers)
