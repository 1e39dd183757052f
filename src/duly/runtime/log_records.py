"""What an app's own handlers find on a log record: job fields, and a message with its details."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, Self

from duly.runtime import log_masking
from duly.runtime.log_context import current_fields
from duly.runtime.log_formats import details

_JOB_FIELDS = frozenset({"job", "id", "queue", "attempt"})
_ROUTINE_FIELDS = _JOB_FIELDS | {"wait", "runtime"}
_NUMBERS = frozenset({"attempt", "wait", "runtime", "retry_in"})
# Each is given the record of every error line. A handler would take the log over from Duly's own.
error_listeners: list[Callable[[logging.LogRecord], None]] = []


class _Text(str):
    fields: Mapping[str, Any]

    def __new__(cls, text: str, fields: Mapping[str, Any]) -> Self:
        self = super().__new__(cls, text)
        self.fields = fields
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)  # A process that receives the record may not have Duly.


class _Event(_Text):
    """The `msg` of one of Duly's records. `getMessage()` returns its str()."""

    def __str__(self) -> str:
        return _Message(self[:], self.fields)


class _Message(_Text):
    """It equals "job done", and is that in JSON, beside its fields. Printed, it shows them too."""

    def __str__(self) -> str:
        return f"{_with_details(self, self.fields)}\n{self.fields.get('traceback', '')}".rstrip()


def _with_details(message: str, fields: Mapping[str, Any]) -> str:
    return f"{message[:]} {details(fields)}".rstrip()


def complete(record: logging.LogRecord) -> bool:
    """A filter for Duly's own logger, which readies each record for any handler."""
    log_masking.mask_text(record, ())
    fields = vars(record).setdefault("fields", {})
    for listener in error_listeners if record.levelno >= logging.ERROR else ():
        listener(record)
    if fields:
        _add(record, fields)
        record.msg, record.args = _Event(record.getMessage(), fields), ()
        if install.cache_info().currsize:  # Otherwise the printed message has the traceback.
            record.exc_text = record.exc_text or fields.get("traceback")
    return True


@cache
def install() -> None:
    """For a process that Duly runs. It covers the loggers and handlers that come later too."""
    log_masking.install()
    make_record, format_message = logging.Logger.makeRecord, logging.Formatter.formatMessage

    # Not a record factory, since `extra` is refused if it has a name that the factory has set.
    def make_job_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.name != "duly":
            _add(record, current_fields())
        return record

    def format_any_message(self: logging.Formatter, record: logging.LogRecord) -> str:
        if isinstance(message := getattr(record, "message", None), _Message):
            shown = _left_out(self._fmt or "", message.fields)
            record = _copy_with(record, "message", _with_details(message, shown))
        while True:
            try:
                return format_message(self, record)
            except ValueError as error:
                # The format names a field that this line lacks, as one outside a job does.
                missing = error.__context__
                if not isinstance(missing, KeyError) or (name := missing.args[0]) in vars(record):
                    raise
                record = _copy_with(record, name, 0 if name in _NUMBERS else "-")

    logging.Logger.makeRecord = make_job_record  # type: ignore[method-assign]
    logging.Formatter.formatMessage = format_any_message  # type: ignore[method-assign]


def _add(record: logging.LogRecord, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if not hasattr(record, name) and name != "asctime":
            setattr(record, name, value)


def _copy_with(record: logging.LogRecord, name: str, value: object) -> logging.LogRecord:
    record = copy.copy(record)  # Other handlers get the same record.
    vars(record)[name] = value
    return record


def _left_out(template: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    named = _named_in(template)
    return {} if "fields" in named else {it: fields[it] for it in fields if it not in named}


@lru_cache(64)
def _named_in(template: str) -> frozenset[str]:
    """A format that names one job field has chosen which of the routine ones it shows."""
    # A record has its own `name` and the like, so a field of that name is never shown by it.
    named = frozenset(re.findall(r"(?:%\(|\$|\{)(\w+)", template)) - log_masking.STANDARD
    return named | _ROUTINE_FIELDS if named & _JOB_FIELDS else named
