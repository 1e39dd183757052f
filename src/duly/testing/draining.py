"""Running every app's jobs until none is due."""

from duly.client.extensions import Event
from duly.model.errors import Error
from duly.testing.calling import Steps
from duly.testing.failures import explained, failed_among
from duly.testing.workers import Workers
from duly.worker.dispatcher.outcome import Outcome

MOST_AT_ONCE = 20_000


class Drainer:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._inner: list[Outcome] = []  # Of the jobs that ran while another waited for a result.

    def drain(self, until: float | None = None) -> Steps[list[Event]]:
        __tracebackhide__ = True
        workers, outcomes = self._workers, list[Outcome]()
        at = workers.clock()
        until = at if until is None else until
        while at <= until:
            workers.move_to(at)
            outcomes += yield from self._run_what_is_due()
            at = workers.next_moment()
        workers.move_to(until)
        if failed := failed_among(outcomes):
            raise explained(failed)
        return [it.event() for it in outcomes if it.kind in ("done", "retry", "dead")]

    def drain_inside_job(self) -> Steps[None]:
        """Their failures are left for the drain that is running that job to raise."""
        self._inner = yield from self._run_what_is_due()

    def _run_what_is_due(self) -> Steps[list[Outcome]]:
        __tracebackhide__ = True
        outcomes, self._inner, runs = self._inner, [], 0
        while due := self._workers.most_urgent():
            worker, queue = due
            latest = yield from worker.run_next(queue)
            outcomes += [*self._inner, *latest]
            self._inner = []
            if (runs := runs + 1) > MOST_AT_ONCE and latest:
                raise Error(
                    f"{MOST_AT_ONCE:,} jobs ran with no time passing, and the last was "
                    f"{latest[-1].job.name}. If a job enqueues itself, give it a delay."
                )
        return outcomes
