"""Jobs that last, beside the last release's real workers, commands and dashboard."""

import httpx2
import pytest

from duly.features.steps.closing import Closer
from duly.model.jobs import State, meta_of
from duly.model.keys import SAVED, WAIT_ENDS
from tests.formats.test_rolling_upgrade import old, released  # noqa: F401
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
PARENTS, CHILDREN = "within_5_minutes", "within_5_seconds"
APP = """
    @app.job(within="5s", limits=[duly.Concurrency(1)], retry=duly.Retry(attempts=2, backoff=0.01))
    def part(key: str) -> str:
        note("enter", key, build=duly.__file__)
        try:
            if duly.current().attempt == 1 or (key == "broken" and not is_open("mended")):
                raise OSError("down")
            if key == "broken":
                pass_gate("main")
            return key
        finally:
            note("leave", key)

    @app.job(within="5m", keep="1h", retry=once)
    def parent(keys: list[str]) -> list[str]:
        return duly.current().gather("parts", [part.prepare(key) for key in keys])

    @app.job(within="5m", keep="1h", retry=once)
    def waiter(key: str) -> list[str]:
        run = duly.current()
        run.step("first", note, "step", key)
        if key == "sleeper":
            run.sleep("nap", "1d")
        return [run.receive("word", str, timeout="1d"), run.receive("more", str)]
"""


@pytest.fixture(params=["sqlite", "redis", "postgres", "mysql", "mongodb"])
def project(request, project_on, url_of):
    project = project_on(url_of(request.param))
    project.deploy(APP)
    return project


@pytest.fixture
def release(request):
    return request.getfixturevalue("old")


def complaints(process):
    return {line["message"] for line in process.lines() if line["level"] != "info"}


def wait_for_lane(project, handle, end):
    wait_until(lambda: project.store.job(handle.id).lane.endswith(end), f"it to wait in {end}")


def test_a_released_worker_runs_the_children_of_a_new_parent(project, release):
    veteran = project.start("worker", "-q", CHILDREN, **release)
    project.worker("-q", PARENTS)
    good, bad = project.shop.parent.enqueue([*"abc"]), project.shop.parent.enqueue(["d", "broken"])
    assert good.result(timeout=60) == [*"abc"]
    project.wait_state(bad, "dead")
    [child] = project.store.scan((CHILDREN, State.DEAD))
    assert f"({child.id}) is dead: OSError: down" in meta_of(project.store.job(bad.id)).error

    # Retried by the release, a child ends without waking the parent that waits for it again.
    project.open_gate("mended")
    project.cli("dead", "retry", child.id, bad.id, **release)
    wait_for_lane(project, bad, "u/0")
    Closer(project.store).tour()
    assert bad.state() == "blocked"
    project.open_gate()
    assert bad.result(timeout=60) == ["d", "broken"]

    enters, leaves = project.events("enter"), project.events("leave")
    assert sorted(project.keys("enter")) == sorted([*"abcd" * 2, *["broken"] * 4])
    assert all(it["build"].startswith(release["PYTHONPATH"].split(":")[1]) for it in enters)
    assert all(a["at"] <= b["at"] for a, b in zip(leaves, enters[1:], strict=False))
    assert complaints(veteran) <= {"job retry", "job dead"}
    project.wait_clean()


def test_released_processes_leave_waiting_jobs_alone_or_cancel_them_cleanly(project, release):
    shop, store, worker = project.shop, project.store, project.worker("-q", PARENTS)
    handles = [*map(shop.waiter.enqueue, ["waiter", "sleeper"]), shop.parent.enqueue(["a"])]
    for handle, state in zip(handles, ["blocked", "scheduled", "blocked"], strict=True):
        project.wait_state(handle, state)
    handles[0].send("more", "unread"), worker.stop()

    def stored():
        jobs = store.read([it.id for it in handles])
        return jobs, store.all_records(SAVED), store.all_records(WAIT_ENDS)

    before = stored()
    project.cli("pause", CHILDREN)
    veteran, url = project.start("worker", **release), project.web(**release)
    shop.bulk.enqueue("plain"), project.wait_for("end", "plain")
    [child] = [*store.scan((CHILDREN, State.READY)), *store.scan((CHILDREN, State.BLOCKED))]
    for path in ["", *(f"jobs/{it.id}" for it in [*handles, child])]:
        assert httpx2.get(f"{url.rstrip('/')}/{path}").status_code == 200
    project.cli("status", **release)
    assert (veteran.stop(), complaints(veteran), stored()) == (0, set(), before)

    for handle in handles:
        project.cli("jobs", "cancel", handle.id, **release)
    Closer(store).tour()
    assert {job.state for job in store.read([it.id for it in [*handles, child]])} == {"cancelled"}
    assert stored()[1:] == ({}, {})


def test_a_released_worker_that_claims_such_a_job_fails_it_and_loses_nothing(project, release):
    handle, worker = project.shop.waiter.enqueue("waiter"), project.worker()
    wait_for_lane(project, handle, "/word")
    worker.stop()
    handle.send("more", "second"), handle.send("word", "first")
    veteran = project.start("worker", **release)
    project.wait_state(handle, "dead"), veteran.stop()
    assert "no attribute 'step'" in meta_of(project.store.job(handle.id)).error
    Closer(project.store).tour()
    project.cli("dead", "retry", handle.id, **release)
    project.worker()
    assert (handle.result(timeout=60), project.keys("step")) == (["first", "second"], ["waiter"])
    project.wait_clean()
