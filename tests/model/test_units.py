from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duly
from duly.model.ids import ID_LENGTH, new_id, new_ids
from duly.model.queues import name_for, target_of
from duly.model.statistics import Histogram
from duly.model.units import seconds, size_in_bytes, spell
from duly.stores.urls import redact

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("300s", "within_5_minutes"),
        ("5 Minutes", "within_5_minutes"),
        (timedelta(minutes=5), "within_5_minutes"),
        (300, "within_5_minutes"),
        (" 300 ", "within_5_minutes"),
        ("1h30m", "within_90_minutes"),
        ("1 hour, 30 min", "within_90_minutes"),
        ("1.5h", "within_90_minutes"),
        ("1h", "within_1_hour"),
        ("1s", "within_1_second"),
        ("2w", "within_14_days"),
        (0.25, "within_250_milliseconds"),
    ],
)
def test_equal_durations_name_one_queue(written, name):
    assert name_for(seconds(written, "within")) == name


@pytest.mark.parametrize(
    "written",
    [
        "",
        "soon",
        "5 months",
        "5m3",
        "-5s",
        "1,5s",
        "1e3s",
        "9" * 5000,
        -1,
        True,
        None,
        float("nan"),
        10**400,
    ],
)
def test_an_unreadable_duration_is_refused(written):
    with pytest.raises(duly.InvalidArguments, match="delay="):
        seconds(written, "delay")


@seeded
@given(st.integers(1, 10**12))
def test_a_queues_name_gives_its_target_back(milliseconds):
    assert target_of(name_for(milliseconds / 1000)) == milliseconds / 1000


def test_durations_are_spelled_for_people():
    spelled = [spell(value) for value in (0, 0.35, 2.14, 90, 300, 9000, 864_000)]
    assert spelled == ["0 s", "350 ms", "2.1 s", "90 s", "5 min", "2.5 h", "10 d"]


def test_sizes():
    assert [size_in_bytes(size, "") for size in ("2GB", "1.5 gib", "512m", 2**20)] == [
        2**31,
        3 * 2**29,
        2**29,
        2**20,
    ]
    for size in ("512", "lots", "-1GB"):
        with pytest.raises(duly.InvalidArguments, match="512MB"):
            size_in_bytes(size, "max_memory")


def test_ids_sort_in_the_order_they_were_made():
    ids = [it for count in (1, 3000, 1, 1024) for it in (*new_ids(count), new_id())]
    assert len(ids) == 4030
    assert ids == sorted(set(ids))
    assert {len(each) for each in ids} == {ID_LENGTH}


@seeded
@given(st.lists(st.floats(0.001, 1e5), min_size=1), st.integers(0, 50))
def test_merged_histograms_equal_one_and_their_median_is_close(values, cut):
    whole, first, second = map(Histogram.of, (values, values[:cut], values[cut:]))
    first.merge(second)
    assert (first.buckets, first.least, first.most) == (whole.buckets, min(values), max(values))
    assert first.percentiles([0.5])[0] == pytest.approx(
        sorted(values)[(len(values) - 1) // 2], rel=0.045
    )


def test_default_retries_take_about_an_hour_with_jitter_that_ignores_seeding():
    retry, error = duly.Retry(), OSError()
    totals = {sum(retry._delay(attempt, error) for attempt in range(1, 10)) for _ in range(20)}
    assert len(totals) > 15
    assert all(2600 < total < 4500 for total in totals)
    assert retry._delay(10, error) is None
    assert duly.Retry(10**6)._delay(10**5, error) <= 4500


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@host",
        "redis://me:hun/ter2?#@x@host/0",
        "redis://host?password=hunter2&db=1",
        "redis:/me:hunter2@host",
        "me:hunter2@host",
        "redis://default:hunter2",
        "redis://:hunPassword=ter2@host/0",
        "redis://host?db=1&ssl_PASSWORD=hun@ter2",
    ],
)
def test_passwords_are_hidden_even_in_a_broken_url(url):
    assert "hun" not in redact(url)
    assert "ter2" not in redact(url)
