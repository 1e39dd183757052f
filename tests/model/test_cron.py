import subprocess
import sys
from datetime import datetime
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest

import duly
from tests.support import release


def ticks(line, tz, since, count):
    moment = datetime.fromisoformat(since).replace(tzinfo=ZoneInfo(tz)).timestamp()
    return list(islice(duly.Cron(line, tz=tz)._after(moment), count))


def spelt(line, tz, since, count):
    moments = ticks(line, tz, since, count)
    return [f"{datetime.fromtimestamp(at, ZoneInfo(tz)):%d %H:%M:%S%z}" for at in moments]


@pytest.mark.parametrize("seconds", ["", "0 "])
@pytest.mark.parametrize(
    ("line", "since", "expected"),
    [
        ("30 2 * * *", "2026-03-07", ["07 02:30:00-0500", "08 03:00:00-0400", "09 02:30:00-0400"]),
        ("30 1 * * *", "2026-10-31", ["31 01:30:00-0400", "01 01:30:00-0400", "02 01:30:00-0500"]),
        ("0 12 * * *", "2026-03-07", ["07 12:00:00-0500", "08 12:00:00-0400", "09 12:00:00-0400"]),
    ],
)
def test_a_daily_time_comes_once_on_the_day_the_clocks_change(seconds, line, since, expected):
    assert spelt(seconds + line, "America/New_York", since, 3) == expected


@pytest.mark.parametrize("since", ["2026-03-08", "2026-11-01"])
@pytest.mark.parametrize(("line", "gap"), [("0 * * * *", 3600), ("*/20 * * * * *", 20)])
def test_a_frequent_line_follows_real_time(since, line, gap):
    moments = ticks(line, "America/New_York", since, 5 * 3600 // gap)
    assert {later - earlier for earlier, later in pairwise(moments)} == {gap}


@pytest.mark.parametrize("line", ["30 1 * * *", "30 2 * * *", "*/15 1,2 * * *", "5 * * * *"])
@pytest.mark.parametrize("since", ["2026-03-08", "2026-11-01"])
def test_the_ticks_do_not_depend_on_when_one_looks(line, since):
    moments, cron = (
        ticks(line, "America/New_York", since, 20),
        duly.Cron(line, tz="America/New_York"),
    )
    for now in range(int(moments[0]), int(moments[0]) + 3 * 3600, 450):
        assert next(cron._after(now)) == min(at for at in moments if at > now)


def test_names_shorthands_and_leap_days():
    assert spelt("0  9 * * MON-fri", "Europe/Paris", "2026-12-26", 1) == ["28 09:00:00+0100"]
    assert spelt("@Daily", "UTC", "2026-12-26", 1) == ["27 00:00:00+0000"]
    assert spelt("0 0 29 2 *", "UTC", "2026-12-26", 2) == ["29 00:00:00+0000"] * 2


def test_the_last_ticks_of_a_long_absence():
    now = 1_800_000_000
    assert duly.Cron("* * * * * *")._latest(0, now, 2) == [now - 1, now]
    assert duly.Cron("0 0 1 1 *")._latest(now - 86400, now, 2) == []


def test_spread_is_stable_for_a_name_and_scatters_names():
    cron = duly.Cron("0 * * * *", spread="10m")
    minutes = [cron._offset(f"report-{n}") // 60 for n in range(200)]
    assert set(minutes) == set(range(10))
    assert cron._offset("report") == duly.Cron("@daily", spread=600)._offset("report")


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("* * * *", {}, "not a cron line"),
        ("", {}, "not a cron line"),
        ("61 * * * *", {}, "bad minute"),
        ("*/0 * * * *", {}, "not a cron line"),
        ("*/90 * * * *", {}, "every 90 minutes"),
        ("5,0-59/61 * * * *", {}, "every 61 minutes"),
        ("*/120 * * * * *", {}, "every 120 seconds"),
        ("0 */36 * * *", {}, "every 36 hours"),
        ("0 0 */45 * *", {}, "every 45 days"),
        ("0 0 1 */18 *", {}, "every 18 months"),
        ("0 0 * * */14", {}, "every 14 weekdays"),
        ("0 0 30 2 *", {}, "fire"),
        ("0 0 31 4,6 *", {}, "fire"),
        (5, {}, "not a cron line"),
        ("* * * * *", {"tz": "Mars/Olympus"}, "not a time zone"),
        ("* * * * *", {"tz": "../etc"}, "not a time zone"),
        ("* * * * *", {"tz": "Europe"}, "not a time zone"),
        ("* * * * *", {"catch_up": -1}, "how many missed ticks"),
        ("* * * * *", {"args": "abc"}, "must be a tuple"),
        ("* * * * *", {"spread": "soon"}, "spread"),
    ],
)
def test_a_bad_schedule_is_refused(line, options, message):
    with pytest.raises(duly.InvalidJob, match=message):
        duly.Cron(line, **options)


@pytest.mark.parametrize("line", ["*/60 * * * *", "0 */24 * * *", "*/45 * * * *", "0 0 1 */12 *"])
def test_a_step_may_be_as_long_as_its_field(line):
    assert duly.Cron(line).line == line


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 9 * * fri-Sun", "0 9 * * 5,6,0"),
        ("0 9 * * 6-7", "0 9 * * 6,0"),
        ("0 9 * * 6-0", "0 9 * * 6,0"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 13 * MON-SUN", "0 9 13 * 0-6"),
        ("30 0 9 * * wed,FRI-MON", "30 0 9 * * 3,5,6,0,1"),
        ("0 9 * * THU-TUE/2", "0 9 * * 4,6,1"),
        ("0 9 1 nov-FEB *", "0 9 1 11,12,1,2 *"),
        ("0 9 * * saturday", "0 9 * * 6"),
        ("0 9 * January,june Wednesday,friday-monday", "0 9 * 1,6 3,5,6,0,1"),
        ("@midnight", "0 0 * * *"),
        (" @Annually ", "0 0 1 1 *"),
    ],
)
def test_ranges_that_wrap_and_every_shorthand(line, same):
    assert ticks(line, "UTC", "2026-12-26", 20) == ticks(same, "UTC", "2026-12-26", 20)


@pytest.mark.parametrize(
    "days", ["SAT-SUM", "8-1", "SAT-SUN/0", "SAT-SUN/9", "SAT-SUN-MON", "SAT-"]
)
def test_a_bad_range_is_refused_as_it_was_written(days):
    with pytest.raises(duly.InvalidJob, match=days):
        duly.Cron(f"0 9 * * {days}")


def test_the_last_release_reads_the_lines_that_are_stored(tmp_path):
    lines = ["0 9 * * sat-sun", "0 9 * NOV-FEB FRI-MON/2", "@midnight", "@annually"]
    lines.append("0 9 * * " + ",".join(["2-1"] * 100))
    stored = [duly.Cron(line).line for line in lines]
    program = f"import duly; assert [duly.Cron(it).line for it in {stored}] == {stored}"
    environment = {"PYTHONPATH": str(release.unpack(tmp_path))}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
