"""Storing debounced calls through the store's own connection."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

from duly.features.debounce.merging import bursts, group_for, merge, new_job, takes_calls
from duly.features.entries import Entry, for_holder, holder_in
from duly.model.changes import Change, Insert, Move, Put
from duly.model.errors import Unavailable
from duly.model.jobs import ENDED, State, StoredJob, meta_of, read_meta
from duly.model.keys import GROUP_HOLDER
from duly.runtime.operations import Limits, Operation, Request, run, together
from duly.stores.protocol import Store
from duly.stores.requests import ReadJobs, ReadRecords, ReadTime, Write, store_operation
from duly.stores.transactional import JobSnapshot


class Plan(NamedTuple):
    """The one write that stores a burst, which is refused if anything that was read has changed."""

    ids: list[str]  # The job that each call gets.
    changes: list[Change]
    # The waiting job's count of calls, if nothing of this burst would outlast a further call.
    calls: int | None = None


class Debounced(Request):
    """Concurrent callers' calls are merged before they are written, or all but one would retry."""

    entries: Sequence[Entry]
    durable: bool

    @classmethod
    def perform(cls, store: Store, requests: Sequence[Self]) -> list[set[str]]:
        """Each is answered with the ids of all the jobs that were inserted."""
        entries = [entry for request in requests for entry in request.entries]
        return [run(_store(bursts(entries), requests[0].durable), store)] * len(requests)

    def key(self) -> Hashable:
        return Debounced, self.durable

    def limits(self) -> Limits:
        return self._as_write().limits()

    def weight(self) -> int:
        return self._as_write().weight()

    def extra_time(self) -> float:
        return self._as_write().extra_time()

    def _as_write(self) -> Write:
        return Write([[entry.insert for entry in self.entries]])


def _store(waiting: list[list[Entry]], durable: bool) -> Operation[set[str]]:
    some_stored, is_retry, inserted = False, False, set[str]()
    refused: dict[str, Plan] = {}  # By key, the last retry.
    try:
        while waiting:
            plans = yield from together([plan_for.operation(it, is_retry) for it in waiting])
            plans = [
                plan._replace(changes=[])
                if _is_overtaken(refused.get(burst[0].debounce[0]), plan)
                else plan
                for burst, plan in zip(waiting, plans, strict=True)
            ]
            groups = [plan.changes for plan in plans if plan.changes]
            applied = iter((yield Write(groups, durable)) if groups else ())
            tried, waiting = waiting, []
            for burst, plan in zip(tried, plans, strict=True):
                if not plan.changes or next(applied):
                    some_stored = True
                    inserted.update(it.id for it in plan.changes if type(it) is Insert)
                    for entry, job_id in zip(burst, plan.ids, strict=True):
                        entry.id = job_id
                else:
                    waiting.append(burst)
                    if is_retry:
                        refused[burst[0].debounce[0]] = plan
            is_retry = True
    except Unavailable as error:
        error.uncertain |= some_stored
        raise
    return inserted


def _is_overtaken(refused: Plan | None, plan: Plan) -> bool:
    """Whether a call that was made at the same time won the race, and so may count as the later.

    Then a crowd on one key needs three rounds, not one each. A first refusal proves nothing: it may
    come from the commit of a call that was made long before.
    """
    if refused is None or refused.calls is None or plan.calls is None:
        return False
    return refused.ids == plan.ids and plan.calls > refused.calls


@store_operation
def plan_for(burst: Sequence[Entry], is_retry: bool = False) -> Operation[Plan]:
    keys, turn = burst[0].debounce, GROUP_HOLDER + read_meta(burst[0].insert.meta).group
    once = [put.key for entry in burst for put in entry.idempotency if put.expect is None]
    names = (*keys, turn, *once)
    records = dict(zip(names, (yield ReadRecords(names)), strict=True))
    repeats, fresh = _without_repeats(burst, records)
    if not fresh:
        return Plan([repeats[entry.insert.id] for entry in burst], [])
    calls = [entry.insert for entry in fresh]
    # A job that has lost its key, to a later one that was cancelled, still has the turn.
    holders = [holder for key in (*keys, turn) if (holder := records[key])]
    # A batch that fails is made again in parts, and this burst may have been stored the first time.
    wanted = (*holders, calls[0].id) if is_retry else tuple(holders)
    jobs: list[StoredJob] = (yield ReadJobs(wanted)) if wanted else []
    job = next((it for it in jobs if it.state not in ENDED), None)
    now: float = yield ReadTime()
    count = None
    if job and takes_calls(JobSnapshot.of_job(job)):
        job_id, (changes, count) = job.id, _change(job, calls, now)
        lost = [key for key in meta_of(job).keys if key in keys and records[key] != job.id]
        changes += [Put(key, job.id, expect=records[key]) for key in lost]
    elif any(it.id == calls[0].id for it in jobs):
        job_id, changes = calls[0].id, []
    else:
        job_id = calls[0].id
        changes = [Put(key, job_id, expect=records[key]) for key in keys]
        if has_turn := not (job or records[turn]):
            changes.append(Put(turn, job_id, expect=None))
        group = group_for(calls[0], JobSnapshot.of_job(job) if job else None)
        changes.append(new_job(calls, group, has_turn, now))
    taken = {put.key: for_holder(job_id, put) for entry in fresh for put in entry.idempotency}
    ids = [repeats.get(entry.insert.id, job_id) for entry in burst]
    return Plan(ids, [*taken.values(), *changes], None if taken else count)


def _without_repeats(
    burst: Sequence[Entry], records: dict[str, str | None]
) -> tuple[dict[str, str], list[Entry]]:
    """The job of each call whose idempotency key is stored, and the calls that are no repeats."""
    repeats, fresh, seen = {}, [], set[str]()
    for entry in burst:
        keys = [put.key for put in entry.idempotency if put.expect is None]
        if value := next(filter(None, map(records.get, keys)), None):
            repeats[entry.insert.id] = holder_in(value)
        elif seen.isdisjoint(keys):
            seen.update(keys)
            fresh.append(entry)
    return repeats, fresh


def _change(job: StoredJob, calls: Sequence[Insert], now: float) -> tuple[list[Change], int | None]:
    before = meta_of(job)
    due, lane, meta, contents = merge(JobSnapshot.of_job(job), calls, now)
    state, delay = State.BLOCKED if lane else State.READY, None if due == job.due else due - now
    move = Move(job.id, job.version, state, delay, lane, meta=meta.dump(), contents=contents)
    outlasts = (meta.due_by, meta.expires) != (before.due_by, before.expires)
    return [move], None if outlasts else before.calls
