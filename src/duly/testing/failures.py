"""Which failure a test is told of, and how."""

from collections.abc import Iterable

from duly.model.errors import JobFailed
from duly.worker.dispatcher.outcome import Outcome

_FAILED = "retry", "dead", "parked"
_FATES = {
    "dead": "It is dead.",
    "retry": "It waits for a retry.",
    "parked": "It did not run. A worker would park it, until code that can run it is deployed.",
}


def failed_among(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Of each job whose last run failed. One that went on to wait has got past its failure."""
    ran = [it for it in outcomes if it.kind in ("done", "waiting", *_FAILED)]
    last = {outcome.job.id: outcome for outcome in ran}.values()
    return [it for it in last if it.kind in _FAILED or (it.kind == "done" and it.note)]


def explained(failed: list[Outcome], will_retry: bool = True) -> BaseException:
    first = failed[0]
    error = first.exception or JobFailed(first.failure.error if first.failure else first.note)
    if first.kind == "parked":
        error = JobFailed(first.note)
        error.__cause__ = first.exception
    fate = _FATES.get(first.kind, "")
    if first.kind == "retry" and not will_retry:
        fate = "A worker would retry it."
    others = f" {len(failed) - 1:,} more failed." if failed[1:] else ""
    error.add_note(f"From {first.job.name}, in attempt {first.attempt}. {fate}{others}".strip())
    return error
