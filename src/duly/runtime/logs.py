"""Duly's own log lines: a fixed message, and fields that hold the details."""

import logging
import reprlib
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from duly.model.jobs import storable
from duly.model.secrets import masked, scrub
from duly.model.units import spell
from duly.runtime import log_capture, log_handlers, log_records
from duly.runtime.log_formats import Json

logger = log_handlers.logger
logger.addFilter(log_records.complete)

_FREE_TEXT = frozenset({"error", "reason", "summary", "traceback"})  # These may quote anything.


def log(level: int, message: str, /, **fields: object) -> None:
    for name in _FREE_TEXT & fields.keys():
        fields[name] = masked(fields[name])
    logger.log(level, message, extra={"fields": fields})


debug = partial(log, logging.DEBUG)
info = partial(log, logging.INFO)
warning = partial(log, logging.WARNING)
error = partial(log, logging.ERROR)


def log_many(message: str, lines: list[dict[str, Any]]) -> None:
    """Info lines that share a message. As JSON they take one write, and no log records."""
    if not lines or not logger.isEnabledFor(logging.INFO):
        return
    handler = log_handlers.sole_handler()
    if handler and isinstance(handler.formatter, Json):
        with suppress(OSError, ValueError):  # As in any handler, a full disk stops no work.
            handler.stream.write(handler.formatter.format_many(message, lines))
            handler.stream.flush()
    else:
        for fields in lines:
            info(message, **fields)


def set_up(level: int) -> None:
    """Call after importing the app. At NOTSET, the level is the `duly` logger's own, or INFO."""
    log_records.install()
    log_capture.install()
    log_handlers.install(level)


class Outage:
    """Logs a server's failure when it starts and when it ends, not at every try."""

    def __init__(self, server: str = "store", **fields: str) -> None:
        self._server = server
        self._fields = fields
        self._since = 0.0
        self._errors: dict[object, str] = {}  # By caller.
        self._lock = threading.Lock()

    @property
    def is_ongoing(self) -> bool:
        return bool(self._errors)

    def failed(self, error: Exception, caller: object = None) -> None:
        with self._lock:
            is_new = str(error) not in self._errors.values()
            self._since = self._since if self._errors else time.monotonic()
            self._errors[caller] = str(error)
        if is_new:
            message = f"{self._server} unavailable, retrying"
            log(logging.ERROR, message, **self._fields, error=str(error))

    def ended(self, caller: object = None, *, quietly: bool = False) -> None:
        """It is over once every caller that failed has succeeded."""
        with self._lock:
            is_over = self._errors.pop(caller, None) is not None and not self._errors
        if is_over and not quietly:
            after = spell(time.monotonic() - self._since)
            info(f"{self._server} is back", **self._fields, after=after)


def describe(error: BaseException, secrets: Sequence[str] = ()) -> tuple[str, str]:
    """An exception's one-line summary and its traceback, without Duly's own first frames."""
    frames = error.__traceback__
    while frames and frames.tb_next and _is_caller(frames.tb_frame):
        frames = frames.tb_next
    try:
        report = traceback.TracebackException(type(error), error, frames, compact=True)
        message, lines = str(report), list(report.format())
    except Exception:  # Some clients' errors look attributes up in a response, and raise KeyError.
        message, lines = reprlib.repr(error.args), traceback.format_tb(frames)
    summary = f"{type(error).__name__}: {message}".removesuffix(": ")
    return storable(scrub(summary, secrets), 2000), storable(scrub("".join(lines), secrets), 20_000)


def _is_caller(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("duly.worker.", "duly.runtime."))
