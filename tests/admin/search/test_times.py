from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from duly.admin.search.query import read_query
from duly.model.errors import InvalidArguments

PARIS = ZoneInfo("Europe/Paris")
NOW = datetime.fromisoformat("2027-03-10T10:00+01:00").timestamp()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "2027-03-10T07:00Z"),
        ("90 minutes ago", "2027-03-10T07:30Z"),
        ("now", "2027-03-10T09:00Z"),
        ("today", "2027-03-09T23:00Z"),
        ("Yesterday 14:30", "2027-03-09T13:30Z"),
        ("yesterday at 3pm", "2027-03-09T14:00Z"),
        ("9:05", "2027-03-10T08:05Z"),
        ("23:00", "2027-03-09T22:00Z"),
        ("12:15 AM", "2027-03-09T23:15Z"),
        ("2027-01-31", "2027-01-30T23:00Z"),
        ("2026/7/1", "2026-06-30T22:00Z"),
        ("2027-01-31T09:00Z", "2027-01-31T09:00Z"),
        ("2027-01-31T09:00:01.250-05:00", "2027-01-31T14:00:01.25Z"),
        ("2027-01-31 09:00:00 +0530", "2027-01-31T03:30Z"),
        ("2027-01-31 09:00 UTC", "2027-01-31T09:00Z"),
        ("2026-07-01 09:00:00 CEST", "2026-07-01T07:00Z"),
        ("2027-01-31 09:00 America/New_York", "2027-01-31T14:00Z"),
        ("Jan 31", "2027-01-30T23:00Z"),
        ("24 December", "2026-12-23T23:00Z"),
        ("Jan 31, 2026, 9:00 PM", "2026-01-31T20:00Z"),
        ("1800000000.5", "2027-01-15T08:00:00.5Z"),
    ],
)
def test_a_time_is_read_as_people_type_it(text, expected):
    assert read_query(NOW, PARIS, since=text).since == datetime.fromisoformat(expected).timestamp()


def test_a_day_counts_whole():
    query = read_query(NOW, PARIS, since="2027-03-28", until="2027-03-28")
    assert query.until - query.since == pytest.approx(23 * 3600, abs=0.01)  # The clocks change.


@pytest.mark.parametrize(
    "text",
    [
        "soon",
        "01/02/2027",
        "2027-02-30",
        "25:00",
        "13pm",
        "9:00 Mars/Base",
        "9:00 XYZ",
        "-2h",
        "\0",
    ],
)
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(InvalidArguments, match=r"until=.* is not a time\. Write it like 2h"):
        read_query(NOW, PARIS, until=text)


def test_a_period_that_ends_before_it_starts_is_refused():
    with pytest.raises(InvalidArguments, match="counts back from now"):
        read_query(NOW, PARIS, since="1h", until="2h")
