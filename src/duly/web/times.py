"""Times as a page writes them: all in one zone, the reader's once a script has named it."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_DAY = 86400
_STYLES = {
    "full": "%Y-%m-%d %H:%M:%S {zone}",
    "precise": "%Y-%m-%d %H:%M:%S.{ms} {zone}",
    "date": "%a %Y-%m-%d",
    "minute": "%b %d %H:%M {zone}",
    "time": "%H:%M:%S {zone}",
    "clock": "%H:%M {zone}",
    "day": "%b %d",
    "iso": "%Y-%m-%dT%H:%M:%S+00:00",
}


def zone_named(name: str) -> ZoneInfo:
    """UTC if the name is unknown, as a browser's may be. The page says which it got."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo("UTC")


def write(at: float, style: str, zone: ZoneInfo) -> str:
    try:
        moment = datetime.fromtimestamp(at, zone)
    except (OverflowError, ValueError, OSError):
        return "an impossible time"
    # Many zones have no abbreviation, only an offset.
    name = re.sub(r"^(?=[+-])", "UTC", moment.tzname() or "")
    return moment.strftime(_STYLES[style].format(zone=name, ms=f"{moment.microsecond // 1000:03}"))


def localize_reason(reason: str, at: float, zone: ZoneInfo) -> str:
    """An autoscaler's reason, given at `at`, may name the UTC time of day of a coming burst."""

    def local(found: re.Match[str]) -> str:
        time_of_day = int(found[1]) * 3600 + int(found[2]) * 60
        nearest = time_of_day + round((at - time_of_day) / _DAY) * _DAY
        return write(nearest, "clock", zone)

    return re.sub(r"(?<=expected at )(\d\d):(\d\d)( UTC)?", local, reason)
