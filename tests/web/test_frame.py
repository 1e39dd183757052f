"""The parts of the frame that need no browser."""

from zoneinfo import ZoneInfo

import pytest
from markupsafe import Markup

import duly
from duly.web import tables, times

NEW_YEAR = 1_798_761_600  # 2027-01-01 00:00 UTC.


def test_each_cell_is_labelled_by_its_column():
    rows = Markup('<tr><td colspan="2">a</td><td class="n">&lt;td&gt;</td></tr><tr><td>b</td></tr>')
    assert tables.label_cells(rows, ['"One"', "Two", "Three"]) == (
        '<tr><td colspan="2">a</td><td class="n" data-label="Three">&lt;td&gt;</td></tr>'
        '<tr><td data-label="&#34;One&#34;">b</td></tr>'
    )


@pytest.mark.parametrize(
    ("zone", "written"),
    [
        ("America/New_York", "2026-12-31 19:00:00 EST"),
        ("Asia/Kathmandu", "2027-01-01 05:45:00 UTC+0545"),
        ("../../etc/passwd", "2027-01-01 00:00:00 UTC"),
        ("America", "2027-01-01 00:00:00 UTC"),
    ],
)
def test_a_time_names_its_zone(zone, written):
    assert times.write(NEW_YEAR, "full", times.zone_named(zone)) == written


@pytest.mark.parametrize("clock", ["00:05 UTC", "00:05"])  # The last release named no zone.
def test_the_time_in_an_autoscalers_reason_is_in_the_pages_zone(clock):
    reason = times.localize_reason(
        f"9 jobs expected at {clock}", NEW_YEAR - 60, ZoneInfo("Asia/Tokyo")
    )
    assert reason == "9 jobs expected at 09:05 JST"


def test_a_long_error_still_fits_the_cookie_that_carries_it(local, visit):
    visitor = visit(duly.dashboard(local.app))
    form = {"csrf": visitor.data("/csrf")["token"], "back": "/", "name": "é" * 2000}
    answer = visitor.post("/cron/run", data=form)
    assert len(answer.headers["set-cookie"]) < 4096
    assert "é" * 50 in visitor.get(answer.headers["location"]).text
    assert "é" not in visitor.get("/").text
