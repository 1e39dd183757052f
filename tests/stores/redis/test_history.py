"""History on a real Redis: its index, its limit, and how it gives way when memory is short."""

import random
import uuid
from itertools import count

import pytest

import duly
from duly.model.changes import Append, Insert, Remove
from duly.model.ids import new_ids
from duly.model.terms import Term
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.redis.history import PACE
from duly.stores.redis.store import RedisStore
from tests.support.servers import PASSWORD

MB = 2**20
NOTHING = ClaimRequest(0, [])


@pytest.fixture
def server(rack, namespace):
    server = rack.start("appendonly no", password="for-the-operator")
    server.add_user(namespace)
    return server


@pytest.fixture
def store(server, namespace, clock):
    """Its user may do only what the guide's rule allows."""
    store = RedisStore(f"redis://duly:{PASSWORD}@{server.address}", namespace, clock)
    store.heartbeat([Lease("owner", 10**6, new=True)])
    yield store
    store.close()


def entry(job_id, size=170):
    return f'["{job_id}","'.encode().ljust(size - 2, b"x") + b'"]'


def write(store, ids, size=170, batch=500):
    for start in range(0, len(ids), batch):
        store.apply([Append(it, entry(it, size)) for it in ids[start : start + batch]])


def search(store, *terms, **times):
    entries, after = [], ""
    while after is not None:
        step = store.history.search(terms, after=after, **times)
        entries += step.entries
        after = step.next
    return entries


def used(server):
    info = server.do("INFO", "memory")
    return info["used_memory"] - info["mem_clients_normal"]


def calls_during(server, action):
    server.do("CONFIG", "RESETSTAT")
    action()
    stats = server.do("INFO", "commandstats")
    return {name.removeprefix("cmdstat_"): it["calls"] for name, it in stats.items()}


def fill_with_jobs(store):
    """Returns how many were accepted."""
    accepted = []

    def enqueue_for_ever():
        while store.apply([Insert(it, "q", "job", b"x" * 1000) for it in new_ids(20)]):
            accepted.append(20)

    with pytest.raises(duly.Unavailable, match="It is full") as caught:
        enqueue_for_ever()
    assert not caught.value.uncertain
    return sum(accepted)


IDS = {
    "one bulk enqueue": new_ids,
    "random": lambda n: [str(uuid.uuid4()) for _ in range(n)],
    "steps of a workflow": lambda n: [f"flow-{k}" for k in range(n)],
}


@pytest.mark.parametrize("kind", IDS)
def test_a_read_fetches_only_the_segments_that_may_have_the_id(store, server, kind):
    ids = IDS[kind](30_000)
    write(store, ids)
    some = random.Random(1).sample(ids, 250)
    assert store.history.read([*some, "absent"]) == {it: [entry(it)] for it in some}
    assert calls_during(server, lambda: store.history.read([ids[12_345]]))["hget"] <= 2
    assert "hget" not in calls_during(server, lambda: store.history.read(["absent"]))


def test_entries_of_any_size_come_back_whole_and_in_order(store):
    rng = random.Random(2)
    sizes = [rng.choice([20, 170, 170, 5000, 32_751, 32_752, 70_000]) for _ in range(400)]
    appends = [Append(f"j{n % 50}", entry(f"j{n % 50}", size)) for n, size in enumerate(sizes)]
    for start in range(0, 400, 8):
        store.apply_each([[it] for it in appends[start : start + 8]])
    assert search(store) == [it.entry for it in reversed(appends)]
    assert store.history.read(["j4"]) == {"j4": [it.entry for it in appends[4::50]]}
    assert store.history.extent().entries == 400


def test_an_id_inside_another_jobs_entry_is_not_that_jobs_own(store):
    store.apply([Append("a", b'["a",["ab"]]'), Append("ab", b'["ab"]'), Append('"', rb'["\""]')])
    assert store.history.read(["ab", '"', ""]) == {"ab": [b'["ab"]'], '"': [rb'["\""]']}


def test_one_entry_adds_two_commands_to_an_exchange(store, server):
    def commands_to_end(job_id, turn, *more):
        store.apply([Insert(job_id, "q", "job")])
        store.exchange("owner", turn, [], ClaimRequest(1, [("q", 1)]))
        writes = [[Remove(job_id, 2), *more]]
        calls = calls_during(server, lambda: store.exchange("owner", turn + 1, writes, NOTHING))
        return sum(calls.values())

    assert commands_to_end("b", 1, Append("b", entry("b"))) == commands_to_end("a", 3) + 2


