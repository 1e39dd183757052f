"""Checking the options of one call."""

import inspect
from collections.abc import Callable, Collection, Mapping

from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments, suggestion
from duly.model.jobs import MAX_HEADER_BYTES, are_headers
from duly.model.queues import Catalog, name_for
from duly.model.units import Duration, positive_seconds, spell

# What other job libraries call them.
_OUR_NAMES = {
    "countdown": "delay",
    "eta": "at",
    "task_id": "idempotency_key",
    "job_id": "idempotency_key",
    "time_limit": "timeout",
    "soft_time_limit": "soft_timeout",
    "job_timeout": "timeout",
    "max_retries": "retry",
    "autoretry_for": "retry",
    "retry_backoff": "retry",
    "rate_limit": "limits",
    "result_ttl": "keep",
    "on_failure": "on_dead",
}


def unknown_option(names: Collection[str], label: str, function: Callable[..., object]) -> str:
    """The message for keyword arguments that the function doesn't have."""
    import difflib

    name, parameters = min(names), inspect.signature(function).parameters.values()
    known = [it.name for it in parameters if it.kind is it.KEYWORD_ONLY and it.name[0] != "_"]
    nearest = difflib.get_close_matches(_OUR_NAMES.get(name, name), known, n=1, cutoff=0.75)
    guess = f" Did you mean {nearest[0]}=?" if nearest else ""
    return f"{label} has no option {name}=.{guess} Its options are {', '.join(known)}."


def chosen_queue(
    catalog: Catalog, job: Definition, within: Duration | None, queue: str | None
) -> str:
    """It must be declared, since workers and the autoscaler know only the queues in the code."""
    if within is None:
        if isinstance(queue, str) and queue in catalog.queues:
            return queue
        raise InvalidArguments(
            f"{job.name} can't go to the queue {queue!r:.60}, which no worker would serve. "
            f"{suggestion(str(queue), catalog.queues)} To add it, declare app.queue({queue!r:.60})."
        )
    if queue is not None:
        raise InvalidArguments("Both within= and queue= choose the job's queue. Give only one.")
    if (name := name_for(positive_seconds(within, "within"))) not in catalog.queues:
        raise InvalidArguments(
            f"{job.name} can't take within={within!r}: the app has no queue with that target, so "
            f"no worker would serve it. It has {', '.join(sorted(catalog.queues)[:20])}. "
            f"To add one, declare app.queue(within={within!r})."
        )
    return name


def merged_headers(earlier: Mapping[str, str], given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or not are_headers(headers := {**earlier, **given}):
        raise InvalidArguments(
            "headers= must map strings to strings, like {'source': 'api'}, "
            f"in valid Unicode and with at most {MAX_HEADER_BYTES:,} characters in all."
        )
    return headers


def check_against(job: Definition, options: Options) -> None:
    if options.timeout or options.soft_timeout:
        _check_soft_timeout(job, options)
    if job.batch or job.debounce:
        _check_shared_run(job, options)


def _check_soft_timeout(job: Definition, options: Options) -> None:
    if options.soft_timeout and not job.soft_timeout:
        raise InvalidArguments(
            f"{job.name} has no soft_timeout= for a call to change. Give the job one, "
            "so that it runs in a process slot."
        )
    soft, timeout = options.soft_timeout or job.soft_timeout, options.timeout or job.timeout
    if soft and timeout and timeout <= soft:
        raise InvalidArguments(
            f"{job.name} has a soft_timeout of {spell(soft)}, so a timeout of {spell(timeout)} "
            "leaves it no time to clean up. Give a longer timeout=, or a shorter soft_timeout=."
        )


def _check_shared_run(job: Definition, options: Options) -> None:
    """Calls that share a run can't each choose how it goes."""
    own_run = {"within= or queue": options.queue, "timeout": options.timeout}
    own_run["soft_timeout"] = options.soft_timeout
    if job.batch:
        for name, value in (own_run | {"group": options.group, "to": options.to}).items():
            if value:
                raise not_for_items(job, f"take {name}=")
    if rule := job.debounce:
        rule._check_expiry(job.name, options.expires, InvalidArguments)
        if options.group:
            raise InvalidArguments(
                f"{job.name} is debounced, so it can't take group=: a merged call "
                "has no place of its own in the order. Its runs for one key keep theirs anyway."
            )
        for name, value in own_run.items():
            if value:
                raise InvalidArguments(
                    f"{job.name} is debounced, so it can't take {name}=: its calls are merged "
                    "into one run. Set it on the job, or declare a second job."
                )


def not_for_items(job: Definition, what: str) -> InvalidArguments:
    return InvalidArguments(
        f"{job.name} can't {what}, since its items share calls on any worker. "
        "Use an ordinary job for that."
    )
