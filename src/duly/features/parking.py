"""Jobs that this code can't run wait, blocked, for code that can."""

from collections.abc import Collection, Mapping

from duly.features.batches.lanes import is_batch
from duly.model.changes import Move
from duly.model.codec import SerializationError
from duly.model.definition import Definition, as_enqueued
from duly.model.errors import Corrupt, InvalidJob
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import PARKED_LANE
from duly.runtime import logs, timing
from duly.stores.protocol import Cursor, JobStore

_PAGE = 500


def lane_of(job: StoredJob) -> str:
    return f"{PARKED_LANE}{job.queue}/{job.name}"


def parked_in(lane: str) -> tuple[str, str]:
    """The queue and the job name that `lane_of` was given."""
    queue, _, name = lane.removeprefix(PARKED_LANE).partition("/")
    return queue, name


def parked_too_long(parked_at: float | None, now: float) -> bool:
    return parked_at is not None and now - parked_at >= timing.PARKED_TIMEOUT


class Unparker:
    def __init__(self, store: JobStore, definitions: Mapping[str, Definition]) -> None:
        self._store = store
        self._definitions = definitions
        # Jobs that still don't fit stay put, so each sweep goes on from where the last stopped.
        self._cursors: dict[str, Cursor | None] = {}

    def sweep(self, queues: Collection[str]) -> float | None:
        """Looks at one page of each lane, and returns 0 if it should be called again at once."""
        more = False
        for lane in self._store.lanes(PARKED_LANE):
            queue, name = parked_in(lane)
            if queue in queues and (definition := self._definitions.get(name)):
                more |= self._release_page(lane, definition)
        return 0 if more else None

    def _release_page(self, lane: str, definition: Definition) -> bool:
        store = self._store
        jobs, now = store.scan(lane, self._cursors.get(lane), _PAGE), store.now()
        more = len(jobs) == _PAGE
        self._cursors[lane] = (jobs[-1].at, jobs[-1].id) if more else None
        moves = [
            [Move(job.id, job.version, State.READY)]
            for job in jobs
            if _is_due(job, as_enqueued(self._definitions, definition, meta_of(job)), now)
        ]
        if moves and (count := sum(store.apply_each(moves))):
            logs.info("jobs unparked", job=definition.name, count=count)
        return more and bool(moves)


def _is_due(job: StoredJob, definition: Definition, now: float) -> bool:
    """Whether a worker should see the job again: to run it, or to give up on it."""
    if is_batch(job):
        return True
    try:
        definition.signature.verify(job.payload)
    except (SerializationError, InvalidJob):
        # One that was parked for its unknown name must go to a worker, to start its time-out.
        parked_at = meta_of(job).parked_at
        return parked_at is None or parked_too_long(parked_at, now)
    except Corrupt:
        pass  # A worker sends it to the dead letters.
    return True