@pytest.mark.parametrize(("kind", "size"), [("random", 170), ("one bulk enqueue", 17_000)])
def test_it_keeps_to_a_tenth_of_maxmemory_with_nobody_trimming(store, server, clock, kind, size):
    server.do("CONFIG", "SET", "maxmemory", 30 * MB)
    write(store, ["first"])
    empty, written = used(server), {}
    for _ in range(30):
        clock.advance(1)
        written[clock()] = IDS[kind](300_000 // size)
        write(store, written[clock()], size)
        assert store.history.extent().size <= 3 * MB

    extent = store.history.extent()
    assert extent.limit == 3 * MB
    assert used(server) - empty == pytest.approx(extent.size, rel=0.15)
    assert extent.size > 2.8 * MB
    kept = search(store)
    assert len(kept) == extent.entries
    promised = [entry(it, size) for at, ids in written.items() if at >= extent.since for it in ids]
    assert len(promised) > len(kept) * 0.7
    assert kept[: len(promised)] == promised[::-1]
    assert store.history.read(["first"]) == {}


def test_without_maxmemory_the_limit_follows_the_machine(store, server):
    machine = server.do("INFO", "memory")["total_system_memory"]
    assert store.history.extent().limit == min(256 * MB, machine // 10)


def test_a_user_denied_info_gets_a_small_limit(store, server):
    server.do("ACL", "SETUSER", "duly", "-info")
    write(store, new_ids(700), 30_000, batch=50)
    extent = store.history.extent()
    assert 15 * MB < extent.size <= extent.limit == 16 * MB


@pytest.mark.parametrize("rule", ["+info", "-info"])
def test_an_enqueue_is_refused_only_once_history_has_given_up_all_its_room(
    store, server, clock, rule
):
    server.do("ACL", "SETUSER", "duly", rule)
    server.do("CONFIG", "SET", "maxmemory", 8 * MB)
    write(store, new_ids(4000 if rule == "+info" else 30_000))
    assert store.history.extent().size > 0.6 * MB

    accepted = fill_with_jobs(store)
    extent = store.history.extent()
    assert (extent.entries, extent.size, search(store)) == (0, 0, [])
    assert extent.since > clock()
    assert accepted > 4000
    assert store.stats().queues["q"].counts == {"ready": accepted}


def test_a_full_server_drains_and_history_starts_again_once_there_is_room(store, server, clock):
    server.do("CONFIG", "SET", "maxmemory", 8 * MB)
    fill_with_jobs(store)
    server.do("CONFIG", "SET", "maxmemory", 5 * MB)
    ended, jobs = [], []
    for turn in count(1):
        clock.advance(1)
        writes = [[Remove(it.id, it.version), Append(it.id, entry(it.id))] for it in jobs]
        ended += [(clock(), entry(it.id)) for it in jobs]
        result = store.exchange("owner", turn, writes, ClaimRequest(50, [("q", 50)]))
        assert result.refused == []
        if turn == 3:
            assert search(store) == []
        if not (jobs := result.jobs):
            break
    since = store.history.extent().since
    promised = [line for at, line in reversed(ended) if at >= since]
    assert store.stats().queues == {}
    assert len(promised) > 1000
    assert search(store)[: len(promised)] == promised


def test_trimming_gives_the_last_fifth_back_to_other_writers(store, server):
    server.do("CONFIG", "SET", "maxmemory", 20 * MB)
    write(store, new_ids(10_000))
    before = store.history.extent()
    for n in range((17 * MB - used(server)) // 8192):
        server.do("SET", f"theirs:{n}", "x" * 8000)
    while store.history.trim(0):
        pass
    after = store.history.extent()
    assert 0 < after.size < before.size - 0.8 * MB
    assert used(server) == pytest.approx(16 * MB, rel=0.01)


def test_a_trickle_of_entries_goes_on_time(store, clock):
    start = clock()
    for hour in range(60):
        write(store, [f"h{hour}"])
        store.history.trim(clock() - 24 * 3600)
        clock.advance(3600)
    kept = store.history.read([f"h{hour}" for hour in range(60)])
    assert list(kept) == [f"h{n}" for n in range(35, 60)]
    assert start + 34 * 3600 < store.history.extent().since <= start + 35 * 3600


def test_trimming_everything_leaves_only_how_far_back_it_reaches(store, server, namespace, clock):
    write(store, new_ids(30_000))
    clock.advance(100)
    while store.history.trim(clock() - 10):
        pass
    assert server.do("KEYS", "*history*") == [f"duly:{{{namespace}}}:history".encode()]
    write(store, ids := new_ids(500))
    assert len(store.history.read(ids)) == store.history.extent().entries == 500


def test_a_search_goes_on_past_writes_and_skips_other_times(store, clock, monkeypatch):
    monkeypatch.setitem(PACE, "idle", 0)
    start, days = clock(), [new_ids(1000) for _ in range(3)]
    for ids in days:
        write(store, ids)
        clock.advance(86_400)
    middle = search(store, since=start + 86_400, until=start + 86_400)
    assert {entry(it) for it in days[1]} <= set(middle)
    assert len(middle) == 1000

    entries, after = [], ""
    while after is not None:
        step = store.history.search([Term("XX")], after=after)
        entries, after = entries + step.entries, step.next
        write(store, new_ids(100))
    assert entries == [entry(it) for ids in days for it in ids][::-1]
