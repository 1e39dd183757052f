"""The ends of a search's period, as people type them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from time import tzname
from zoneinfo import ZoneInfo

from duly.model.errors import InvalidArguments
from duly.model.units import seconds

LATEST = 10**11
_TIMESTAMP = re.compile(r"[0-9]{10}(?:\.[0-9]+)?")
_ZONE = re.compile(r"(?:(?<=[\dmM])[zZ]|\s[A-Z]{2,5}|\s[A-Za-z]+(?:/[\w+-]+)+|\sutc)$")
_CLOCK = re.compile(
    r"(?ix) (?:^|,?\s(?:at\s)?|(?<=\d)T)"
    r"(?P<clock>\d\d?(?::\d\d){1,2}(?:\.\d+)?|\d\d?(?=\s?[ap]m))"
    r"\s?(?P<half>[ap]m)? \s?(?P<offset>[-+]\d\d(?::?\d\d)?)? $"
)
_DAYS_AGO = {"today": 0, "yesterday": 1}
_NAMED_MONTHS = "%d %b", "%d %B", "%b %d", "%B %d"


def read_moment(text: str, what: str, now: float, zone: tzinfo | None, is_end: bool) -> float:
    """With no `zone`, it is this machine's. As an end, a day with no time counts whole."""
    text = " ".join(text.split())
    if _TIMESTAMP.fullmatch(text):
        return float(text)
    with suppress(InvalidArguments):
        ago = 0 if text.lower() == "now" else seconds(text.removesuffix(" ago"), what)
        return max(now - ago, 0)
    with suppress(ValueError, OverflowError, OSError):
        return min(max(_read_date(text, now, zone, is_end), 0), LATEST)
    raise InvalidArguments(
        f"{what}={text!r:.60} is not a time. Write it like 2h, yesterday, 14:30, 2027-01-31 or "
        "'2027-01-31 14:30 Europe/Paris'."
    )


def zone_named(name: str) -> tzinfo:
    """Raises `ValueError` if there is none."""
    if name.upper() in ("", "Z", "UTC", "GMT"):
        return UTC
    try:
        return ZoneInfo(name)
    except (KeyError, OSError):
        raise ValueError(name) from None


def _read_date(text: str, now: float, zone: tzinfo | None, is_end: bool) -> float:
    if (named := _ZONE.search(text)) and (name := named[0].strip()) not in ("AM", "PM"):
        text = text[: named.start()]
        if name not in _abbreviations(zone, now):
            zone = zone_named(name)
    today = datetime.fromtimestamp(now, zone).date()
    if not (found := _CLOCK.search(text)):
        day = _read_day(text, today) + timedelta(is_end)
        return datetime.combine(day, time(), zone).timestamp() - 0.001 * is_end
    clock = _read_clock(found["clock"], (found["half"] or "").lower(), found["offset"] or "")
    day = _read_day(text[: found.start()] or "today", today)
    moment = datetime.combine(day, clock, clock.tzinfo or zone)
    if not found.start() and moment.timestamp() > now and not is_end:
        moment -= timedelta(1)  # In the morning, "since 23:00" is last night.
    return moment.timestamp()


def _abbreviations(zone: tzinfo | None, now: float) -> tuple[str | None, ...]:
    """Those that the reader's own times are shown with, in summer and winter."""
    if zone is None:
        return tzname
    return tuple(datetime.fromtimestamp(now - days * 86400, zone).tzname() for days in (0, 183))


def _read_clock(clock: str, half: str, offset: str) -> time:
    digits, _, rest = clock.partition(":")
    if half and not 1 <= int(digits) <= 12:
        raise ValueError(clock)
    hour = int(digits) % 12 + 12 * (half == "pm") if half else int(digits)
    return time.fromisoformat(f"{hour:02}:{rest or '00'}{offset}")


def _read_day(text: str, today: date) -> date:
    if text.lower() in _DAYS_AGO:
        return today - timedelta(_DAYS_AGO[text.lower()])
    if numbers := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
        return date(*map(int, numbers.groups()))
    text = text.replace(",", "")
    for year in ("", f" {today.year}", f" {today.year - 1}"):
        for form in _NAMED_MONTHS:
            with suppress(ValueError):
                day = datetime.strptime(text + year, f"{form} %Y").replace(tzinfo=UTC).date()
                if not year or day <= today:
                    return day
    raise ValueError(text)
