"""Whether this code could run the jobs that are already in the store."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from duly.client.core import Core
from duly.features.batches.lanes import is_batch
from duly.features.cron import schedules
from duly.model.codec import SerializationError
from duly.model.definition import as_enqueued
from duly.model.errors import Corrupt, InvalidJob
from duly.model.jobs import CANARY, State, StoredJob, meta_of, read_meta, storable
from duly.model.queues import target_of
from duly.model.routes import split
from duly.model.secrets import scrub, secrets_in
from duly.stores.protocol import Stats, Store
from duly.stores.urls import redact

# In the order that jobs move, so one that moves during the walk is met again, and not missed.
STATES = State.SCHEDULED, State.BLOCKED, State.READY, State.RUNNING, State.DEAD
Kind = Literal["unknown_job", "queue_gone", "arguments", "annotation"]
_PAGE, _LOAD = 1000, 2**23


class Mismatch(Struct):
    kind: Kind
    job: str
    queue: str
    problem: str
    fix: str
    example: str  # A job's id, or a schedule's name.
    counts: dict[str, int] = {}  # By state, and "schedules".


class Compatibility(Struct):
    store: str
    checked: int = 0
    set_aside: int = 0  # Of those, other systems' messages that never became jobs.
    problems: list[Mismatch] = []
    unchecked: list[str] = []  # Queues whose brokers can't list their jobs.


def compare(core: Core, on_progress: Callable[[int, int], None]) -> Compatibility:
    """Checks each stored job and schedule against the code, and changes nothing."""
    store, result = core.store, Compatibility(redact(core.url), unchecked=core.brokers.queues)
    found: dict[tuple[str, ...], Mismatch] = {}

    def note(mismatch: Mismatch, state: str) -> None:
        # What follows the colon describes one job's value, and could differ for each.
        key = mismatch.job, mismatch.queue, mismatch.problem.partition(": ")[0]
        counts = found.setdefault(key, mismatch).counts
        counts[state] = counts.get(state, 0) + 1

    for mismatch in _unusable_types(core):
        found[(mismatch.job,)] = mismatch
    stats = store.stats()
    total = sum(queue.count(state) for queue in stats.queues.values() for state in STATES)
    for page in _pages(store, stats):
        for job in page:
            if _is_unmapped(job):
                result.set_aside += 1
            elif job.name not in ("", CANARY) and not is_batch(job):
                queue = split(job.queue)[0]
                for mismatch in _mismatches(core, job.name, queue, job.payload, job.id, job.meta):
                    note(mismatch, job.state.value)
        result.checked += len(page)
        on_progress(result.checked, total)
    for schedule in schedules.load(store, {}).values():
        for mismatch in _mismatches(core, schedule.job, "", schedule.payload, schedule.name):
            note(mismatch, "schedules")
    result.problems = [found[key] for key in sorted(found)]
    return result


def _unusable_types(core: Core) -> Iterator[Mismatch]:
    for job in {it.name: it for it in core.definitions.values()}.values():
        try:
            job.signature.check(result=job.keep is not None)
        except InvalidJob as error:
            problem, _, fix = str(error).rpartition(". ")
            yield Mismatch("annotation", job.name, job.queue, f"{problem}.", fix, "")


def _pages(store: Store, stats: Stats) -> Iterator[list[StoredJob]]:
    for queue in stats.queues:
        for state in STATES:
            # Senders may be faster than this walk, so it doesn't follow new arrivals for ever.
            after, until = None, store.now() if state is State.READY else float("inf")
            while page := store.scan((queue, state), after, _PAGE, load=_LOAD):
                yield page
                if (after := (page[-1].at, page[-1].id))[0] > until:
                    break


def _is_unmapped(job: StoredJob) -> bool:
    """Whether it is another system's message that never became a job."""
    failures = meta_of(job).failures if job.meta else []
    return bool(failures) and failures[0].kind == "unreadable" and not failures[0].worker


def _mismatches(
    core: Core, name: str, queue: str, payload: bytes, what: str, meta: str = ""
) -> Iterator[Mismatch]:
    if (definition := core.definitions.get(name)) is None:
        fix = (
            f"If it is an @app.job that was renamed, give it aliases=[{name!r}]. "
            "Otherwise keep one of that name until these are gone."
        )
        yield Mismatch("unknown_job", name, queue, "The code has no job of that name.", fix, what)
    else:
        try:
            as_enqueued(core.definitions, definition, read_meta(meta)).signature.verify(payload)
        except (SerializationError, InvalidJob) as error:
            why = storable(scrub(str(error), secrets_in(payload)), 300).removesuffix(".")
            fix = (
                "Keep accepting the old arguments until these are gone, and give each new "
                "parameter a default."
            )
            problem = f"Its arguments don't fit, as {why}."
            yield Mismatch("arguments", name, queue, problem, fix, what)
        except Corrupt:
            pass  # Damage to the stored job says nothing about this code.
    if queue and queue not in core.catalog.queues:
        target = queue.removeprefix("within_").replace("_", " ")
        declared = f"within={target!r}" if target_of(queue) else repr(queue)
        fix = (
            f"Keep app.queue({declared}) until it is empty, or another pool will have to drain it."
        )
        yield Mismatch("queue_gone", name, queue, "Its queue has left the code.", fix, what)
