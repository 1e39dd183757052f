"""The filter that a store applies for a search, on every store."""

import pytest

from duly.model.changes import Insert, Move
from duly.model.jobs import State
from duly.model.terms import Term

READY = "q", State.READY


def found(store, *terms, where=READY, after=None, backwards=False):
    ids = []
    while True:
        step = store.search(where, terms, after, backwards)
        ids += [job.id for job in step.jobs]
        if not (after := step.next):
            return ids


def add(store, job_id, payload=b"{}", name="shop.job", **fields):
    assert store.apply([Insert(job_id, "q", name, payload, **fields)])


def test_a_term_is_found_in_the_name_the_payload_or_the_metadata_in_either_case(store):
    add(store, "a", name="shop.send_Receipt")
    add(store, "b", b'{"kind":"RECEIPT"}')
    add(store, "c", meta='{"headers":{"source":"receipts"}}')
    add(store, "d", b'{"kind":"invoice"}')
    assert found(store, Term("reCeipt")) == ["a", "b", "c"]
    assert found(store, Term("receipt"), Term("kind")) == ["b"]
    assert found(store) == ["a", "b", "c", "d"]


def test_a_whole_term_is_not_part_of_a_longer_number(store):
    values = {"a": b"123", "b": b"[4123,123]", "c": b'"123"', "d": b"4123", "e": b"1234"}
    for job_id, value in values.items():
        add(store, job_id, b'{"ride":' + value + b"}")
    assert found(store, Term("123", whole=True)) == ["a", "b", "c"]
    assert found(store, Term("123")) == [*values]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "text", ["50%", "a_b", "[x]", "a.*b", "(", "it's", r"\\n", "é", "$1", "?", "a!"]
)
def test_a_term_is_text_and_never_a_pattern(store, text, whole):
    add(store, "a", f'{{"v":"{text}"}}'.encode())
    add(store, "b", b'{"v":"500 axb x"}')
    assert found(store, Term(text, whole)) == ["a"]


def test_a_payload_that_is_not_text_is_searched_like_any_other(store):
    add(store, "a", b"\xff\0 needle")
    add(store, "b", b"\xff\0")
    assert found(store, Term("needle")) == found(store, Term("needle", whole=True)) == ["a"]


def test_steps_cross_a_long_queue_in_order_either_way(store):
    ids = [f"j{n:04}" for n in range(2500)]
    jobs = [Insert(it, "q", "shop.job", b'{"r":%d}' % (n % 7)) for n, it in enumerate(ids)]
    assert store.apply(jobs)
    terms = Term('"r":3'), Term("shop")
    assert found(store, *terms) == ids[3::7]
    assert found(store, *terms, backwards=True) == ids[3::7][::-1]
    after = store.job("j1200").at, "j1200"
    assert found(store, *terms, after=after) == [it for it in ids[3::7] if it > "j1200"]


def test_each_state_and_lane_is_searched_apart(store, clock):
    add(store, "due", delay=5)
    add(store, "later", delay=60)
    add(store, "urgent", priority=5)
    add(store, "tenant", tenant="t")
    add(store, "blocked", lane="lane")
    for job_id in ("dead", "expired"):
        add(store, job_id)
    store.apply([Move("dead", 1, State.DEAD), Move("expired", 1, State.DONE, keep=1)])
    clock.advance(10)
    shop = Term("shop")
    assert found(store, shop) == ["tenant", "urgent", "due"]
    assert found(store, shop, where=("q", State.SCHEDULED)) == ["later"]
    assert found(store, shop, where=("q", State.BLOCKED)) == ["blocked"]
    assert found(store, shop, where="lane") == ["blocked"]
    assert found(store, shop, where=("q", State.DEAD)) == ["dead"]
    assert found(store, shop, where=("q", State.DONE)) == []


def test_no_job_is_missed_that_has_one_of_a_terms_choices(store):
    add(store, "a", b'{"ride":3}')
    add(store, "b", b'{"RIDE":[3]}')
    add(store, "c", b'["ride",3]', meta='{"note":"$p"}')
    add(store, "d", b"[3]", meta='{"ride":3}')
    add(store, "e", b'{"seats":3,"other":"$p"}')
    choices = Term('ride":3', whole=True), Term('ride":['), Term('"$p"')
    assert found(store, Term("3", whole=True), Term("ride", one_of=choices)) == [*"abcd"]


def test_positions_are_those_of_a_scan(store, clock):
    for ids in ("cab", "z", "ed"):
        store.apply([Insert(job_id, "q", "shop.job") for job_id in ids])
        store.apply([Move(job_id, 1, State.DEAD) for job_id in ids])
        clock.advance(0.123)
    add(store, "waiting")
    positions = []
    while page := store.positions("q", State.DEAD, positions[-1] if positions else None, 2):
        assert len(page) <= 2
        positions += page
    assert positions == [(job.at, job.id) for job in store.read([*"abczde"])]


@pytest.mark.parametrize("backwards", [False, True])
def test_short_steps_miss_no_job_among_those_that_came_due_or_share_a_time(store, clock, backwards):
    store._SEARCHED_AT_ONCE = 3  # Where the store has such a width.
    for moment in range(4):
        store.apply(
            [
                Insert(f"j{n}-{moment}", "q", "shop.job", b"[%d]" % (n % 2), delay=n % 3 and 1)
                for n in range(8)
            ]
        )
        clock.advance(1)
    jobs = store.scan(READY, backwards=backwards)
    assert len(jobs) == 32
    wanted = [job.id for job in jobs if job.payload == b"[1]"]
    assert found(store, Term("[1]"), backwards=backwards) == wanted
    steps = [store.search(READY, [Term("absent")], None, backwards)]
    while steps[-1].next:
        steps.append(store.search(READY, [Term("absent")], steps[-1].next, backwards))
    assert sum(step.looked for step in steps) == 32


def test_large_jobs_are_searched_in_steps_of_bounded_size(store):
    for number in range(24):
        add(store, f"j{number:02}", b'["%s",%d]' % (b"x" * 400_000, number % 2))
    assert len(store.search(READY, [Term("xx")]).jobs) < 12
    assert found(store, Term(",1]")) == [f"j{number:02}" for number in range(1, 24, 2)]
