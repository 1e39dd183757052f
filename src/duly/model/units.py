"""Durations and sizes, as people write them."""

import re
import time
from datetime import datetime, timedelta

from duly.model.errors import Error, InvalidArguments, InvalidJob

Duration = str | timedelta | float

LONGEST = 100 * 365 * 86400
# Largest first, in milliseconds.
UNITS = {"day": 86_400_000, "hour": 3_600_000, "minute": 60_000, "second": 1000, "millisecond": 1}

_SPELLINGS = {
    spelling: length
    for length, spellings in {
        7 * UNITS["day"]: "w week weeks",
        UNITS["day"]: "d day days",
        UNITS["hour"]: "h hr hrs hour hours",
        UNITS["minute"]: "m min mins minute minutes",
        UNITS["second"]: "s sec secs second seconds",
        1: "ms millisecond milliseconds",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
_PART = rf"({_NUMBER})\s*([a-z]+),?\s*"
_LONGEST_TEXT = 100


def seconds(duration: Duration, what: str, error: type[Error] = InvalidArguments) -> float:
    """Read "90s", "1h30m", "5 minutes", a timedelta or a number of seconds."""
    value = _read_duration(duration)
    if value is None:
        raise error(
            f"{what}={duration!r:.60} is not a duration. "
            "Write it like '90s', '1h30m' or '5 minutes', or pass a timedelta or seconds."
        )
    if not 0 <= value <= LONGEST:
        raise error(f"{what}={duration!r:.60} is out of range. Give from 0 seconds to 100 years.")
    return float(value)


def positive_seconds(duration: Duration, what: str, error: type[Error] = InvalidArguments) -> float:
    value = seconds(duration, what, error)
    if value < 0.001:
        raise error(f"{what}={duration!r} is too short. Give at least 1 millisecond.")
    return value


def optional_seconds(duration: Duration | None, what: str) -> float | None:
    """For a setting in a declaration."""
    return None if duration is None else positive_seconds(duration, what, InvalidJob)


def moment(at: datetime, what: str) -> float:
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise InvalidArguments(
            f"{what}={at!r} needs to be a datetime with a time zone, since a naive one could mean "
            "any hour. Add one, like tzinfo=datetime.UTC, or use a duration, like delay='1h'."
        )
    if at.timestamp() > time.time() + LONGEST:
        raise InvalidArguments(f"{what}={at.isoformat()} is over 100 years away. Check the year.")
    return max(at.timestamp(), 0)


def time_left(duration: Duration, what: str) -> float:
    """For one that may be worked out from a deadline, and so be negative once that has passed."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return 0 if isinstance(value, int | float) and value < 0 else seconds(duration, what)


def whole_number(value: object, what: str, least: int) -> int:
    if type(value) is not int or value < least:
        raise InvalidJob(f"{what}={value!r} must be a whole number from {least} up.")
    return value


def _read_duration(duration: object) -> float | None:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        return duration
    if not isinstance(duration, str) or len(duration) > _LONGEST_TEXT:
        return None
    text = duration.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = re.findall(_PART, text)
    if not re.fullmatch(f"(?:{_PART})+", text) or any(unit not in _SPELLINGS for _, unit in parts):
        return None
    return sum(float(number) * _SPELLINGS[unit] for number, unit in parts) / 1000


def spell(duration: float) -> str:
    """A duration for people to read: "350 ms", "2.1 s", "12 min"."""
    if duration < 0.9995:
        return f"{duration * 1000:.0f} ms" if duration > 0 else "0 s"
    for limit, length, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if duration < limit:
            return f"{round(duration / length, 1 if duration < 10 * length else 0):g} {unit}"
    return f"{round(duration / 86400, 1):g} d"


def percent(share: float | None) -> str:
    """Rounded down, so that it reads 100% only if it is."""
    return "-" if share is None else f"{int(share * 1000 + 1e-9) / 10:g}%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_in_bytes(size: str | int, what: str, error: type[Error] = InvalidArguments) -> int:
    """Read "512MB", "1.5 GiB" or a number of bytes. A kilobyte is 1,024 bytes."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?", str(size).strip().lower()[:40])
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if count < 2**20:
        raise error(f"{what}={size!r:.60} is not a size of 1MB or more. Write it like '512MB'.")
    return count
