"""What every store promises of history."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from duly.model.batches import batches
from duly.model.changes import Append, Insert, Move, Put, Remove
from duly.model.errors import InvalidArguments
from duly.model.ids import broker_id, new_id, new_ids
from duly.model.jobs import State
from duly.model.terms import Term, matcher
from duly.stores.protocol import ClaimRequest, Lease

NOTHING = ClaimRequest(0, [("q", 0)])
HOUR = 3600


@pytest.fixture
def history(store):
    return store.history


def entry(job_id, *rest):
    return json.dumps([job_id, *rest], ensure_ascii=False, separators=(",", ":")).encode()


def append(job_id, *rest):
    return Append(job_id, entry(job_id, *rest))


def write(store, ids, *rest):
    for some in batches(ids, 500):
        assert store.apply([append(job_id, *rest) for job_id in some])


def running(store, *ids, **fields):
    """Has the owner "w" claim new jobs in its first turn. Each is then at version 2."""
    store.heartbeat([Lease("w", 10, new=True)])
    store.apply([Insert(job_id, "q", "shop.job", **fields) for job_id in ids])
    assert len(store.exchange("w", 1, [], ClaimRequest(9, [("q", 9)])).jobs) == len(ids)


def steps(history, *terms, **times):
    found = [history.search(terms, **times)]
    while found[-1].next:
        found.append(history.search(terms, after=found[-1].next, **times))
    return found


def passed(history, *terms, **times):
    return [json.loads(it)[0] for step in steps(history, *terms, **times) for it in step.entries]


def found(history, *terms):
    """What is left after the caller's own test."""
    entries = [it for step in steps(history, *terms) for it in step.entries]
    return [json.loads(it)[0] for it in filter(matcher(terms), entries)]


def trim(history, before):
    for _ in range(1000):
        if not history.trim(before):
            return
    pytest.fail("The trim never ended.")


def test_an_empty_history_has_nothing_to_read_find_or_trim(history, clock):
    extent = history.extent()
    assert (extent.since, extent.entries) == (None, 0)
    assert 0 < extent.limit <= 2**30
    assert history.read([]) == history.read(["a"]) == {}
    assert passed(history) == []
    assert not history.trim(clock())


def test_an_entry_is_written_with_its_group_or_not_at_all(store, history):
    store.apply([Insert("a", "q", "shop.job"), Insert("b", "q", "shop.job")])
    groups = [
        [Remove("a", 7), append("a", "stale")],
        [append("c", "first"), Put("key", "new", expect="old")],
        [Remove("a", 1), append("a", "removed")],
        [Move("b", 1, State.DEAD), Put("key", "new"), append("b", "dead")],
        [append("d", "alone")],
    ]
    assert store.apply_each(groups) == [False, False, True, True, True]
    assert history.read([*"abcd"]) == {
        "a": [entry("a", "removed")],
        "b": [entry("b", "dead")],
        "d": [entry("d", "alone")],
    }
    assert (store.job("a"), store.job("b").state, history.extent().entries) == (None, "dead", 3)


def test_an_exchange_writes_the_entries_of_the_outcomes_that_it_accepts(store, history):
    running(store, *"abcde")
    outcomes = [
        [Remove("a", 2), append("a")],
        [Remove("b", 1), append("b", "stale")],
        [Remove("c", 2)],
        [Remove("a", 2), append("a", "twice")],
        [append("message")],
        [Move("d", 2, State.DONE, keep=60), append("d")],
        [Remove("e", 2), append("e")],
        [Remove("gone", 2), append("gone")],
    ]
    assert store.exchange("w", 2, outcomes, NOTHING).refused == [1, 3, 7]
    ids = ["a", "d", "e", "message"]
    assert history.read([*ids, "b", "c", "gone"]) == {it: [entry(it)] for it in ids}
    assert sorted(passed(history)) == ids


def test_an_outcome_for_another_owners_job_leaves_no_entry(store, history):
    running(store, "a")
    store.heartbeat([Lease("other", 10, new=True)])
    assert store.exchange("other", 1, [[Remove("a", 2), append("a")]], NOTHING).refused == [0]
    assert history.read(["a"]) == {}


def test_a_job_with_finalizers_gets_one_entry_and_they_are_applied(store, history):
    running(store, "a", finalizers=(Put("ended", "yes"),))
    assert store.exchange("w", 2, [[Remove("a", 2), append("a")]], NOTHING).refused == []
    assert (history.read(["a"]), store.record("ended")) == ({"a": [entry("a")]}, "yes")


def test_a_repeated_exchange_writes_its_entries_once(store, history):
    running(store, "a")
    outcomes = [[Remove("a", 2), append("a")], [append("message")]]
    for turn in (2, 2, 1):
        assert store.exchange("w", turn, outcomes, NOTHING).refused == []
    assert history.read(["a", "message"]) == {"a": [entry("a")], "message": [entry("message")]}
    assert history.extent().entries == 2


