"""The protocol's promises, spelled out, on every store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from duly.model.batches import batches
from duly.model.changes import (
    Contents,
    CountDown,
    Drop,
    DropAll,
    Insert,
    Move,
    Owned,
    Put,
    Release,
    Remove,
    Revoke,
    Transfer,
)
from duly.model.errors import LeaseLost, Unavailable
from duly.model.jobs import State
from duly.model.keys import PAUSED
from duly.stores.protocol import ClaimRequest, Lease


def insert(job_id, queue="q", **fields):
    return Insert(job_id, queue, "shop.job", b"{}", **fields)


class Claimant:
    def __init__(self, store, name="first"):
        self.store, self.name, self.turn = store, name, 0
        store.heartbeat([Lease(name, 10, new=True)])

    def exchange(self, *outcomes, slots=0, steps=None):
        self.turn += 1
        wanted = ClaimRequest(slots, steps or [("q", slots)], "quiet")
        return self.store.exchange(self.name, self.turn, outcomes, wanted)

    def claim(self, slots, steps=None):
        return [job.id for job in self.exchange(slots=slots, steps=steps).jobs]


@pytest.fixture
def owner(store):
    return Claimant(store)


def test_a_group_with_one_failed_condition_changes_nothing(store):
    store.apply([insert("a")])
    assert not store.apply([insert("b"), Put("key", "value"), insert("a")])
    assert (store.job("b"), store.record("key")) == (None, None)


def test_a_batch_of_plain_jobs_is_stored_whole_or_not_at_all(store, owner):
    payloads = {"a": b"", "b": b"\n\0\xff", "c": b"{}"}
    batch = [Insert(name, "q", "shop.job", payload) for name, payload in payloads.items()]
    assert store.apply(batch)
    assert {job.id: job.payload for job in store.read([*payloads])} == payloads
    assert not store.apply([insert("d"), insert("c")])
    assert owner.claim(10) == ["a", "b", "c"]


def test_the_id_of_a_job_that_is_no_longer_kept_is_free(store, clock):
    store.apply([insert("a")]), store.apply([Move("a", 1, State.DONE, keep=1)])
    clock.advance(2)
    assert store.apply([Insert("b", "q", "shop.job", b"1"), Insert("a", "q", "shop.job", b"22")])
    assert (store.job("a").payload, store.job("b").payload) == (b"22", b"1")


def test_jobs_go_by_priority_then_due_time_then_id(store, clock, owner):
    store.apply([insert("d", delay=1), insert("c"), insert("b"), insert("z", priority=-1)])
    clock.advance(2)
    store.apply([insert("a"), insert("y", priority=1)])
    assert owner.claim(10) == ["y", "b", "c", "d", "a", "z"]


def test_a_job_is_scheduled_until_it_is_due_and_ready_with_nobody_acting(store, clock, owner):
    store.apply([insert("a", delay=36_000)])
    assert owner.exchange(slots=1).next_due == clock() + 36_000
    clock.advance(35_999.999)
    assert (owner.claim(1), store.job("a").state) == ([], "scheduled")
    clock.advance(1.001)
    queue = store.stats().queues["q"]
    assert (queue.counts, clock() - queue.ready[0][0]) == ({"ready": 1}, 1)


def test_a_job_dated_in_the_past_is_due_from_its_enqueue(store, clock):
    store.apply([insert("a", at=1000)])
    assert store.job("a").due == clock()


def test_steps_share_the_slots_and_never_exceed_them(store, owner):
    store.apply([insert(f"{queue}{n}", queue) for queue in "ab" for n in range(3)])
    assert owner.claim(4, [("a", 1), ("b", 2), ("a", 9), ("b", 9)]) == ["a0", "b0", "b1", "a1"]


def test_tenants_take_turns(store, owner):
    store.apply([insert(f"a{n:03}", tenant="a") for n in range(500)])
    owner.claim(3)
    store.apply([insert("b0", tenant="b"), insert("b1", tenant="b"), insert("plain")])
    assert owner.claim(6) == ["b0", "plain", "a003", "b1", "a004", "a005"]


@pytest.mark.parametrize("key", [PAUSED + "q", "quiet"])
def test_a_record_can_stop_claims_until_it_expires(store, clock, owner, key):
    store.apply([insert("a"), Put(key, "", ttl=5)])
    assert owner.claim(1) == []
    clock.advance(5)
    assert owner.claim(1) == ["a"]


def test_each_outcome_succeeds_or_fails_alone(store, owner):
    store.apply([insert(name) for name in "abc"])
    owner.claim(3)
    reply = owner.exchange([Remove("a", 2)], [Remove("b", 1)], [Remove("c", 2)], [Remove("a", 2)])
    assert reply.refused == [1, 3]
    assert [job.id for job in store.jobs_of("first")] == ["b"]


def test_an_owner_cannot_settle_a_job_that_another_is_running(store, owner):
    store.apply([insert("a")])
    Claimant(store, "second").claim(1)
    assert owner.exchange([Remove("a", 2)], [Move("a", 2, State.DEAD)]).refused == [0, 1]


def test_a_repeated_turn_gets_the_same_answer_and_changes_nothing(store, owner):
    store.apply([insert("a"), insert("b")])
    owner.claim(1)
    outcomes = [Move("a", 2, State.READY)], [Remove("ghost", 1)]
    first = owner.exchange(*outcomes, slots=1)
    owner.turn -= 1
    again = owner.exchange(*outcomes, slots=1)
    assert (again.refused, again.jobs) == (first.refused, first.jobs) == ([1], [store.job("a")])
    owner.turn = 0
    assert owner.claim(1) == [], "a request that was delayed past its successor does nothing"


def test_a_lapsed_lease_can_be_renewed_until_it_is_revoked_and_never_after(store, clock, owner):
    store.apply([insert("a")])
    owner.claim(1)
    clock.advance(10)
    assert store.heartbeat([]).lapsed == ["first"]
    assert store.heartbeat([Lease("first", 10)]).versions == {"first": {"a": 2}}
    assert not store.apply([Revoke("first")])

    clock.advance(10)
    assert store.apply([Revoke("first")])
    assert store.heartbeat([Lease("first", 10, new=True)]).versions == {}
    with pytest.raises(LeaseLost):
        owner.exchange([Remove("a", 2)])
    store.apply([Move("a", 2, State.READY), Revoke("first")])
    assert store.heartbeat([Lease("first", 10)]).versions == {}
    assert store.stats().owners == []


def test_a_write_can_hold_only_while_an_owner_runs_a_job_and_leaves_the_job_as_it_is(store, owner):
    store.apply([insert("a")])
    assert not store.apply([Owned("a", "first"), Put("saved", "unclaimed")])
    owner.claim(1)
    assert store.apply([Move("a", 2, State.RUNNING, owner="first")])
    assert store.apply([Owned("a", "first"), Put("saved", "first")])
    assert store.job("a").version == 3

    store.apply([Move("a", 3, State.READY)])
    Claimant(store, "second").claim(1)
    assert not store.apply([Owned("a", "first"), Put("saved", "stale")])
    assert not store.apply([Owned("gone", "first"), Put("saved", "gone")])
    assert store.record("saved") == "first"


def test_a_move_can_replace_a_jobs_contents_and_it_is_claimed_by_its_new_priority(store, owner):
    store.apply([insert("a", priority=1), insert("b", tenant="old"), insert("c")])
    stale, new = Contents(b"stale", 9, ""), Contents(b"\n\0\xff" * 1000, 2, "é")
    groups = [
        [Move("c", 7, State.READY, contents=stale)],
        [Move("b", 1, State.READY, contents=new), Insert("d", "q", "shop.job", b"after")],
        [Move("c", 1, State.READY, contents=Contents(b"", -1, ""))],
    ]
    assert store.apply_each(groups) == [False, True, True]
    job = store.job("b")
    assert (job.version, Contents(job.payload, job.priority, job.tenant)) == (2, new)
    claimed = [(job.id, job.payload) for _ in range(5) for job in owner.exchange(slots=1).jobs]
    assert claimed == [("b", new.payload), ("a", b"{}"), ("d", b"after"), ("c", b"")]


def test_every_record_with_a_prefix_is_dropped_and_no_other(store):
    store.apply([Put(f"a/{n}\té", "x", n % 2 * 60 or None) for n in range(2500)])
    store.apply([Put("a", "x"), Put("a0", "x"), DropAll("a/")])
    assert list(store.all_records("a")) == ["a", "a0"]


@pytest.mark.parametrize("to", [State.DONE, State.DEAD, State.CANCELLED, None])
def test_finalizers_are_applied_once_however_the_job_ends(store, owner, to):
    finalizers = Drop("unique"), CountDown("join"), Release("permits", 1)
    store.apply([insert("a", finalizers=finalizers), Put("unique", "a"), Put("join", "2")])
    store.apply([insert(name, lane="permits") for name in ("x", "y")])
    owner.claim(1)
    owner.exchange([Move("a", 2, State.READY)], slots=1)
    assert store.record("unique") == "a"

    owner.exchange([Move("a", 4, to) if to else Remove("a", 4)])
    store.apply([Remove("a", 5)])
    assert store.records("") == {"join": "1"}
    assert [job.state for job in store.read(["x", "y"])] == ["ready", "blocked"]


def test_a_countdown_releases_its_lane_at_zero_and_the_jobs_are_due_from_then(store, clock):
    store.apply([insert("join", lane="flow"), Put("left", "2")])
    store.apply([CountDown("left", (Release("flow"),))])
    assert store.lanes("") == {"flow": clock()}
    clock.advance(60)
    store.apply([CountDown("left", (Release("flow"),))])
    assert (store.job("join").due, store.lanes(""), store.records("")) == (clock(), {}, {})


def test_a_group_that_releases_a_job_and_then_moves_it_moves_the_released_job(store, clock):
    store.apply([insert("a", lane="flow")])
    clock.advance(60)
    assert store.apply([Release("flow"), Move("a", 1, State.READY)])
    assert (store.job("a").due, store.stats().queues["q"].counts) == (clock(), {"ready": 1})


@pytest.mark.parametrize("make_store", ["sqlite", "mysql", "mongodb"], indirect=True)
def test_a_store_that_writes_in_steps_leaves_its_writes_to_a_remote_writer(store):
    sent = []
    store.remote_writer = lambda groups: [sent.extend(groups) is None]
    assert store.apply([insert("a")])
    assert (store.writes_in_steps, sent, store.job("a")) == (True, [[insert("a")]], None)


def test_an_optional_change_that_fails_is_skipped_alone(store):
    store.apply([Put("a", "theirs"), Put("b", "ours")])
    changes = [Drop("a", "ours", True), Drop("b", "ours", True), Put("c", "", None, None, True)]
    assert store.apply(changes)
    assert store.records("") == {"a": "theirs", "c": ""}


def test_what_has_expired_is_unseen_at_once_and_then_purged(store, clock):
    store.apply([insert("a"), insert("b"), Put("key", "", ttl=5)])
    store.apply([Move("a", 1, State.DONE, keep=5), Move("b", 1, State.DEAD)])
    clock.advance(5)
    assert (store.job("a"), store.record("key"), store.purge()) == (None, None, 2)
    clock.advance(10**9)
    assert (store.purge(), store.stats().queues["q"].counts) == (0, {"dead": 1})


def test_pages_miss_nothing_while_the_jobs_already_seen_are_removed(store):
    ids = [f"{n:04}" for n in range(350)]
    store.apply([insert(job_id, priority=int(job_id) % 3) for job_id in ids])
    seen = []
    for page in store.pages(("q", State.READY)):
        seen += [job.id for job in page]
        store.apply([Remove(job.id, job.version) for job in page])
    assert seen == ids


def test_a_large_backlog_is_counted_exactly_and_described_in_few_slices(make_store, clock):
    store, start = make_store(clock), clock()
    for batch in range(12):
        store.apply([insert(f"{batch}-{n}", delay=batch * 1000 + n) for n in range(1000)])
    clock.advance(20_000)
    queue = store.stats().queues["q"]
    assert queue.counts == {"ready": sum(size for _, size in queue.ready)} == {"ready": 12_000}
    rank = 0
    for at, size in queue.ready:
        assert at - start == pytest.approx(rank, abs=8)
        assert size <= 1 + rank / 8
        rank += size


def test_thousands_of_jobs_can_be_claimed_and_settled_in_one_exchange(store, owner):
    # Lua unpacks at most 8,000 values, and the others cut statements at 1,000.
    count = 9000 if type(store).__name__ == "RedisStore" else 2100
    for some in batches(range(count), 1000):
        store.apply([insert(f"{n:05}") for n in some])
    ids = owner.claim(10_000)
    assert len(ids) == count
    assert owner.exchange(*([Remove(job_id, 2)] for job_id in ids)).refused == []
    assert store.stats().queues == {}


def test_racing_owners_never_claim_the_same_job(store):
    store.apply([insert(f"{n:03}") for n in range(200)])

    def drain(name):
        claimant, claimed = Claimant(store, name), []
        while True:
            try:
                if not (batch := claimant.claim(3)):
                    return claimed
                claimed += batch
            except Unavailable:  # One that keeps losing asks again, as a worker does.
                claimant.turn -= 1

    with ThreadPoolExecutor(6) as threads:
        claims = [job_id for batch in threads.map(drain, "abcdef") for job_id in batch]
    assert sorted(claims) == [f"{n:03}" for n in range(200)]


def test_a_waiter_is_woken_by_a_job_on_its_queue_only(store):
    wanted = ClaimRequest(1, [("q", 1)])
    store.apply([insert("a", "other")])
    assert not store.wait(wanted, 0.05)
    threading.Thread(target=store.apply, args=([insert("b")],)).start()
    assert any(store.wait(wanted, 1) for _ in range(30))


def test_a_peek_gives_each_prefix_that_has_a_live_record_or_a_lane(store, clock):
    store.apply([Put("a/1", "lapsed", 1), Put("a/2", "first"), Put("a/3", ""), Put("b/1", "", 1)])
    store.apply([Put("c", ""), Insert("job", "q", "job", lane="x/1")])
    clock.advance(2)
    assert store.peek(["a/", "b/", "c", "d"], ["x/", "y/"]) == {"a/": "first", "c": "", "x/": ""}


def test_erasing_leaves_an_empty_store(store, owner):
    store.apply([insert("a"), Put("key", "")])
    store.erase()
    store.migrate()
    assert (store.stats().queues, store.stats().owners, store.records("")) == ({}, [], {})


def test_a_scan_stops_once_it_has_its_load_in_either_direction(store):
    store.apply([Insert(f"j{n}", "q", "job", b"x" * 400, priority=n % 2) for n in range(6)])
    for backwards, ids in ((False, ["j0", "j1", "j2"]), (True, ["j5", "j4", "j3"])):
        assert [job.id for job in store.scan(("q", State.READY), None, 9, backwards, 1000)] == ids


def test_transfers_share_out_a_lane_in_order_and_keep_due_times(store, clock):
    store.apply([Insert(name, "q", "job", lane="all", delay=n) for n, name in enumerate("edcba")])
    assert store.apply([Transfer("all", "first", 2), Transfer("all", "second", 2)])
    assert store.lanes("") == {"all": clock() + 4, "first": clock(), "second": clock() + 2}
    assert [(job.id, job.version) for job in store.scan("second")] == [("c", 2), ("b", 2)]
    assert store.apply([Transfer("all", "first", 9), Transfer("all", "third", 9)])
    assert [*store.lanes("")] == ["first", "second"]
    store.heartbeat([Lease("me", 60, new=True)])
    removals = [[Remove("e", 2)], [Remove("d", 1)], [Remove("a", 2)]]
    assert store.exchange("me", 1, removals, ClaimRequest(0, [])).refused == [1]
    assert store.stats().queues["q"].count(State.BLOCKED) == 3
