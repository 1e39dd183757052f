"""Masking what a job or a hook logs, before any handler sees it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from duly.model.secrets import MASK, hides, masked, scrub
from duly.runtime.run import current_run

STANDARD = frozenset(vars(logging.makeLogRecord({})))
_hook_job: ContextVar[Callable[[], Sequence[str]]] = ContextVar("duly.hook_job")


@contextmanager
def about_job(secrets: Callable[[], Sequence[str]]) -> Iterator[None]:
    """For a hook, which may quote a job that is no longer running."""
    token = _hook_job.set(secrets)
    try:
        yield
    finally:
        _hook_job.reset(token)


def current_secrets() -> Sequence[str] | None:
    """None outside a job or a hook."""
    if run := current_run.get(None):
        return secrets_with_hook(run._secrets())
    return job() if (job := _hook_job.get(None)) else None


def secrets_with_hook(own: Sequence[str]) -> Sequence[str]:
    """A hook in a run may be about another job, which the run has enqueued or cancelled."""
    job = _hook_job.get(None)
    return sorted({*own, *job()}, key=len, reverse=True) if job else own


def install() -> None:
    # A record factory runs before `extra` is added, and a filter misses handlers that come later.
    make_record = logging.Logger.makeRecord
    if make_record.__module__ == __name__:
        return

    def make_masked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (secrets := current_secrets()) is not None:
            _mask(record, secrets)
        return record

    logging.Logger.makeRecord = make_masked_record  # type: ignore[method-assign]


def _mask(record: logging.LogRecord, secrets: Sequence[str]) -> None:
    """Whatever holds no secret keeps its type, since handlers may rely on that."""
    for name in vars(record).keys() - STANDARD:
        value = getattr(record, name)
        setattr(record, name, MASK if hides(str(name), value) else _masked(value, secrets))
    mask_text(record, secrets)


def mask_text(record: logging.LogRecord, secrets: Sequence[str]) -> None:
    """Its message and its traceback."""
    try:
        message = record.getMessage()
    except Exception:  # The handler will fail too, and print the arguments.
        record.args = masked(record.args, secrets)
    else:
        if (shown := scrub(message, secrets)) != message:
            is_event = isinstance(record.msg, dict) and not record.args  # As structlog passes.
            record.msg = _masked(record.msg, secrets) if is_event else shown
            record.args = ()
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info)
        if (shown := scrub(lines, secrets)) != lines:
            # Some formatters would write the traceback afresh from the exception.
            record.exc_info, record.exc_text = None, shown


def _masked(value: Any, secrets: Sequence[str]) -> Any:
    try:
        text = str(value)
        if isinstance(value, dict | list | tuple):
            shown = masked(value, secrets)
            if str(shown).count(MASK) > text.count(MASK):
                value, text = shown, str(shown)
    except Exception as error:  # The app's own __str__ failed, which must not fail its job.
        return f"({type(error).__name__} from str() of a {type(value).__name__})"
    # Any other object is masked as a handler would print it.
    return value if (scrubbed := scrub(text, secrets)) == text else scrubbed
