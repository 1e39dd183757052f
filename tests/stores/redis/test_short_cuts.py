"""The usual enqueue and the usual outcome have shorter ways, which must store the same."""

import pytest

from duly.model.changes import Append, Drop, Insert, Put, Remove
from duly.model.jobs import State
from duly.model.terms import Term
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.redis import node
from duly.stores.redis.store import RedisStore
from tests.support.servers import PASSWORD

WANTED = ClaimRequest(9, [("q", 9)])


@pytest.fixture
def store(shared_redis, namespace, clock):
    store = RedisStore(shared_redis.url, namespace, clock)
    store.heartbeat([Lease("owner", 600, new=True)])
    return store


def done(job_id):
    return [Remove(job_id, 2), Append(job_id, b'["%b","done"]' % job_id.encode())]


@pytest.mark.parametrize("has_hiredis", [True, False])
@pytest.mark.parametrize("meta", ["", '{"headers":{"a":"é\\n/\\""}}'])
def test_a_senders_first_job_and_its_next_are_stored_alike(store, monkeypatch, meta, has_hiredis):
    monkeypatch.setattr(node, "HIREDIS_AVAILABLE", has_hiredis)
    for job_id, queue in ("first", "other"), ("next", "q"):
        assert store.apply([Insert(job_id, queue, 'a "né"\n', b"\xff\n]", meta=meta)])
        assert not store.apply([Insert(job_id, queue, "again")])
        [job] = store.scan((queue, State.READY))
        assert (job.id, job.name, job.payload, job.meta) == (job_id, 'a "né"\n', b"\xff\n]", meta)
        assert job.enqueued == job.due == store.now()
    assert store.stats().queues.keys() == {"other", "q"}


@pytest.mark.parametrize("value", ["/a/b", "a\x7fb", "é\u2028\x01\t"])
def test_a_search_finds_a_senders_first_job_and_its_next(store, value):
    for job_id in "first", "next":
        store.apply([Insert(job_id, "q", "job", meta=f'{{"headers":{{"path":"{value}"}}}}')])
    found = store.search(("q", State.READY), [Term(f'path":"{value}')])
    assert [job.id for job in found.jobs] == ["first", "next"]


@pytest.mark.parametrize("odd", ["unknown", "a"])
def test_a_refused_removal_among_plain_ones_is_named_and_leaves_no_history(store, odd):
    store.apply([Insert(it, "q", "job") for it in "abc"])
    store.exchange("owner", 1, [], WANTED)
    writes = [done("a"), done(odd), done("b"), [Put("key", "1", expect="0")], done("c")]
    assert list(store.exchange("owner", 2, writes, WANTED).refused) == [1, 3]
    assert store.stats().queues == {}
    found = store.history.read([*"abc", "unknown"])
    assert {job_id: len(lines) for job_id, lines in found.items()} == dict.fromkeys("abc", 1)


def test_a_job_with_metadata_is_removed_and_one_with_finalizers_has_them_applied(store):
    free = Drop("key", expect="b", optional=True)
    keyed = Insert("b", "q", "job", meta="{}", finalizers=(free,))
    store.apply([Insert("a", "q", "job", meta="{}"), keyed, Put("key", "b")])
    store.exchange("owner", 1, [], WANTED)
    assert not store.exchange("owner", 2, [done("a"), done("b")], WANTED).refused
    assert (store.stats().queues, store.jobs_of("owner"), store.record("key")) == ({}, [], None)


def test_a_claim_that_promotes_jobs_says_when_the_next_is_due(store, clock):
    store.apply([Insert("soon", "q", "job", delay=1), Insert("later", "q", "job", delay=60)])
    clock.advance(2)
    result = store.exchange("owner", 1, [], WANTED)
    assert ([job.id for job in result.jobs], result.next_due) == (["soon"], store.job("later").due)


@pytest.mark.parametrize(("rule", "roles", "infos"), [("+role", 3, 0), ("-role", 0, 3)])
def test_each_enqueue_looks_for_a_replica_with_role_or_else_with_info(
    rack, namespace, project_on, monkeypatch, rule, roles, infos
):
    monkeypatch.setattr("duly.stores.backend.Backend.durability_ttl", 600)
    server = rack.start()
    server.add_user(namespace)
    server.do("ACL", "SETUSER", "duly", rule)
    quick = project_on(f"redis://duly:{PASSWORD}@{server.address}").shop.quick
    quick.enqueue()
    server.do("CONFIG", "RESETSTAT")
    for _ in range(3):
        quick.enqueue()
    stats = server.do("INFO", "commandstats")
    role, info = (stats.get(f"cmdstat_{it}", {}) for it in ("role", "info"))
    assert (role.get("calls", 0), info.get("calls", 0)) == (roles, infos)
    assert not role.get("rejected_calls")


def test_a_worker_that_was_told_to_go_quiet_takes_no_wake_up_until_that_expires(store, clock):
    wanted = ClaimRequest(1, [("q", 1)], "quiet")
    store.apply([Insert("id", "q", "job"), Put("quiet", "yes", ttl=5)])
    assert not store.wait(wanted, 0)
    clock.advance(6)
    assert store.wait(wanted, 0)
