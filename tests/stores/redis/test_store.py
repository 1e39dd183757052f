"""What can go wrong with a real Redis."""

import asyncio
import threading
import time

import pytest

import duly
from duly.model.changes import Insert, Move, Remove
from duly.model.jobs import State
from duly.stores import open_store
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.redis import node
from duly.stores.redis.store import RedisStore
from tests.support.project import LEASE
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import wait_until

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
QUEUE = "within_5_seconds"


@pytest.fixture
def proxy(shared_redis):
    proxy = Proxy(shared_redis.port)
    yield proxy
    proxy.close()


@pytest.fixture
def proxied(project_on, shared_redis, proxy):
    """Its workers go through the proxy, and the test's own calls do not."""
    project = project_on(shared_redis.url)
    project.connect_to(f"redis://127.0.0.1:{proxy.port}")
    return project


def test_enqueue_raises_when_the_server_is_down_and_hides_the_password(project_on, stop_retrying):
    project = project_on(f"redis://shop:hunter2@127.0.0.1:{free_port()}/0")
    stop_retrying()
    with pytest.raises(duly.Unavailable, match=r"shop\.quick was not enqueued") as caught:
        project.shop.quick.enqueue()
    assert caught.value.job_id is None
    assert "can't be reached" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_enqueue_raises_when_the_server_is_silent_and_names_the_job_in_doubt(
    project_on, own_redis, stop_retrying, monkeypatch
):
    monkeypatch.setattr(node, "TIMEOUT", 0.5)
    server = own_redis()
    project = project_on(server.url)
    project.shop.quick.enqueue()
    server.freeze()
    stop_retrying()
    with pytest.raises(duly.Unavailable, match="may or may not") as caught:
        project.shop.quick.enqueue()
    server.thaw()
    assert caught.value.job_id in str(caught.value)
    wait_until(lambda: project.app.get(caught.value.job_id), "the call to have arrived after all")


def test_a_large_write_waits_for_a_slow_server_and_is_sent_once(project_on, own_redis, monkeypatch):
    monkeypatch.setattr(node, "TIMEOUT", 0.5)
    monkeypatch.setattr("duly.stores.redis.server._SEND_WITHIN", 60)
    server = own_redis()
    project = project_on(server.url)
    project.shop.quick.enqueue()
    server.client().config_resetstat()
    steps = [Insert(id=f"{n}", queue="q", name="a", payload=b"", lane="l") for n in range(5000)]
    server.freeze()
    threading.Timer(node.TIMEOUT + 0.4, server.thaw).start()
    assert project.store.apply_each([steps]) == [True]
    assert server.client().info("commandstats")["cmdstat_evalsha"]["calls"] == 1


def test_a_crowd_of_async_enqueues_fails_together_instead_of_in_turns(project_on, own_redis):
    server = own_redis()
    quick = project_on(server.url).shop.quick
    server.freeze()

    async def crowd():
        return await asyncio.gather(
            *(quick.aenqueue() for _ in range(3000)), return_exceptions=True
        )

    assert {type(outcome) for outcome in asyncio.run(crowd())} == {duly.Unavailable}


def test_an_enqueue_and_an_exchange_are_one_round_trip_each(project_on, own_redis, monkeypatch):
    monkeypatch.setattr("duly.stores.backend.Backend.durability_ttl", 600)
    server = own_redis()
    project, client = project_on(server.url), server.client()
    project.store.heartbeat([Lease("owner", 600, new=True)])

    def requests_read_during(turn):
        before = client.info("stats")["total_reads_processed"]
        project.shop.quick.enqueue()
        assert project.store.exchange(
            "owner", turn, [], ClaimRequest(1, [("within_5_seconds", 1)])
        ).jobs
        return client.info("stats")["total_reads_processed"] - before - 1

    requests_read_during(1)  # Loads the scripts.
    assert requests_read_during(2) == 2


def test_a_wrong_password_is_named_as_the_cause(project_on, own_redis):
    server = own_redis("--requirepass", "right")
    refusal = project_on(f"redis://:hunter2@127.0.0.1:{server.port}").refusal("status", status=1)
    assert "password" in refusal
    assert "hunter2" not in refusal


def test_an_enqueue_whose_reply_is_lost_makes_one_job_even_if_it_has_already_run(
    project_on, shared_redis, proxy, long_timeouts
):
    project = project_on(shared_redis.url)
    direct, finished = project.store, []
    project.connect_to(f"redis://127.0.0.1:{proxy.port}")

    def finish_it():
        for job in direct.scan((QUEUE, State.READY)):
            finished.append((job.id, direct.apply([Remove(job.id, job.version)])))

    proxy.lose_reply_to(b"only once", before_cutting=finish_it)
    handle = project.deploy().quick.enqueue("only once")
    assert (proxy.lost, finished) == (1, [(handle.id, True)])
    assert direct.scan((QUEUE, State.READY)) == []


