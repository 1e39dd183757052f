"""The standard library's values that travel as a tag and some text."""

import ipaddress
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec


class Scalar(NamedTuple):
    tag: str
    kind: type
    read: Callable[[str], Any]
    write: Callable[[Any], str] = str


def _write_time(value: datetime | time) -> str:
    """Like 2027-10-31T02:30:00+01:00[Europe/Paris][fold]."""
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    text = value.isoformat().replace("+00:00", "Z") if not value.utcoffset() else value.isoformat()
    return text + (f"[{zone}]" if zone else "") + ("[fold]" if value.fold else "")


def _read_time(kind: type[datetime] | type[time], text: str) -> datetime | time:
    fold = text.endswith("[fold]")
    moment, _, zone = text.removesuffix("[fold]").removesuffix("]").partition("[")
    value = kind.fromisoformat(moment).replace(fold=int(fold))
    if not zone:
        return value
    local = value.replace(tzinfo=ZoneInfo(zone))
    if isinstance(value, datetime) and local.utcoffset() != value.utcoffset():
        return value.astimezone(local.tzinfo)  # The zone's rules have changed, and not the moment.
    return local


def _read_pattern(text: str) -> re.Pattern[str]:
    flagged = re.fullmatch(r"(.*)\[flags=(\d+)\]", text, re.DOTALL)
    return re.compile(flagged[1], int(flagged[2])) if flagged else re.compile(text)


def _base_64(value: bytes) -> str:
    return b64encode(value).decode()


_ADDRESSES = [f"IPv{n}{kind}" for n in (4, 6) for kind in ("Address", "Network", "Interface")]
_ALL = [
    Scalar("$datetime", datetime, lambda text: _read_time(datetime, text), _write_time),
    Scalar("$time", time, lambda text: _read_time(time, text), _write_time),
    Scalar("$date", date, date.fromisoformat, date.isoformat),
    Scalar(
        "$timedelta",
        timedelta,
        lambda text: msgspec.convert(text, timedelta),
        lambda it: msgspec.to_builtins(timedelta(it.days, it.seconds, it.microseconds)),
    ),
    Scalar("$zone", ZoneInfo, ZoneInfo),
    Scalar("$uuid", UUID, UUID),
    Scalar("$decimal", Decimal, Decimal),
    Scalar("$fraction", Fraction, Fraction),
    Scalar("$complex", complex, complex),
    Scalar("$float", float, float),  # Only an infinity needs it.
    Scalar("$bytes", bytes, b64decode, _base_64),
    Scalar("$bytearray", bytearray, lambda text: bytearray(b64decode(text)), _base_64),
    Scalar("$pattern", re.Pattern, _read_pattern, lambda it: f"{it.pattern}[flags={it.flags}]"),
    Scalar("$path", Path, Path),
    Scalar("$posixpath", PurePosixPath, PurePosixPath),
    Scalar("$windowspath", PureWindowsPath, PureWindowsPath),
    *(
        Scalar(f"${it.lower()}", getattr(ipaddress, it), getattr(ipaddress, it))
        for it in _ADDRESSES
    ),
]
BY_TAG = {it.tag: it for it in _ALL}
BY_CLASS = {it.kind: it for it in _ALL}
