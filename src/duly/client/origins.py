"""Noting what enqueues a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from duly.model.jobs import Origin
from duly.runtime.run import current_run

_origin: ContextVar[Origin | None] = ContextVar("duly.origin", default=None)


@contextmanager
def enqueued_by(origin: Origin) -> Iterator[None]:
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def current_origin() -> Origin | None:
    """None for the application itself, whose jobs then store nothing more."""
    run = current_run.get(None)
    return Origin("job", run.job, run.id) if run else _origin.get()
