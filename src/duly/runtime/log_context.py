"""Fields that follow a request into the log lines of the jobs that it enqueues."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from duly.model.errors import InvalidArguments
from duly.model.jobs import LOG_CONTEXT, storable
from duly.model.secrets import masked
from duly.runtime.run import current_run

_RESERVED = {"time", "level", "message", "logger", "job", "id", "queue", "attempt", "wait"}
_RESERVED |= {"runtime", "retry_in", "reason", "error", "traceback"}
_bound: ContextVar[dict[str, str] | None] = ContextVar("duly.log_context", default=None)


@contextmanager
def log_context(**fields: object) -> Iterator[None]:
    """Jobs enqueued within it, and those that they enqueue, log these fields on each line."""
    for name in fields.keys() & _RESERVED:
        raise InvalidArguments(f"A log line has its own {name!r}. Name yours request_{name}, say.")
    run = current_run.get(None)
    secrets = run._secrets() if run else ()
    shown = masked({name: str(value) for name, value in fields.items()}, secrets)
    headers = {LOG_CONTEXT + name: storable(text, 1000) for name, text in shown.items()}
    token = _bound.set(bound_headers() | headers)
    try:
        yield
    finally:
        _bound.reset(token)


def bound_headers() -> dict[str, str]:
    if (bound := _bound.get()) is not None:
        return bound
    run = current_run.get(None)
    if not run or not (own := {k: v for k, v in run.headers.items() if k.startswith(LOG_CONTEXT)}):
        return {}
    # The jobs that inherit these won't have the arguments that show what is secret.
    return dict(masked(own, run._secrets()))


def current_fields() -> dict[str, object]:
    """What a line that is logged here carries: the log context, and the running job if any."""
    fields: dict[str, object] = {**log_fields(bound_headers())}
    if run := current_run.get(None):
        fields |= {"job": run.job, "id": run.id, "queue": run.queue, "attempt": run.attempt}
    return fields


def log_fields(headers: Mapping[str, str]) -> dict[str, str]:
    return {k.removeprefix(LOG_CONTEXT): v for k, v in headers.items() if k.startswith(LOG_CONTEXT)}
