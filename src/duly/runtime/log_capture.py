"""Keeping a run's last log lines, which go into history if it fails."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache

from duly.model.history import LOG_LINES, LogLine, milliseconds
from duly.model.jobs import storable
from duly.model.secrets import scrub
from duly.model.secrets.saved import Learnt, known_secrets
from duly.runtime.run import BaseRun, current_run

_LONGEST_LINE = 1000


@cache
def install() -> None:
    """A handler would miss the loggers that don't propagate, and change where the others print."""
    call_handlers = logging.Logger.callHandlers

    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        try:
            call_handlers(self, record)
        finally:  # After the handlers, since the app's own filters may take something out.
            if record.name != "duly" and (run := current_run.get(None)):
                _keep(run, record)

    logging.Logger.callHandlers = call_and_keep  # type: ignore[method-assign]


def lines_of(run: BaseRun) -> list[LogLine]:
    """Masked, and oldest first."""
    control = run._control
    return masked_lines(list(control.log_lines or ()), run._payload, run.headers, control.learnt)


def masked_lines(
    lines: Sequence[LogLine],
    payload: bytes,
    headers: Mapping[str, str],
    learnt: Learnt | None = None,
) -> list[LogLine]:
    secrets = known_secrets(payload, headers, learnt) if lines else ()
    return [LogLine(it.at, it.level, it.logger, _safe(it.message, secrets)) for it in lines]


def _keep(run: BaseRun, record: logging.LogRecord) -> None:
    control, text = run._control, _text_of(record)
    # A cut could split a secret. A line that needs none is masked only if the run fails.
    if len(text) > _LONGEST_LINE or not text.isascii():
        text = _safe(text, run._secrets())
    if control.log_lines is None:
        control.log_lines = deque(maxlen=LOG_LINES)
    level, logger = storable(str(record.levelname), 20), storable(str(record.name), 100)
    control.log_lines.append(line := LogLine(milliseconds(record.created), level, logger, text))
    number, control.lines_logged = control.lines_logged, control.lines_logged + 1
    if control.share_log_line:
        control.share_log_line(number, line)


def _text_of(record: logging.LogRecord) -> str:
    try:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            return f"{text} ({type(error).__name__}: {error})"
    except Exception as error:  # The app's own __str__ failed, which must not fail its job.
        return f"(This line could not be formatted: {type(error).__name__}.)"
    last_line = (record.exc_text or "").rstrip().rpartition("\n")[2]
    return f"{text} ({last_line})" if last_line else text


def _safe(text: str, secrets: Sequence[str]) -> str:
    return storable(scrub(text, secrets), _LONGEST_LINE)
