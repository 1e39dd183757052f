"""What an answer must say about the jobs that it could not show."""

from itertools import islice

from msgspec import Struct

from duly.admin.search.conditions import Condition
from duly.admin.search.run import Search
from duly.client.core import Core
from duly.features.history.reach import Reach, reach_of
from duly.model.ids import is_broker_id
from duly.model.jobs import State
from duly.model.routes import split
from duly.model.units import plural
from duly.stores.workers import live_workers

_MOST_HINTS = 2


class Unlisted(Struct):
    """Counts of the jobs that no search can read. None is for one that could not be had."""

    broker: int | None = 0
    outbox: int | None = 0


class Coverage(Struct):
    reach: Reach
    unlisted: Unlisted
    notes: list[str]  # Both of those in sentences, and why there may be no match.


def coverage(core: Core, search: Search, is_empty: bool) -> Coverage:
    reach = reach_of(core.store, core.history)
    unlisted = _unlisted(core, search) if is_empty or not search.is_by_id else Unlisted()
    notes = _why_empty(search, reach) if is_empty else []
    for count, where in ((unlisted.broker, "on a broker"), (unlisted.outbox, "in the outbox")):
        if count is None:
            notes.append(f"Jobs {where} can't be listed or searched, nor be counted just now.")
        elif count:
            notes.append(f"{plural(count, 'job')} {where} can't be listed or searched yet.")
    notes.append(reach.message)
    if search.query.conditions and search.reads_history and reach.since and not search.is_by_id:
        notes.append("History cuts arguments to about 1 kB, and what was cut can't be found.")
    return Coverage(reach, unlisted, notes)


def _unlisted(core: Core, search: Search) -> Unlisted:
    states = set(search.query.states)
    may_wait = states & {State.READY, State.SCHEDULED, State.BLOCKED}
    outbox = core.outbox.waiting() if core.outbox and may_wait else 0
    total, workers = 0, live_workers(search.stats).values()
    for name in search.stats.queues:
        if split(name)[0] not in core.brokers.queues or search.query.queue not in ("", name):
            continue
        if State.READY in states:
            if search.stats.queues[name].trouble:
                return Unlisted(None, outbox)
            total += sum(count for _, count in core.brokers.poller(name).waiting(lambda: None)[0])
        if State.RUNNING in states:
            total += sum(worker.in_hand.get(name, 0) for worker in workers)
    return Unlisted(total, outbox)


def _why_empty(search: Search, reach: Reach) -> list[str]:
    query = search.query
    if job := search.ruled_out:
        return [f"Job {job.id} is {job.state} on {job.queue}, and the other filters leave it out."]
    if not query.conditions:
        return []
    wanted = " and ".join(map(str, query.conditions))
    ended = "has ended" if reach.kept is None else "ended earlier than history reaches"
    if query.is_limited:
        first = f"With these filters, no job has {wanted}. If none has without them, such a job"
    else:
        first = f"No job has {wanted}. Such a job"
    notes = [
        f"{first} was never enqueued, or it {ended}.",
        "An enqueue makes no job if its transaction rolls back, or if it duplicates a unique job.",
    ]
    return notes + list(islice(filter(None, map(_hint, query.conditions)), _MOST_HINTS))


def _hint(condition: Condition) -> str | None:
    name, text = condition.name, condition.value.text
    if is_broker_id(condition.job_id) and condition.job_id.isalnum():
        return "That id is of a job that was sent to a broker, where it may still be."
    if name in ("state", "queue", "job"):
        own = "name" if name == "job" else name
        return f"{name}= was taken for an argument. There is a filter for the job's own {own}."
    if name not in ("", "id", "error"):
        return f"Search for “{text}” alone to find it under any name."
    if not name and " " in text:
        return f"“{text}” was taken as one phrase. Try a part of it, or name=value."
    return None