def test_an_exchange_whose_reply_is_lost_gets_the_same_jobs_again(proxy, namespace):
    store = open_store(f"redis://127.0.0.1:{proxy.port}", namespace)
    store.heartbeat([Lease("owner", 600, new=True)])
    store.apply([Insert("first", "q", "job", b"claimed once"), Insert("second", "q", "job")])
    proxy.lose_reply_with(b"claimed once")
    [job] = store.exchange("owner", 1, [], ClaimRequest(1, [("q", 1)])).jobs
    assert (proxy.lost, job.id, store.jobs_of("owner")) == (1, "first", [job])


def test_a_connection_closed_while_idle_costs_no_attempt(own_redis, namespace, stop_retrying):
    server = own_redis()
    store = open_store(server.url, namespace)
    store.now()
    assert server.client().client_kill_filter(_type="normal")
    stop_retrying()
    assert store.apply([Insert("id", "q", "job")])


@pytest.mark.slow
def test_a_claim_whose_reply_is_lost_strands_no_job(proxied, proxy):
    proxied.set_timing(HEARTBEAT=600, LEASE=6000)  # Nothing but the repeat can save it.
    proxied.worker()
    proxy.lose_reply_with(b"claimed once")
    job = proxied.shop.gated.enqueue("claimed once")
    proxied.open_gate()
    job.result("30s")
    assert (proxy.lost, proxied.keys("start")) == (1, ["claimed once"])


@pytest.mark.parametrize("times", [1, pytest.param(40, marks=pytest.mark.slow, id="past one call")])
def test_an_outcome_whose_reply_is_lost_changes_the_job_once(proxied, proxy, times):
    worker = proxied.worker()
    proxy.lose_reply_to(b'"op":"Move"', times)
    job = proxied.shop.fail.enqueue("x")
    proxied.wait_state(job, "dead")
    worker.wait_for("job dead")
    assert proxy.lost == times
    assert [start["attempt"] for start in proxied.events("start")] == [1, 2]
    assert len(worker.lines("job retry")) == len(worker.lines("job dead")) == 1


@pytest.mark.slow
def test_work_goes_on_through_cut_connections(proxied, proxy):
    running = proxied.shop.gated.enqueue("long")
    proxied.worker()
    for n in range(5):
        proxy.cut()
        assert proxied.shop.add.enqueue(n, n).result("30s") == 2 * n
    proxied.open_gate()
    running.result("30s")
    assert proxied.charges(running) == (1, 0)


@pytest.mark.slow
def test_after_an_outage_longer_than_the_lease_nobody_reclaims_a_live_workers_job(
    project_on, own_redis
):
    server = own_redis(*DURABLE)
    project = project_on(server.url)
    running = project.shop.gated.enqueue("long")
    workers = [project.worker(), project.worker()]
    project.wait_for("start")

    server.stop()
    for worker in workers:
        worker.wait_for("store unavailable, retrying")
    time.sleep(LEASE)  # The outage itself, which every lease must lapse in.
    server.start()

    for worker in workers:
        worker.wait_for("store is back")
    assert project.shop.add.enqueue(1, 1).result("30s") == 2
    project.open_gate()
    running.result("30s")
    assert (project.charges(running), project.keys("start")) == ((1, 0), ["long"])


@pytest.mark.slow
def test_a_worker_started_before_its_store_waits_for_it(project_on, own_redis):
    server = own_redis()
    project = project_on(server.url)
    server.stop()
    worker = project.start("worker")
    worker.wait_for("store unavailable, retrying")
    server.start()
    assert project.shop.add.enqueue(1, 1).result("30s") == 2


@pytest.mark.slow
def test_a_worker_carries_on_after_the_server_comes_back_empty(project_on, own_redis):
    server = own_redis("--appendonly", "no")
    project = project_on(f"{server.url}?durable=false")
    project.worker()
    server.stop()
    server.start()
    assert project.shop.add.enqueue(1, 1).result("30s") == 2


@pytest.mark.slow
def test_a_job_whose_ack_the_server_forgot_runs_again(project_on, own_redis):
    server = own_redis("--appendonly", "no")
    project = project_on(f"{server.url}?durable=false")
    job = project.shop.gated.enqueue("forgotten")
    project.worker()
    project.wait_for("start")
    server.client().save()
    project.open_gate()
    job.result("30s")

    server.stop()
    server.start()
    project.wait_for("end", count=2)
    project.wait_state(job, "done")


@pytest.mark.slow
def test_a_full_server_refuses_enqueues_whole_and_workers_still_drain_it(project_on, own_redis):
    server = own_redis()
    project = project_on(server.url)
    project.app.enqueue_many(project.shop.quick.prepare(str(n)) for n in range(50))
    failing = project.shop.fail.enqueue("x")
    server.client().config_set("maxmemory", 1)

    with pytest.raises(duly.Unavailable, match="It is full") as caught:
        project.app.enqueue_many(project.shop.quick.prepare() for _ in range(10))
    assert (caught.value.job_ids, project.queue().ready) == ((), 51)
    project.worker()
    project.wait_for("end", count=50)
    project.wait_state(failing, "dead")
    assert project.json("dead", "purge", "--all") == {"purged": 1}