def test_a_jobs_entries_are_read_oldest_first(store, history, clock):
    job_id, neighbour = new_ids(2)
    store.apply([append(job_id, 9), append(neighbour), append(job_id, 8)])
    store.apply([append(job_id, 7)])
    clock.advance(HOUR)
    store.apply_each([[append(job_id, 6)], [append(job_id, 6)], [append(job_id, 5)]])
    assert history.read([job_id, job_id]) == {
        job_id: [entry(job_id, n) for n in (9, 8, 7, 6, 6, 5)]
    }


def test_any_short_text_is_an_id_and_is_taken_for_no_other(store, history):
    flow = new_id()
    ids = ["a", "A", "a ", "ab", "é", "e", "日本語", 'say "hi"', "back\\slash", "50%", "5_%", "[a]"]
    ids += ["{a}", "a,b", "a\nb", "0", "z" * 100, "y" + "z" * 99, broker_id(new_id(), "q")]
    ids += [flow, *(f"{flow}-{n}" for n in (1, 2, 10, 11, 100))]
    write(store, ids)
    store.apply([append("mentions", "absent", ["absent"])])
    assert history.read(ids) == {it: [entry(it)] for it in ids}
    for job_id in ids:
        assert history.read([job_id]) == {job_id: [entry(job_id)]}
    assert history.read(["absent", "b", "", "z" * 99, "x" * 5000, f"{flow}-3", new_id()]) == {}


def test_ids_are_found_in_whatever_order_their_jobs_end(store, history, clock):
    ids = new_ids(1200)
    for start in range(7):
        write(store, ids[start:1100:7][::-1])
        clock.advance(100)
    assert history.read(ids) == {it: [entry(it)] for it in ids[:1100]}


def test_large_entries_come_back_whole_in_steps_of_bounded_size(store, history):
    ids, text = new_ids(300), "é\\'" * 6000
    for some in batches(ids, 100):
        write(store, some, text)
    assert history.read(ids[-2:]) == {it: [entry(it, text)] for it in ids[-2:]}
    sizes = [sum(map(len, step.entries)) for step in steps(history)]
    assert sum(sizes) == sum(len(entry(it, text)) for it in ids)
    assert max(sizes) < 5_000_000


def test_steps_give_each_entry_once_from_the_newest_back(store, history, clock):
    writes = [new_ids(size) for size in (1, 16, 3000, 1, 1, 400)]
    writes.insert(3, [f"{n}-job" for n in range(2500)])
    for ids in writes:
        write(store, ids)
        clock.advance(1)
    first = history.search([])
    write(store, ["later"])
    ids = [json.loads(it)[0] for it in first.entries]
    while first.next:
        first = history.search([], after=first.next)
        ids += [json.loads(it)[0] for it in first.entries]
    age = {job_id: -number for number, some in enumerate(writes) for job_id in some}
    assert sorted(ids) == sorted(age)
    assert ids == sorted(ids, key=age.get)
    looked = sum(step.looked for step in steps(history, Term("absent")))
    assert looked == pytest.approx(len(age), rel=0.5)


def test_a_search_finds_the_entries_that_have_every_term(store, history):
    values = {"a": 123, "b": [4123, 123], "c": "123", "d": 4123, "e": 1234, "f": "123x"}
    for job_id, value in values.items():
        store.apply([append(job_id, "shop.Send_Receipt" if job_id < "c" else "x", {"ride": value})])
    assert found(history, Term("123", whole=True)) == ["c", "b", "a"]
    assert found(history, Term("123")) == [*"fedcba"]
    assert found(history, Term("send_reCEIPT")) == ["b", "a"]
    assert found(history, Term("RECEIPT", whole=True), Term("4123")) == ["b"]
    assert passed(history, Term("absent")) == passed(history, Term("ride"), Term("absent")) == []


def test_a_term_may_ask_for_one_of_several_more(store, history):
    values = {
        "a": {"ride": 3},
        "b": {"ride": 31, "n": 3},
        "c": {"Ride": [3]},
        "d": ["ride", 3, "$p"],
    }
    for job_id, value in values.items():
        store.apply([append(job_id, value)])
    choices = Term('ride":3', whole=True), Term('ride":['), Term('"$p"')
    assert found(history, Term("3", whole=True), Term("ride", one_of=choices)) == [*"dca"]


