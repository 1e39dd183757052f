"""Redis behind real sentinels."""

import re

import pytest

import duly
from duly.model.changes import Insert
from tests.support.load import Load, refusal_in_time
from tests.support.redis_shapes import GUIDE, PASSWORD, SERVICE, Watched
from tests.support.waiting import wait_until


def jobs_on(server, namespace):
    return duly.App(f"redis://{server.address}/1", namespace=namespace)


@pytest.mark.slow
def test_jobs_run_through_sentinels_with_tls_and_a_password_of_their_own(
    rack, project_on, namespace
):
    tls, secret = rack.certificates(), "watch+word"
    watched = Watched(rack, namespace, tls=tls, password=secret)
    watched.sentinels[0].stop()
    project = project_on(
        f"{watched.url}?sentinel_password={secret}&{tls.trusting}&{tls.presenting}"
    )
    worker = project.worker()
    assert project.shop.add.enqueue(1, 2).result("30s") == 3
    shown = worker.log.read_text() + project.cli("migrate").stdout
    assert watched.sentinels[2].address in shown
    assert secret not in shown
    assert PASSWORD not in shown


def test_a_user_on_the_sentinels_needs_only_what_the_guide_lists(rack, namespace):
    watched = Watched(rack, namespace, replicas=0, password="for-the-operator")
    rule = re.search(r"sentinels themselves needs only .([^\x60]+)", GUIDE)[1].split()
    for sentinel in watched.sentinels:
        sentinel.do("ACL", "SETUSER", "finder", "on", ">seek", "-@all", *rule)
    url = f"{watched.url}?sentinel_username=finder&sentinel_password=seek"
    store = duly.App(url, namespace=namespace)._core.store
    assert (store.apply([Insert("id", "queue", "job")]), store.warnings()) == (True, [])

    for sentinel in watched.sentinels:
        sentinel.do(
            "ACL", "SETUSER", "finder", "-@all", *[it for it in rule if "replicas" not in it]
        )
    assert "refuse SENTINEL REPLICAS" in store.warnings()[0]
    assert store.apply([Insert("other", "queue", "job")])


def test_each_mistake_in_the_url_is_named(rack, namespace):
    watched = Watched(rack, namespace, replicas=0, password="right")
    right, sentinel = f"{watched.url}?sentinel_password=right", watched.sentinels[0]
    for url, advice in {
        watched.url: "sentinel_password",
        f"{watched.url}?sentinel_password={PASSWORD}": "sentinel_password",
        right.replace(PASSWORD, f"{PASSWORD}x"): "user and password",
        right.replace(f"/{SERVICE}/", "/jbos/"): "the service's name",
        f"redis+sentinel://{watched.primary.address}/{SERVICE}": "list the sentinels",
        f"redis://:right@{sentinel.address}": "start the URL with redis+sentinel",
    }.items():
        app = duly.App(url, namespace=namespace)
        assert advice in str(refusal_in_time(lambda app=app: app.get("id")))


def test_a_job_stored_by_a_user_who_may_not_ask_for_the_role_is_reported_as_in_doubt(
    rack, project_on, namespace
):
    watched = Watched(rack, namespace, replicas=0)
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    watched.primary.do("ACL", "SETUSER", "duly", "-role")
    error = refusal_in_time(quick.enqueue)
    assert "'role'" in str(error)
    assert jobs_on(watched.primary, namespace).get(error.job_id)


@pytest.mark.slow
def test_silent_sentinels_stop_only_those_who_have_yet_to_find_the_primary(
    rack, project_on, namespace, monkeypatch
):
    monkeypatch.setattr("duly.stores.redis.sentinel._VERIFY_EVERY", 0)
    watched = Watched(rack, namespace)
    project = project_on(watched.url)
    for sentinel in watched.sentinels[:2]:
        sentinel.freeze()
    quick = project.shop.quick
    quick.enqueue()
    watched.sentinels[2].freeze()
    assert quick.enqueue().state() == "ready"
    error = refusal_in_time(project.deploy().quick.enqueue)
    assert ("sentinel can't be reached" in str(error), error.job_id) == (True, None)


@pytest.mark.slow
def test_a_silent_primary_fails_a_call_in_time(rack, project_on, namespace):
    watched = Watched(rack, namespace)
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    watched.primary.freeze()
    assert refusal_in_time(quick.enqueue).job_id


