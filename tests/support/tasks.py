"""Keeps one test's periodic tasks out of the tests that follow it.

Some are meant to outlive their caller: one scrape of /metrics starts a recommender for ten minutes.
Left running, it would read its app's store in later tests, through whatever they have patched.
"""

from contextlib import contextmanager
from unittest.mock import patch

from duly.runtime import periodic


@contextmanager
def stopping_tasks():
    started, start, earlier = [], periodic.PeriodicTask.start, periodic._watched.copy()

    def recorded(task, *delay, **options):
        start(task, *delay, **options)
        started.append(task)
        return task

    with patch.object(periodic.PeriodicTask, "start", recorded):
        yield
        for task in started:  # It grows if a last turn starts another task.
            task.stop()
            task.finish(30)
            assert not task._thread.is_alive(), f"The test left the task {task.name!r} hanging."
    for task in periodic._watched - earlier:  # Turned by hand, and still counted for liveness.
        task.stop()
