"""Log lines: readable on a terminal, and one JSON object each anywhere else."""

import logging
import os
import sys
import time
from typing import Any

import msgspec

from duly.api.run import current_run
from duly.model.jobs import storable
from duly.model.units import spell

logger = logging.getLogger("duly")

_DURATIONS = frozenset({"wait", "runtime", "retry_in"})
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "1;31"}
_encode = msgspec.json.Encoder(enc_hook=str).encode


def log(level: int, message: str, /, **fields: object) -> None:
    if logger.isEnabledFor(level):
        # Made by hand to skip the search for the caller's line, which costs as much as a job.
        record = logging.LogRecord("duly", level, "", 0, message, None, None)
        record.fields = fields
        logger.handle(record)


def set_up(level: int) -> None:
    """Call after importing the app, so that whatever logging it set up is respected."""
    logger.setLevel(level)
    if logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Readable() if sys.stderr.isatty() else _Json())
    logger.addHandler(handler)
    logger.propagate = False
    if not (root := logging.getLogger()).handlers:
        root.addHandler(handler)
        root.setLevel(max(level, logging.INFO))


class Outage:
    """Logs a failure when it starts and when it ends, not at every try."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._error = ""

    def failed(self, error: Exception) -> None:
        if str(error) != self._error:
            log(logging.ERROR, "store unavailable, retrying", error=str(error))
        self._error, self._since = str(error), self._since or time.monotonic()

    def ended(self) -> None:
        if self._since:
            log(logging.INFO, "store is back", after=spell(time.monotonic() - self._since))
        self._error, self._since = "", None


def _fields(formatter: logging.Formatter, record: logging.LogRecord) -> dict[str, Any]:
    if record.name == "duly" and not record.exc_info:
        return getattr(record, "fields", {})
    fields: dict[str, Any] = {"logger": record.name}
    if run := current_run.get(None):
        fields |= {"job": run.job, "id": run.id, "queue": run.queue, "attempt": run.attempt}
    if record.exc_info:
        fields["traceback"] = storable(formatter.formatException(record.exc_info), 20_000)
    return fields


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "message": storable(record.getMessage(), 100_000),
            **_fields(self, record),
        }
        return _encode(line).decode()


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, fields = record.levelname.lower(), dict(_fields(self, record))
        traceback = fields.pop("traceback", "")
        details = " ".join(
            f"{key}={spell(value).replace(' ', '') if key in _DURATIONS else _word(value)}"
            for key, value in fields.items()
        )
        parts = (
            _paint("2", self.formatTime(record, "%H:%M:%S")),
            _paint(_COLOURS.get(level, "0"), f"{level:7}"),
            printable(record.getMessage()),
            _paint("2", details),
        )
        return f"{' '.join(parts)}\n{printable(traceback)}".rstrip()


def printable(text: str) -> str:
    """Users' text must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _word(value: object) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if text.isprintable() and " " not in text else repr(text)


def _paint(colour: str, text: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"\x1b[{colour}m{text}\x1b[0m"
