"""Sends each failure of a job to Sentry, from a scope of the run's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from duly.client.error_tracker import ErrorTracker, Problem
from duly.client.run import Run
from duly.model.errors import needs_extra
from duly.runtime import logs
from duly.runtime.run import RunControl

if TYPE_CHECKING:
    from duly.observe.sentry.scopes import JobScope, Scopes


class Sentry(ErrorTracker):
    """For `app.use`. Call `sentry_sdk.init` too, at import or in a `worker_start` hook."""

    def __init__(self) -> None:
        with needs_extra("sentry", "duly.Sentry"):
            import sentry_sdk
        from duly.observe.sentry import outside_runs, scopes

        self._sdk, self._scopes = sentry_sdk, scopes
        self._at_start: Scopes | None = None
        self._runs = WeakKeyDictionary[RunControl, "JobScope"]()  # A report follows the run.
        outside_runs.install()

    def start(self, is_process_slot: bool) -> None:
        # A copy, since hooks go on sharing the original, and what they set is about other jobs.
        self._at_start = self._scopes.fork()
        if not (is_process_slot or self._sdk.is_initialized()):
            logs.warning(
                "nothing is sent to Sentry: sentry_sdk.init() has not been called",
                fix="Call it when the app is imported, or in a worker_start hook.",
            )

    @contextmanager
    def run(self, run: Run, /) -> Iterator[None]:
        delay = partial(run._core.definitions[run.job].retry._delay, run.attempt)
        scope = self._scopes.JobScope(self._at_start, run, run._payload, delay)
        self._runs[run._control] = scope
        with scope.entered():
            yield

    def report(self, problem: Problem) -> None:
        scope = self._runs.get(problem.run) if problem.run else None
        (scope or self._scopes.JobScope(self._at_start, problem, problem.payload)).report(problem)

    def flush(self) -> None:
        self._sdk.flush()