def test_a_full_server_still_takes_claims_and_outcomes(own_redis, namespace):
    server = own_redis()
    store = open_store(server.url, namespace)
    store.apply([Insert("stored", "q", "job")])
    server.client().config_set("maxmemory", 1)
    with pytest.raises(duly.Unavailable, match="It is full") as caught:
        store.apply([Insert("refused", "q", "job")])
    assert not caught.value.uncertain
    store.heartbeat([Lease("owner", 600, new=True)])
    [job] = store.exchange("owner", 1, [], ClaimRequest(2, [("q", 2)])).jobs
    store.exchange("owner", 2, [[Remove(job.id, job.version)]], ClaimRequest(0, []))
    assert store.stats().queues == {}


@pytest.mark.parametrize("garbage", [b"\xff\0 not a job", b'[1,"ready",{}]\n{}', b""])
@pytest.mark.parametrize("delay", [0, 60])
def test_a_value_overwritten_with_garbage_is_claimed_as_a_job_with_no_name(
    shared_redis, namespace, clock, garbage, delay
):
    store = RedisStore(shared_redis.url, namespace, clock)
    store.apply([Insert("id", "q", "job", delay=delay)])
    shared_redis.client().hset(f"duly:{{{namespace}}}:jobs", "id", garbage)
    clock.advance(delay)
    store.heartbeat([Lease("owner", 600, new=True)])
    [job] = store.exchange("owner", 1, [], ClaimRequest(1, [("q", 1)])).jobs
    assert (job.id, job.name, job.payload) == ("id", "", garbage)


@pytest.mark.parametrize("garbage", [b"\xff\0 not a job", b'[1,"dead",{}]\n{}', b""])
def test_a_scan_of_dead_letters_salvages_garbage_and_passes_what_has_gone(
    shared_redis, namespace, clock, garbage
):
    store, jobs = RedisStore(shared_redis.url, namespace, clock), f"duly:{{{namespace}}}:jobs"
    store.apply([Insert(it, "q", "job", b"{}") for it in "abcde"])
    store.apply([Move(it, 1, State.DEAD, keep=5 if it == "b" else None) for it in "abcde"])
    clock.advance(6)

    def after(job_id, backwards=False):
        cursor = store.job("a").at, job_id
        return [(it.id, it.payload) for it in store.scan(("q", State.DEAD), cursor, 1, backwards)]

    assert after("a") == after("d", backwards=True) == [("c", b"{}")]
    shared_redis.client().hset(jobs, "c", garbage)
    assert after("b") == [("c", garbage)]
    shared_redis.client().hdel(jobs, "d")
    assert after("c") == [("e", b"{}")]


@pytest.mark.slow
def test_a_value_overwritten_with_garbage_is_dead_with_its_bytes(
    project_on, shared_redis, namespace
):
    project = project_on(shared_redis.url)
    job = project.shop.quick.enqueue()
    shared_redis.client().hset(f"duly:{{{namespace}}}:jobs", job.id, b"\xff\0 not a job")
    project.worker()
    project.wait_state(job, "dead")
    assert project.store.job(job.id).payload == b"\xff\0 not a job"
    assert project.shop.add.enqueue(1, 1).result("30s") == 2


def test_a_newer_format_is_refused(project_on, shared_redis, namespace):
    project = project_on(shared_redis.url)
    project.store.migrate()
    assert shared_redis.client().set(f"duly:{{{namespace}}}:format", 2, get=True) == b"1"
    for call in (project.shop.quick.enqueue, project.store.migrate, project.store.now):
        with pytest.raises(duly.Error, match=r"format version 2.*Upgrade Duly"):
            call()


@pytest.mark.slow
def test_the_commands_refuse_a_newer_format(project_on, shared_redis, namespace):
    shared_redis.client().set(f"duly:{{{namespace}}}:format", 2)
    project = project_on(shared_redis.url)
    for command in ("migrate", "worker"):
        assert "Upgrade Duly" in project.refusal(command, status=1)


def test_it_sets_itself_up_at_revision_one_and_opens_a_later_revision(
    project_on, shared_redis, namespace
):
    project, client = project_on(shared_redis.url), shared_redis.client()
    assert (project.store.revision(), client.keys(f"duly:{{{namespace}}}:*")) == (0, [])
    job = project.shop.quick.enqueue()
    assert project.store.revision() == project.store.latest_revision == 1
    client.set(f"duly:{{{namespace}}}:revision", 7)
    project.store.migrate()
    assert (project.store.revision(), job.state()) == (7, "ready")


def test_finished_work_leaves_no_keys_but_history(project_on, own_redis):
    server = own_redis()
    project = project_on(server.url)
    project.shop.quick.with_options(priority=3, delay=0.1).enqueue()
    worker = project.worker()
    project.wait_for("end")
    worker.stop()
    kinds = {key.decode().split(":")[2] for key in server.client().scan_iter()}
    assert kinds <= {
        "format",
        "queues",
        "wake",
        "receipts",
        "receipt-expiry",
        "records",
        "record-keys",
        "record-expiry",
        "history",
        "history-open",
    }
    project.store.erase()
    assert server.client().keys() == []
