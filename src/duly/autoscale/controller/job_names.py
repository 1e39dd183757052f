"""Reading a sample of the names of a queue's jobs."""

from duly.autoscale.policies import sampling
from duly.autoscale.policies.observation import Named
from duly.model.jobs import State
from duly.stores.protocol import Cursor, JobStore, Slice

_BYTES_PER_JOB = 2000  # On average. Jobs come with their arguments, so large ones give fewer names.
_LEAST_BYTES = 100_000


def sample(store: JobStore, queue: str, state: State, slices: list[Slice]) -> list[Named]:
    found: list[Named] = []
    after: Cursor = (0.0, "")
    for since, size in sampling.reads(slices):
        most_bytes = max(size * _BYTES_PER_JOB, _LEAST_BYTES)
        if jobs := store.scan((queue, state), max(after, (since, "")), size, load=most_bytes):
            after = jobs[-1].at, jobs[-1].id
            found += [(job.at, job.name) for job in jobs]
    return found
