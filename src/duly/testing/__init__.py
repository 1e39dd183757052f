"""Testing code that enqueues or runs jobs, with no server and no worker."""

from duly.testing.jobs import Enqueued, Jobs

__all__ = ["Enqueued", "Jobs"]
