"""The last release's real workers and producers, beside this code's, through `duly migrate`."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from duly.features.workflows import listed
from tests.support import release
from tests.support.waiting import wait_until

slow = pytest.mark.slow
APP = """
    @app.job(within="5s")
    def whose(key: str) -> None:
        note("end", key, build=duly.__file__)

    @app.job(within="5s", unique=True, keep="1h", limits=[duly.Concurrency(1)], expires="1d",
             retry=duly.Retry(backoff=0.01))
    def ruled(key: str, full: bool = False) -> str:
        if duly.current().attempt == 1 and "-0" in key:
            raise OSError("the first attempt fails")
        note("end", key)
        return key

    @app.job(within="5s")
    def joined(key: str) -> None:
        note("end", key, inputs=list(duly.current().inputs))

    @app.job(within="5s", limits=[duly.Concurrency(1, key="key")])
    def in_turn(key: str) -> None:
        note("enter", key, build=duly.__file__)
        note("leave", key)

    def enqueue_turns(count):
        for number in range(count):
            in_turn.with_options(group="g" if number % 5 == 0 else None).enqueue(str(number % 2))

    def enqueue_all(key):
        whose.enqueue(f"{key} plain")
        quick.with_options(idempotency_key=key, delay=0.1).enqueue(f"{key} once")
        flow = app.workflow()
        flow.add(joined.prepare(f"{key} join"), after=flow.add(ruled.prepare(f"{key} step")))
        flow.start()
        note("accepted", key)
"""
PARTS = "plain", "once", "step", "join"
PRODUCER = """
import itertools, time, shop
for number in itertools.count():
    shop.enqueue_all(f"old-{number}")
    if shop.is_open("stop"):
        break
    time.sleep(0.2)
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(released, tmp_path):
    """The environment of a process that runs the last release."""
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(released)])}


@pytest.fixture(
    params=[
        "redis",
        *(pytest.param(it, marks=slow) for it in ("sqlite", "postgres", "mysql", "mongodb")),
    ]
)
def project(request, project_on, url_of, old):
    project = project_on(url_of(request.param), migrated=False)
    project.deploy(APP)
    project.cli("migrate", **old)
    return project


def python(project, source, environment):
    options = {"cwd": project.folder, "env": project.environment(**environment), "text": True}
    return subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, **options)


def test_a_released_worker_keeps_working_beside_a_new_one(request, project, old, released):
    def ran_by_release(key):
        return project.wait_for("end", f"{key} plain")[0]["build"].startswith(str(released))

    veteran = project.start("worker", **old)
    producer = python(project, PRODUCER, old)
    request.addfinalizer(producer.kill)
    assert ran_by_release("old-0")

    assert project.json("migrate")["revision"] == project.store.latest_revision
    project.shop.enqueue_all("new-0")
    assert ran_by_release("new-0")
    project.wait_for("end", "new-0 join")

    newcomer, builds = project.worker(), set()

    def both_have_run_some():
        project.shop.enqueue_all(key := f"new-{len(project.keys('accepted'))}")
        builds.add(ran_by_release(key))
        return len(builds) == 2

    wait_until(both_have_run_some, "each worker to run a job")
    project.cli("migrate", **old)  # As a rollback would.
    assert project.store.revision() == project.store.latest_revision
    project.open_gate("stop")
    producer.communicate(timeout=60)
    assert producer.returncode == 0

    expected = [f"{key} {part}" for key in project.keys("accepted") for part in PARTS]
    project.wait_for("end", count=len(expected))
    project.wait_clean()
    assert Counter(project.keys("end")) == Counter(expected)
    for join in (event for event in project.events("end") if "inputs" in event):
        assert join["inputs"] == [join["key"].replace("join", "step")]
    for worker in (veteran, newcomer):
        assert worker.stop() == 0
        complaints = {line["message"] for line in worker.lines() if line["level"] != "info"}
        assert complaints <= {"job retry"}


@slow
def test_a_released_worker_leaves_failure_steps_to_a_new_one(project, old):
    project.json("migrate")
    shop, flows = project.shop, {}
    for key, part in ("good", shop.ruled.prepare("good-0")), ("bad", shop.fail.prepare("bad")):
        flow = flows[key] = shop.app.workflow(key)
        publish = flow.add(shop.joined.prepare(f"{key} publish"), after=flow.add(part))
        flow.add(shop.whose.prepare(f"{key} restore"), after=publish, on_failure=True)
        flow.start()
    project.start("worker", **old)
    wait_until(lambda: [it.state() for it in flows.values()] == ["done", "failed"], "both to end")
    project.worker()
    wait_until(lambda: all(it.ended for _, it in listed(project.store)), "both to be closed")
    assert [it.state() for it in flows.values()] == ["done", "failed"]
    assert sorted(project.keys("end")) == ["bad restore", "good publish", "good-0"]


@slow
def test_limits_and_groups_hold_between_the_two_releases(project, old):
    project.cli("migrate")
    project.start("worker", **old), project.worker()
    rounds = 0

    def both_have_run_some():
        nonlocal rounds
        python(project, "import shop; shop.enqueue_turns(10)", old).communicate(timeout=60)
        project.shop.enqueue_turns(10)
        project.wait_for("leave", count=20 * (rounds := rounds + 1))
        return len({event["build"] for event in project.events("enter")}) == 2

    wait_until(both_have_run_some, "each worker to run a job")
    for key in "01":
        enters, leaves = project.events("enter", key), project.events("leave", key)
        assert all(a["at"] <= b["at"] for a, b in zip(leaves, enters[1:], strict=False))
    project.wait_clean()


def test_keys_hold_between_the_two_releases(project, old):
    def enqueue_as_release(key):
        source = f"""if True:
            from shop import quick, ruled
            print(ruled.enqueue({key!r}).id)
            print(quick.with_options(idempotency_key={key!r}).enqueue().id)
        """
        return python(project, source, old).communicate(timeout=60)[0].split()

    def enqueue(key):
        once = project.shop.quick.with_options(idempotency_key=key)
        return [project.shop.ruled.enqueue(key).id, once.enqueue().id]

    theirs = enqueue_as_release("a")
    project.cli("migrate")
    assert enqueue("a") == theirs
    assert enqueue("b") == enqueue_as_release("b")


@slow
def test_a_killed_run_counts_once_though_a_released_process_sums_the_statistics(project, old):
    project.cli("migrate")
    project.shop.gated.enqueue("long")
    first = project.worker()
    project.wait_for("start")
    project.start("worker", "-q", "within_5_minutes", **old)
    project.shop.bulk.enqueue("bulk"), project.wait_for("end", "bulk")
    os.kill(project.events("start")[0]["pid"], signal.SIGKILL)
    project.wait_for("start", "long", count=2), project.open_gate()
    project.wait_for("end", "long"), first.stop()
    for environment in (old, {}):
        [row] = project.json("stats", "--job", "shop.gated", **environment)["jobs"]
        assert (row["started"], row["done"], row["retried"]) == (2, 1, 1)


@slow
def test_a_released_worker_runs_a_limited_call_on_the_queue_that_it_chose(project, old):
    project.cli("migrate")
    call = project.shop.ruled.with_options(within="5m", timeout="1m", headers={"a": "b"})
    handles = [call.enqueue(f"chosen-{number}") for number in range(3)]
    project.start("worker", **old)
    assert [it.result(60) for it in handles] == ["chosen-0", "chosen-1", "chosen-2"]
    assert {project.store.job(it.id).queue for it in handles} == {"within_5_minutes"}