def test_losing_a_replica_stops_nothing(rack, project_on, namespace):
    watched = Watched(rack, namespace)
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    watched.replicas[0].stop()
    wait_until(lambda: not watched.primary.do("ROLE")[2], "the primary to notice")
    assert quick.enqueue().state() == "ready"


@pytest.mark.slow
def test_a_primary_cut_off_from_its_replica_and_the_sentinels_is_given_no_more_jobs(
    rack, project_on, namespace
):
    watched = Watched(rack, namespace)
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    for process in (*watched.sentinels, *watched.replicas):
        process.stop()
    wait_until(lambda: not watched.primary.do("ROLE")[2], "the primary to notice")
    assert "sentinel can't be reached" in str(refusal_in_time(quick.enqueue))


@pytest.mark.slow
def test_a_failover_to_a_replica_that_was_cut_off_loses_no_accepted_job(
    rack, project_on, namespace
):
    watched = Watched(rack, namespace, down_after=3)
    watched.wait_until_acquainted()
    project, old = project_on(watched.url), watched.primary
    project.worker()
    running = project.shop.gated.enqueue("outcome missed")
    project.wait_for("start")
    copied = project.shop.add.with_options(delay="1h").enqueue(1, 1)
    watched.replicas[0].catch_up_with(old)

    old.cut_off_replicas()
    # The second is from a process that never saw the replica attached.
    for shop in (project.shop, project.deploy()):
        missed = refusal_in_time(shop.quick.enqueue)
        assert ("is cut off" in str(missed), missed.uncertain) == (True, True)
    assert "cut off from a live replica" in project.store.warnings()[0]
    project.open_gate()
    running.result("30s")
    old.stop()
    watched.promoted()

    project.wait_for("end", "outcome missed", count=2)
    project.wait_state(running, "done")
    assert (copied.state(), project.app.get(missed.job_id)) == ("scheduled", None)


def test_a_job_is_not_left_on_a_primary_that_has_yet_to_learn_that_it_was_replaced(
    rack, project_on, namespace, monkeypatch
):
    monkeypatch.setattr("duly.stores.redis.sentinel._VERIFY_EVERY", 600)
    watched = Watched(rack, namespace)
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    watched.order_failover(watched.sentinels[2])
    promoted = watched.promoted()
    wait_until(lambda: not watched.primary.do("ROLE")[2], "the replica to leave")

    job = quick.enqueue()
    assert jobs_on(promoted, namespace).get(job.id)
    assert watched.primary.is_primary()


def test_a_primary_that_still_has_its_replicas_is_left_when_the_sentinels_name_another(
    rack, project_on, namespace, monkeypatch
):
    monkeypatch.setattr("duly.stores.redis.sentinel._VERIFY_EVERY", 0)
    watched, successor = Watched(rack, namespace), rack.start()
    successor.add_user(namespace, "A database other than 0")
    quick = project_on(watched.url).shop.quick
    quick.enqueue()
    for sentinel in watched.sentinels:
        sentinel.do("SENTINEL", "REMOVE", SERVICE)
        sentinel.do("SENTINEL", "MONITOR", SERVICE, "127.0.0.1", successor.port, 2)
    assert jobs_on(successor, namespace).get(quick.enqueue().id)


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["killed", "frozen", "ordered"])
def test_workers_and_producers_follow_a_failover_under_load(rack, project_on, namespace, failure):
    watched = Watched(rack, namespace, replicas=2, down_after=60 if failure == "ordered" else 2)
    watched.wait_until_acquainted()
    project, old = project_on(watched.url), watched.primary
    long = project.shop.gated.enqueue("long")
    with Load(project) as load:
        load.flow()
        if failure == "ordered":
            watched.order_failover(watched.sentinels[1])
        else:
            old.stop() if failure == "killed" else old.freeze()
        watched.promoted()
        load.resume()

        if failure != "ordered":  # It comes back believing that it is still the primary.
            old.start() if failure == "killed" else old.thaw()
        wait_until(lambda: not old.is_primary(), "the old primary to be demoted", 60)
        load.flow()
    project.open_gate()
    long.result("30s")
    load.check()
