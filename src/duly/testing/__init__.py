"""Testing code that enqueues or runs jobs, with no server and no worker."""

from duly.testing.enqueued import Enqueued
from duly.testing.jobs import Jobs

__all__ = ["Enqueued", "Jobs"]
