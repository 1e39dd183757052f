"""Finding jobs, cancelling them and running them early."""

from collections.abc import Iterable, Iterator

from duly.admin.blocked.reasons import Explainer
from duly.admin.pagination import scan
from duly.admin.queues import check_queue
from duly.admin.results import NotFound, Result
from duly.admin.steps.reading import JournalReader, awaited
from duly.brokers import job_records
from duly.client import notices
from duly.client.core import Core
from duly.features.cancel import cancel
from duly.features.history.reach import reach_of
from duly.features.history.wording import why_unknown
from duly.model.changes import Move
from duly.model.errors import Error, InvalidArguments
from duly.model.ids import is_broker_id
from duly.model.jobs import ENDED, STORED, State, StoredJob, meta_of, storable
from duly.model.keys import PAUSED
from duly.model.routes import split
from duly.stores.protocol import Store


class Cancelled(Result):
    id: str
    cancelled: bool = True


def find_job(core: Core, job_id: str) -> StoredJob | None:
    """The stored job, or else what its record says of it."""
    job_id = storable(job_id, 100)
    if job := job_records.find(core.store, job_id):
        return job
    record = core.run(core.find_record(job_id))
    return record.as_job() if record else None


def get_job_or_record(core: Core, job_id: str) -> StoredJob:
    if job := find_job(core, job_id):
        return job
    reach = reach_of(core.store, core.history)
    raise NotFound(f"There is no job {job_id!r}: {why_unknown(job_id)}. {reach.message}")


def get_job(core: Core, job_id: str) -> StoredJob:
    """For changing a job, which can't be done to a record."""
    if job := job_records.find(core.store, storable(job_id, 100)):
        return job
    state = get_job_or_record(core, job_id).state
    fate = "was deleted from the dead letters" if state is State.DEAD else f"is {state}"
    raise Error(f"Job {job_id} {fate}, and only its record is left, so nothing was changed.")


def states_named(name: str | None) -> tuple[State, ...]:
    """The one with this name, or with no name all that a stored job can be in."""
    if name and name not in STORED:
        raise InvalidArguments(f"No stored job is {name:.60}. Choose from {', '.join(STORED)}.")
    return (State(name),) if name else STORED


def list_jobs(
    core: Core, states: Iterable[State], queue: str | None, name: str | None
) -> Iterator[StoredJob]:
    """Like `find`, but a name that neither the store nor the code knows is refused as a typo."""
    if queue is not None:
        check_queue(core, queue)
    job = None
    for job in find(core.store, states, queue, name):
        yield job
    if name is not None and job is None:
        core.definition(name)


def find(
    store: Store, states: Iterable[State], queue: str | None = None, name: str | None = None
) -> Iterator[StoredJob]:
    """Jobs by queue and state, oldest first within each."""
    stats = store.stats()
    for each in sorted(stats.queues) if queue is None else stats.queues.keys() & {queue}:
        for state in filter(stats.queues[each].count, states):
            for job in scan(store, each, state):
                # Skip jobs that end during the scan, or retrying dead letters might never finish.
                if name in (None, job.name) and (state not in ENDED or job.at <= stats.now):
                    yield job


def cancel_job(core: Core, job_id: str, reason: str, force: bool = False) -> Cancelled:
    # A job on a broker has no record unless it is kept, and can be cancelled all the same.
    is_sent = bool(core.brokers.queues) and job_id.isalnum() and is_broker_id(job_id)
    if not is_sent:
        get_job_or_record(core, job_id)
    was_in_time = cancel(core.store, job_id, reason, force, core.broker_stats)
    job = find_job(core, job_id)  # It may have started, or ended, a moment before the cancel.
    if was_in_time:
        notices.after_cancel(core, job_id)
        verb = "Told to stop" if job and job.state is State.RUNNING else "Cancelled"
        label = f"{job.name:.200} {job.id}" if job and job.name else job_id
        return Cancelled(f"{verb}: {label}", job_id)
    if is_sent and not job:
        raise Error(
            f"Job {job_id} went by a broker, and has already run or can't be found there. "
            "It will not start from now on."
        )
    how = f" It is {job.state}." if job else ""
    raise Error(f"Job {job_id} has already ended, so there is nothing to cancel.{how}")


def run_now(core: Core, job_id: str) -> Result:
    """A blocked job stays blocked, and waits only for what blocks it."""
    store = core.store
    while True:
        job, now = get_job_or_record(core, job_id), store.now()
        if job.state not in (State.SCHEDULED, State.BLOCKED) or job.due <= now:
            raise Error(
                "The job is not waiting for a later time, so it can't be brought forward. "
                f"It is {job.state}."
            )
        state = State.BLOCKED if job.lane else State.READY
        if store.apply([Move(job.id, job.version, state, 0, job.lane)]):
            return Result(f"The job is due now{_obstacle(core, job, now)}.")


def _obstacle(core: Core, job: StoredJob, now: float) -> str:
    """What will still keep a job that is due from running."""
    queue = split(job.queue)[0]
    if meta_of(job).is_expired(job.enqueued, now):
        return ", but it has expired, so a worker will cancel it"
    sleeps = JournalReader(core.store, job.id).of_kind("sleep") if meta_of(job).has_steps else []
    if awaited(job, sleeps, now):
        return ", but its sleep has not ended, so it will sleep again unless its code has changed"
    if (moved := core.store.job(job.id)) and (reason := Explainer(core).reason(moved)):
        return f", but it still waits for {reason.waiting_for}"
    if core.store.record(PAUSED + queue) is not None:
        return f", but its queue {queue} is paused"
    return ""
