"""Events from outside a run: Duly's own error lines, and what hooks capture.

Those lines are captured here, since the SDK may or may not be set to capture logs.
"""

import logging
from functools import cache
from typing import Any

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor

from duly.observe.sentry.masking import Event, mask
from duly.runtime import log_records, logs
from duly.runtime.log_masking import current_secrets
from duly.runtime.run import current_run

# Whatever these lines tell of is reported as a job's problem, or is not an error.
_OUTCOMES = frozenset(f"job {it}" for it in ("done", "retry", "dead", "crashed", "parked", "split"))


@cache
def install() -> None:
    log_records.error_listeners.append(_capture)
    add_global_event_processor(_process)  # type: ignore[arg-type]


def _capture(record: logging.LogRecord) -> None:
    if (message := record.getMessage()) in _OUTCOMES or not sentry_sdk.is_initialized():
        return
    fields = vars(record)["fields"]
    cause = str(fields.get("error") or "")
    event: Event = {
        "level": "error",
        "logger": record.name,
        "message": f"{message}: {cause}".removesuffix(": "),
        "extra": dict(fields),
    }
    if record.exc_info:
        event["extra"]["traceback"] = logging.Formatter().formatException(record.exc_info)
    elif record.exc_text:
        event["extra"]["traceback"] = record.exc_text
    kind = cause.partition(":")[0]
    subjects = [str(fields[it]) for it in ("hook", "task", "job") if it in fields]
    event["fingerprint"] = ["duly", message, *subjects, *([kind] if kind.isidentifier() else [])]
    mask(event, ())
    sentry_sdk.capture_event(event)  # type: ignore[arg-type]


def _process(event: Event, hint: dict[str, Any] | None) -> Event | None:
    record = (hint or {}).get("log_record")
    if record and record.name == logs.logger.name:
        if record.levelno >= logging.ERROR or record.msg in _OUTCOMES:
            return None
        mask(event, ())
    elif not current_run.get(None) and (secrets := current_secrets()) is not None:
        mask(event, secrets)  # A hook is capturing it.
    return event
