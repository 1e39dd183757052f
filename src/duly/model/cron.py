"""Cron lines and intervals, and the moments that they name."""

import copy
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, takewhile
from typing import Any

from duly.model.errors import InvalidJob
from duly.model.units import Duration, seconds

MOST_CAUGHT_UP = 1000
LONGEST_INTERVAL = 366 * 86400
_EXAMPLE = (
    "Write minute, hour, day, month and weekday, like '0 9 * * 1-5'. Seconds may come first. "
    "For an interval, use duly.Every('90s')."
)
_EVERY = "every "
_INTERVAL_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_FULL_NAMES = (
    r"(?i)\b(?:(?:sun|mon|tues|wednes|thurs|fri|satur)day|january|february|march|april|june|july"
    r"|august|september|october|november|december)\b"
)
# From the last field to the first, since seconds may be left out.
_FIELD_SIZES = {"weekdays": 7, "months": 12, "days": 31, "hours": 24, "minutes": 60, "seconds": 60}


@dataclass(frozen=True, init=False)
class Cron:
    """When a job is enqueued by itself, with `args`: a tuple, or a dict of keywords.

    Each job is due at a fixed point within `spread` of its tick. Without `overlap`, a tick is
    skipped while the last one's job is unfinished. `catch_up` is how many missed ticks to run.
    """

    line: str
    tz: str
    args: Sequence[Any] | Mapping[str, Any]
    spread: float
    overlap: bool
    catch_up: int

    def __init__(
        self,
        line: str,
        *,
        tz: str = "UTC",
        args: Sequence[Any] | Mapping[str, Any] = (),
        spread: Duration = 0,
        overlap: bool = False,
        catch_up: int = 1,
    ) -> None:
        if isinstance(line, list | tuple):
            raise InvalidJob(
                "A job has one schedule in the code. For several, declare a job for each that "
                "calls this one, or store them with app.schedule(name, call, cron)."
            )
        if not isinstance(line, str) or len(line) > 500 or len(_plain(line)) > 500:
            raise InvalidJob(f"{line!r:.60} is not a cron line. {_EXAMPLE}")
        self._set(_plain(line), str(tz), args, spread, overlap, catch_up)
        self._check()
        self._check_steps()

    def _set(
        self, line: str, tz: str, args: object, spread: Duration, overlap: bool, catch_up: int
    ) -> None:
        if not isinstance(args, tuple | list | Mapping):
            raise InvalidJob(f"args={args!r:.60} must be a tuple, or a dict of keyword arguments.")
        if not isinstance(catch_up, int) or not 0 <= catch_up <= MOST_CAUGHT_UP:
            raise InvalidJob(
                f"catch_up={catch_up!r:.60} must be how many missed ticks to run, "
                f"from 0 to {MOST_CAUGHT_UP:,}."
            )
        if not isinstance(overlap, bool):
            raise InvalidJob(f"overlap={overlap!r:.60} must be True or False.")
        vars(self).update(
            line=line,
            tz=tz,
            args=args,
            spread=seconds(spread, "spread", InvalidJob),
            overlap=overlap,
            catch_up=int(catch_up),
        )

    @classmethod
    def _stored(cls, line: str, tz: str, spread: float, overlap: bool, catch_up: int) -> "Cron":
        """A schedule that was accepted once goes on ticking as it always has."""
        if line.startswith(_EVERY):
            interval = line.removeprefix(_EVERY)
            return Every(interval, spread=spread, overlap=overlap, catch_up=catch_up)
        cron = cls.__new__(cls)
        vars(cron).update(line=line, tz=tz, args=(), spread=spread)
        vars(cron).update(overlap=overlap, catch_up=catch_up)
        cron._check()
        return cron

    def _counted_from(self, start: float) -> "Cron":
        """A line names the same moments whenever it starts, but an interval doesn't."""
        return self

    def _offset(self, name: str) -> float:
        return round(self.spread * zlib.crc32(name.encode()) / 2**32, 3)

    def _after(self, moment: float) -> Iterator[float]:
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        # Only for five fields does the library follow cron through a change of the clocks.
        fields = self.line.split()
        within_minute = sorted(CronSim(self.line, datetime.now(UTC)).seconds)
        start = datetime.fromtimestamp(moment - 60, ZoneInfo(self.tz))
        for minute in CronSim(" ".join(fields[-5:]), start):
            for second in within_minute:
                if (tick := minute.timestamp() + second) > moment:
                    moment = tick
                    yield tick

    def _latest(self, since: float, now: float, most: int) -> list[float]:
        """The last few ticks in a span, without walking all of a long one."""
        span = 60.0
        while True:
            start = max(since, now - span)
            ticks = deque(takewhile(lambda tick: tick <= now, self._after(start)), most)
            if len(ticks) == most or start == since:
                return list(ticks)
            span *= 8

    def _check(self) -> None:
        import time
        from zoneinfo import ZoneInfoNotFoundError

        from cronsim import CronSimError

        try:
            first = next(self._after(time.time()), None)
        except CronSimError as error:
            raise InvalidJob(
                f"{self.line!r} is not a cron line that can fire ({str(error).lower()}). {_EXAMPLE}"
            ) from None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InvalidJob(
                f"tz={self.tz!r:.60} is not a time zone. Use a name like 'Europe/Paris'."
            ) from None
        if first is None:
            raise InvalidJob(f"The cron line {self.line!r} never fires. Check its day and month.")

    def _check_steps(self) -> None:
        fields = reversed(self.line.split())
        for field, (unit, size) in zip(fields, _FIELD_SIZES.items(), strict=False):
            if (step := max(map(int, re.findall(r"/\+?(\d+)", field)), default=0)) > size:
                raise InvalidJob(
                    f"The cron line {self.line!r} would not run every {step} {unit}, since a step "
                    f"starts again after {size}. Use a step of at most {size}, or list the times. "
                    "For an interval, use duly.Every('90m')."
                )


