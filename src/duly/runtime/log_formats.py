"""Duly's own two formats: readable on a terminal, and one JSON object a line anywhere else."""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from duly.model.jobs import storable
from duly.model.secrets import scrub
from duly.model.units import spell
from duly.runtime import log_masking
from duly.runtime.log_context import current_fields

_DURATIONS = frozenset({"wait", "runtime", "retry_in"})
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "1;31"}
_encoder = msgspec.json.Encoder(enc_hook=str)
_encode, _encode_lines = _encoder.encode, _encoder.encode_lines


class Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = storable(_scrubbed(record.getMessage()), 100_000)
        head = _head(record.created, record.levelname.lower(), message)
        return _encode(head | _fields(self, record)).decode()

    def format_many(self, message: str, lines: list[dict[str, Any]]) -> str:
        head = _encode(_head(time.time(), "info", message))[:-1] + b","
        return (head + _encode_lines(lines)[1:].replace(b"\n{", b"\n" + head)).decode()


class Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, fields = record.levelname.lower(), _fields(self, record)
        parts = (
            _paint("2", self.formatTime(record, "%H:%M:%S")),
            _paint(_COLOURS.get(level, "0"), f"{level:7}"),
            printable(_scrubbed(record.getMessage())),
            _paint("2", details(fields)),
        )
        return f"{' '.join(parts)}\n{printable(fields.get('traceback', ''))}".rstrip()


def details(fields: Mapping[str, Any]) -> str:
    """All but the traceback, as name=value on one line."""
    return " ".join(f"{it}={_word(it, fields[it])}" for it in fields if it != "traceback")


def printable(text: str) -> str:
    """Users' text must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _fields(formatter: logging.Formatter, record: logging.LogRecord) -> dict[str, Any]:
    own: dict[str, Any] = getattr(record, "fields", {})
    if record.name == "duly" and (own or not (record.exc_info or record.exc_text)):
        return own
    fields: dict[str, Any] = {"logger": record.name}
    for name, value in current_fields().items():  # An `extra=` of the same name wins.
        fields[name] = value if name in log_masking.STANDARD else vars(record).get(name, value)
    if lines := formatter.formatException(record.exc_info) if record.exc_info else record.exc_text:
        fields["traceback"] = storable(_scrubbed(lines), 20_000)
    return fields


def _scrubbed(text: str) -> str:
    return scrub(text, log_masking.current_secrets() or ())


def _head(moment: float, level: str, message: str) -> dict[str, str]:
    second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))
    return {"time": f"{second}.{int(moment % 1 * 1000):03}Z", "level": level, "message": message}


def _word(name: str, value: object) -> str:
    if name in _DURATIONS and isinstance(value, int | float):
        return spell(value).replace(" ", "")
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isprintable() and " " not in text else repr(text)


def _paint(colour: str, text: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"\x1b[{colour}m{text}\x1b[0m"