@pytest.mark.parametrize("whole", [False, True])
def test_a_term_is_text_and_never_a_pattern(store, history, whole):
    texts = ["50%", "a_b", "[x]", "a.*b", "(", "it's", "É", "$1", "?", "!", "-1.5", "long" * 300]
    for number, text in enumerate(texts):
        store.apply([append(f"job{number}", text)])
    store.apply([append("slash", "a\\b"), append("other", "500 axb x")])
    for number, text in enumerate(texts):
        assert found(history, Term(text, whole)) == [f"job{number}"]
    assert found(history, Term("a\\\\b", whole)) == ["slash"]


def test_times_bound_a_search_and_include_their_ends(store, history, clock):
    times = []
    for number in range(5):
        times.append(clock())
        write(store, [f"{number}-{n}" for n in range(400)])
        clock.advance(HOUR)

    def hours(**bounds):
        ids = passed(history, **bounds)
        return {hour for hour in range(5) if sum(it[0] == str(hour) for it in ids) == 400}

    assert {1, 2, 3, 4} >= hours(since=times[2]) >= {2, 3, 4}
    assert {0, 1, 2, 3} >= hours(until=times[2]) >= {0, 1, 2}
    assert {1, 2, 3} >= hours(since=times[2], until=times[2]) >= {2}
    assert hours(since=-1e12, until=1e12) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("cursor", ["nonsense", "1; DROP", "٣", "9" * 5000 + "x"], ids=range(4))
def test_a_cursor_that_no_step_gave_is_refused(store, history, cursor):
    write(store, ["a"])
    with pytest.raises(InvalidArguments):
        history.search([], after=cursor)


def test_the_extent_counts_entries_and_what_they_take(store, history, clock):
    started, ids = clock(), new_ids(1000)
    write(store, ids[:500], "x" * 140)
    clock.advance(HOUR)
    write(store, ids[500:], "x" * 140)
    extent = history.extent()
    assert extent.entries == 1000
    assert started - HOUR <= extent.since <= started
    assert 1000 * 140 < extent.size < 1000 * 1000


def test_a_trim_drops_what_is_old_and_nothing_newer(store, history, clock):
    old, new, written = new_ids(3000), new_ids(600), clock()
    write(store, old, "x" * 1000)
    clock.advance(24 * HOUR)
    write(store, new)
    trim(history, written)
    assert history.extent().entries == 3600
    trim(history, clock())
    assert history.read(old + new).keys() == set(passed(history)) == set(new)
    extent = history.extent()
    assert (extent.entries, written < extent.since <= clock()) == (600, True)
    assert extent.size < 600 * 1000


def test_a_history_that_was_emptied_still_says_how_far_back_it_reaches(store, history, clock):
    written = clock()
    write(store, ["a"])
    clock.advance(24 * HOUR)
    trim(history, clock() - HOUR)
    extent = history.extent()
    assert (extent.entries, written < extent.since <= clock()) == (0, True)
    write(store, ["a"], "again")
    assert history.read(["a"]) == {"a": [entry("a", "again")]}
    assert written < history.extent().since <= clock()


def test_a_trim_drops_the_oldest_beyond_the_limit(store, history, clock):
    history.limit = 1_000_000
    written = {}
    for _ in range(30):
        write(store, ids := new_ids(100), "x" * 1000)
        written |= dict.fromkeys(ids, clock())
        clock.advance(60)
    trim(history, 0)
    extent, kept = history.extent(), history.read([*written])
    assert extent.limit / 2 < extent.size <= extent.limit <= 1_000_000
    assert extent.entries == len(kept) == len(passed(history))
    assert len(kept) < 1000
    assert {it for it, at in written.items() if at >= extent.since} <= kept.keys()
    assert min(map(written.get, kept)) >= extent.since - 60


def test_trims_beside_each_other_and_writers_keep_the_count_exact(store, history, clock):
    write(store, [f"{n}-old" for n in range(2500)])
    clock.advance(24 * HOUR)
    new = [new_ids(10) for _ in range(12)]
    with ThreadPoolExecutor(6) as threads:
        trims = [threads.submit(trim, history, clock() - HOUR) for _ in range(3)]
        list(threads.map(lambda ids: write(store, ids), new))
        for each in trims:
            each.result()
    assert sorted(passed(history)) == sorted(job_id for ids in new for job_id in ids)
    assert history.extent().entries == 120


def test_history_goes_with_its_namespace_and_no_other(make_store, store, history, clock):
    other = make_store(clock)
    write(store, ["a"]), write(other, ["b"])
    store.erase()
    store.migrate()
    extent = store.history.extent()
    assert (store.history.read(["a", "b"]), extent.since, extent.entries) == ({}, None, 0)
    assert passed(other.history) == ["b"]


def test_a_store_that_keeps_no_history_applies_the_rest_of_each_group(store, history):
    store.keeps_history = False
    assert store.apply_each([[Put("key", "value"), append("a")], [append("b")]]) == [True, True]
    assert (store.record("key"), history.extent().entries) == ("value", 0)