@dataclass(frozen=True, init=False, repr=False)
class Every(Cron):
    """A tick every `interval`, from a second to a year. The other options are those of `Cron`.

    The first comes one interval after the schedule is first seen. Deploys don't restart the count.
    """

    interval: float
    _start: float | None

    def __init__(
        self,
        interval: Duration,
        *,
        args: Sequence[Any] | Mapping[str, Any] = (),
        spread: Duration = 0,
        overlap: bool = False,
        catch_up: int = 1,
    ) -> None:
        length = round(seconds(interval, "interval", InvalidJob) * 1000)
        if not 1000 <= length <= LONGEST_INTERVAL * 1000:
            raise InvalidJob(
                f"duly.Every({interval!r:.60}) is out of range. Give from 1 second to 366 days."
            )
        unit = next(unit for unit, size in _INTERVAL_UNITS.items() if length % size == 0)
        # This is no cron line, so a release without intervals skips a schedule that stores it.
        line = f"{_EVERY}{length // _INTERVAL_UNITS[unit]}{unit}"
        self._set(line, "UTC", args, spread, overlap, catch_up)
        vars(self).update(interval=length / 1000, _start=None)

    def __repr__(self) -> str:
        options = (f"{it}={vars(self)[it]!r}" for it in ("args", "spread", "overlap", "catch_up"))
        return f"Every({self.line.removeprefix(_EVERY)!r}, {', '.join(options)})"

    def _counted_from(self, start: float) -> "Every":
        vars(started := copy.copy(self)).update(_start=start)
        return started

    def _after(self, moment: float) -> Iterator[float]:
        # Each tick is a multiple from the start, so neither lateness nor rounding adds up.
        start = moment if self._start is None else self._start
        for number in count(max(1, int((moment - start) // self.interval))):
            if (tick := start + number * self.interval) > moment:
                yield tick


def _plain(line: str) -> str:
    """The line as it is stored and shown, in a form that every cron reader accepts."""
    line = re.sub(_FULL_NAMES, lambda name: name[0][:3], line)
    fields = _SHORTHANDS.get(line.strip().lower(), line).split()
    if len(fields) >= 5:
        fields[-2:] = _unwrapped(fields[-2], _MONTHS, 1), _unwrapped(fields[-1], _WEEKDAYS, 0)
    return " ".join(fields)


def _unwrapped(field: str, names: tuple[str, ...], first: int) -> str:
    """Lists the members of each range that runs past the last name, like FRI-MON."""
    places = {name: n for n, name in enumerate(names)}
    places |= {f"{n:0{width}}": n - first for n in range(first, len(names) + 1) for width in (1, 2)}
    terms: list[str] = []
    for term in field.split(","):
        match = re.fullmatch(r"(\w+)-(\w+)(?:/([0-9]+))?", term.upper())
        if match and match[1] in places and match[2] in places:
            start, end, step = places[match[1]], places[match[2]], int(match[3] or 1)
            if start > end and 0 < step <= len(names):
                members = (names[n % len(names)] for n in range(start, end + len(names) + 1, step))
                terms += [name for name in members if name not in terms]
                continue
        terms.append(term)
    return ",".join(terms)
