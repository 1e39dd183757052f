"""What went wrong with a job, for a row that is about something else, such as its schedule."""

from duly.model.jobs import State, StoredJob, meta_of, storable
from duly.model.secrets import scrub, secrets_in

_LONGEST = 400


def trouble_of(job: StoredJob) -> str | None:
    """Why it was cancelled, or else its last error, unless it has since succeeded."""
    meta = meta_of(job)
    text = meta.cancel.reason if meta.cancel and job.state is State.CANCELLED else meta.error
    if not text or job.state is State.DONE:
        return None
    return storable(scrub(text, secrets_in(job.payload, meta.headers)), _LONGEST)
