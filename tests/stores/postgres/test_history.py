"""How PostgreSQL keeps history: entries that share rows, and what its own upkeep must get right."""

import json
import random
import time
from contextlib import closing

import pytest

from duly.model.changes import Append, Insert, Move, Put, Remove
from duly.model.ids import new_ids
from duly.model.jobs import State
from duly.model.terms import Term
from duly.stores.postgres import history
from duly.stores.postgres.history_rows import history_rows
from duly.stores.postgres.store import PostgresStore
from duly.stores.protocol import ClaimRequest, Lease

NOTHING = ClaimRequest(0, [])


@pytest.fixture
def server(shared_postgres):
    return shared_postgres


@pytest.fixture
def store(server, namespace, clock):
    with closing(PostgresStore(server.url, namespace, clock)) as store:
        store.migrate()
        yield store


def entry(job_id, text="done"):
    return json.dumps([job_id, text]).encode()


def append(job_id, text="done"):
    return Append(job_id, entry(job_id, text))


def everything(store, *terms):
    found, after = [], ""
    while after is not None:
        step = store.history.search(terms, after=after)
        found, after = found + step.entries, step.next
    return found


def one_by_one(count):
    ids = []
    for _ in range(count):
        ids += new_ids(1)
        time.sleep(0.001)  # So that each has a millisecond of its own.
    return ids


def keys(ids):
    return [key for key, _, _ in history_rows([[append(it)] for it in ids])]


def test_only_the_lines_of_applied_groups_are_left_in_a_shared_row(store):
    ids = new_ids(300)
    store.heartbeat([Lease("worker", 600, new=True)])
    store.apply([Insert(it, "q", "job") for it in ids])
    jobs = store.exchange("worker", 1, [], ClaimRequest(300, [("q", 300)])).jobs
    stale = [3, *range(100, 200), 299]
    writes = [
        [Remove(it.id, it.version - (n in stale)), append(it.id)] for n, it in enumerate(jobs)
    ]
    writes[250] = [Move(ids[250], jobs[250].version, State.DEAD), Put("k", ""), append(ids[250])]
    for _ in range(2):
        assert store.exchange("worker", 2, writes, NOTHING).refused == stale
    kept = [it for n, it in enumerate(ids) if n not in stale]
    assert store.history.read(ids) == {it: [entry(it)] for it in kept}
    assert store.history.extent().entries == len(everything(store)) == len(kept)


def test_a_write_that_is_refused_whole_leaves_no_trace(store):
    assert not store.apply([Remove("absent", 1), append("absent")])
    assert (everything(store), store.history.extent().since) == ([], None)


def test_an_id_is_found_under_whichever_key_its_row_got(store):
    odd = ["a", "ab", 'é\n"\\', "%", *(f"{new_ids(1)[0]}-{n}" for n in (1, 10, 100))]
    ids = [*new_ids(50), *one_by_one(50), *odd]
    store.apply([append(it, "together") for it in ids])
    for job_id in ids[::3]:
        store.apply([append(job_id, "alone")])
    for n, job_id in enumerate(ids):
        texts = ["together", "alone"] if n % 3 == 0 else ["together"]
        assert store.history.read([job_id]) == {job_id: [entry(job_id, it) for it in texts]}
    assert store.history.read(["", "\0", "abc", ids[0][:-2], ids[60][:8]]) == {}


def test_jobs_that_end_together_share_rows_however_they_were_enqueued():
    assert len(keys(new_ids(200))) < 10
    ids = one_by_one(60)
    assert set(keys(ids)) <= {*ids, *(it[:8] for it in ids)}
    assert len(set(keys(ids))) == len({it[:8] for it in ids})


@pytest.mark.parametrize("kind", ["bulk", "foreign"])
def test_no_key_gathers_more_than_a_few_of_many_ids_that_end_in_any_order(kind):
    shuffled = random.Random(1)
    foreign = [f"receipt-{shuffled.getrandbits(56):014x}" for _ in range(50_000)]
    ids = new_ids(50_000) if kind == "bulk" else foreign
    shuffled.shuffle(ids)
    used = {key for n in range(0, len(ids), 16) for key in keys(ids[n : n + 16])}
    assert min(map(len, used)) >= 20


def test_steps_return_each_match_once_wherever_they_stop(store, clock):
    ids = [f"{n:05}-job" for n in range(1500)]  # A row each.
    store.apply([append(it, "x" * 12_000 if n % 500 else "Rare 7") for n, it in enumerate(ids)])
    assert [json.loads(it)[0] for it in everything(store)] == ids[::-1]
    terms = Term("rARE"), Term("7", whole=True)
    assert everything(store, *terms) == [entry(it, "Rare 7") for it in ids[::500][::-1]]
    assert store.history.search([Term("absent")]).next


def test_a_step_that_finds_nothing_ends_and_says_about_how_far_it_came(store):
    for _ in range(4):
        store.apply([append(it, "x" * 140) for it in new_ids(10_000)])
    step = store.history.search([Term("absent")])
    rest = store.history.search([Term("absent")], after=step.next or "")
    assert (step.entries, rest.entries, rest.next) == ([], [], None)
    assert step.next
    assert step.looked + rest.looked == pytest.approx(40_000, rel=0.1)


def test_the_size_is_about_what_the_table_takes(store, server, namespace):
    for count in (1, 16, 200):
        for _ in range(60):
            store.apply([append(it, "x" * 140) for it in new_ids(count)])
    [(taken,)] = server.sql(f"SELECT pg_total_relation_size('duly_{namespace}.history')")
    assert store.history.extent().size == pytest.approx(taken, rel=0.15)


def test_trimming_by_size_and_age_keeps_the_extent_true(store, clock, monkeypatch):
    monkeypatch.setattr(history, "_TRIMMED_ROWS", 3)
    first = clock()
    for n in range(20):
        store.apply([append(f"job-{n:02}-{m}") for m in range(5)])
        clock.advance(1)
    whole = store.history.extent()
    assert (whole.since, whole.entries) == (first, 100)
    assert [store.history.trim(first + 4) for _ in range(2)] == [True, False]
    assert store.history.extent().entries == 80
    store.history.limit = whole.size // 4
    while store.history.trim(0):
        pass
    left = store.history.extent()
    assert (left.entries, len(everything(store)), left.size) == (25, 25, left.limit)
    assert first + 14 < left.since <= first + 15


def test_an_entry_that_commits_after_newer_ones_were_trimmed_goes_too(store, clock):
    store.apply([append("newer")])
    store.history.trim(clock() + 1)
    since = store.history.extent().since
    clock.advance(-60)
    store.apply([append("late")])
    assert store.history.extent().since == since
    store.history.trim(clock() + 1)
    left = store.history.extent()
    assert (everything(store), left.since, left.entries, left.size) == ([], since, 0, 0)
