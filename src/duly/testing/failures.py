"""Which failure a test is told of, and how."""

from collections.abc import Iterable

from duly.model.errors import JobFailed
from duly.worker.dispatcher.outcome import Outcome


def failed_among(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Of each job whose last run failed. One that went on to wait has got past its failure."""
    ran = [it for it in outcomes if it.kind in ("done", "retry", "dead", "waiting")]
    last = {outcome.job.id: outcome for outcome in ran}.values()
    return [it for it in last if it.kind in ("retry", "dead") or (it.kind == "done" and it.note)]


def explained(failed: list[Outcome]) -> BaseException:
    first = failed[0]
    error = first.exception or JobFailed(first.failure.error if first.failure else first.note)
    fate = {"dead": "It is dead.", "retry": "It waits for a retry."}.get(first.kind, "")
    others = f" {len(failed) - 1:,} more failed." if failed[1:] else ""
    error.add_note(f"From {first.job.name}, in attempt {first.attempt}. {fate}{others}".strip())
    return error
