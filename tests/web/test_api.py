import pytest

import duly
from duly.admin import queues
from duly.model.changes import Insert
from tests.support.servers import PASSWORD

QUEUE = "within_5_seconds"


def every_page(visitor, *more):
    paths = ["/overview", f"/queues/{QUEUE}", "/stats", "/jobs", "/dead", "/workers", "/cron"]
    paths += ["/limits", "/flows", *more]
    paths += [f"/jobs/{job['id']}" for job in visitor.data("/jobs")["jobs"]]
    answers = {p + path: visitor.get(p + path) for path in paths for p in ("", "/api")}
    assert {path: a.status_code for path, a in answers.items() if a.status_code != 200} == {}
    return {path: answer.text for path, answer in answers.items()}


def test_trouble_comes_first_with_its_cause(desk, visitor):
    desk.job(name="calm", within="1s")
    desk.job(name="limited", within="2s", limits=[duly.Concurrency(1)]).enqueue()
    desk.job(name="paused", within="3s"), queues.pause(desk.store, "within_3_seconds")
    desk.job(name="known", within="4s")
    desk.store.apply([Insert("a", "within_4_seconds", "new", lane="parked/within_4_seconds/new")])
    desk.job().enqueue(), desk.clock.advance(6)
    rows = visitor.data("/overview")["queues"]
    assert [(row["within"], row["health"], row["causes"][-1][:10]) for row in rows] == [
        (5, "late", "No workers"),
        (4, "stuck", "Unknown jo"),
        (3, "paused", "Paused: it"),
        (1, "idle", "No workers"),
        (2, "idle", "Blocked by"),
    ]
    assert rows[0]["on_time"] == 0
    assert "1 queue is late" in " ".join(visitor.get("/").text.split())


def test_search_by_id_name_and_argument(desk, visitor):
    ride, other = desk.job(name="shop.Ride"), desk.job(name="other", within="5m")
    handles = ride.enqueue(123), ride.enqueue("123 "), other.enqueue({"ride": {"id": 7}}, True)
    for text, expected in {
        handles[1].id: [1],
        "ride": [0, 1],
        "key=123": [0],
        "key.ride.id = 7": [2],
        "other=True": [2],
        "key=12": [],
    }.items():
        assert [j["id"] for j in visitor.data("/jobs", q=text)["jobs"]] == [
            handles[n].id for n in expected
        ]


@pytest.mark.parametrize("make_store", ["memory"], indirect=True)
def test_large_values_are_cut_short(desk, visitor):
    job = desk.job(keep="1h")
    for value in ("x" * 200_000, list(range(30_000)), {str(n): [n] * 9 for n in range(3000)}):
        job.enqueue(value, 7)
    desk.finish(*desk.claim(2))
    assert max(map(len, every_page(visitor).values())) < 100_000
    assert {job["arguments"]["other"] for job in visitor.data("/jobs")["jobs"]} == {7}


def test_a_secret_is_on_no_page_and_cannot_be_searched_for(desk, visitor):
    def login(user: dict[str, str], dsn: str = "") -> str:
        return f"Welcome, {user['password']}"

    job = desk.job(login, keep="1h")
    for _ in range(4):
        job.enqueue({"password": PASSWORD}, f"redis://:{PASSWORD}@cache")
    good, bad, _ = desk.claim(3)
    desk.finish(good), desk.finish(bad, error=duly.Abort(f"not {PASSWORD}")), desk.clock.advance(1)
    assert [path for path, text in every_page(visitor).items() if PASSWORD in text] == []
    assert visitor.get("/api/jobs", params={"q": f"user.password={PASSWORD}"}).status_code == 400


def test_dead_letters_are_grouped_and_newer_ones_are_spared(desk, visitor):
    job = desk.job()

    def die(message):
        handle, _ = job.enqueue(), desk.run(error=duly.Abort(message))
        desk.clock.advance(1)
        return handle

    missing = [die(f"no order {n} for 'user{'x' * n}'") for n in range(3)]
    declined = [die("declined"), die("declined")]
    listed = visitor.data("/dead")
    messages = listed["groups"][0]["messages"]
    assert [message["count"] for message in messages] == [3, 2]
    newer, seen = [die("no order 9 for 'x'"), die("declined")], {"until": listed["until"]}
    group = seen | {"group": messages[0]["group"]}
    assert visitor.data("/dead/confirm", **group)["count"] == 3
    assert visitor.act("/dead/retry", **group)["count"] == 3
    assert visitor.data("/dead/confirm", **seen)["count"] == 2
    assert "until=" in visitor.act("/dead/delete", 400)["error"]
    assert visitor.act("/dead/delete", **seen)["count"] == 2
    left = desk.store.read([handle.id for handle in (*missing, *declined, *newer)])
    expected = [(it.id, "ready") for it in missing] + [(it.id, "dead") for it in newer]
    assert [(job.id, job.state) for job in left] == expected


def test_run_now_keeps_a_jobs_limits(desk, visitor):
    job = desk.job(limits=[duly.Concurrency(1)])
    job.enqueue("first")
    later, [running] = job.with_options(delay="1d").enqueue("later"), desk.claim()
    visitor.act(f"/jobs/{later.id}/run")
    assert (desk.run(after=1), visitor.data("/limits")["limits"][0]["in_use"]) == ([], 1)
    visitor.act(f"/jobs/{later.id}/run", 409), visitor.act(f"/jobs/{later.id}/delete", 409)
    desk.finish(running)
    assert desk.run() == ["later"]


def test_one_job_can_be_cancelled_retried_or_deleted(desk, visitor):
    job = desk.job()
    retried, deleted, _ = job.enqueue(), job.enqueue(), desk.run(error=duly.Abort())
    waiting = job.enqueue()
    visitor.act(f"/jobs/{waiting.id}/cancel", reason="a duplicate")
    visitor.act(f"/jobs/{retried.id}/retry"), visitor.act(f"/jobs/{deleted.id}/delete")
    assert [it.state() for it in (waiting, retried, deleted)] == ["cancelled", "ready", "dead"]
    assert not visitor.data(f"/jobs/{deleted.id}")["job"]["is_stored"]
    assert visitor.data(f"/jobs/{waiting.id}")["job"]["cancelled"] == "a duplicate"
    visitor.act(f"/jobs/{waiting.id}/cancel", 409), visitor.act(f"/jobs/{deleted.id}/cancel", 409)
    visitor.act("/jobs/never/cancel", 404)


def test_a_schedule_can_be_run_disabled_and_enabled(desk, visitor):
    desk.job(cron="@yearly")
    assert desk.app.get(visitor.act("/cron/run", name="job")["id"]).state() == "ready"
    for verb, enabled in (("disable", False), ("enable", True)):
        visitor.act(f"/cron/{verb}", name="job")
        assert visitor.data("/cron")["schedules"][0]["enabled"] is enabled


def test_a_bound_that_is_left_out_stays_and_an_empty_one_goes_back_to_the_codes(desk, visitor):
    desk.job()
    for sent, expected in (({"min": 2, "max": 4}, (2, 4)), ({"min": None}, (None, 4))):
        visitor.act(f"/queues/{QUEUE}/bounds", **sent)
        bounds = visitor.data(f"/queues/{QUEUE}")["bounds"]
        assert (bounds["min"], bounds["max"]) == expected


def test_a_worker_is_listed_with_its_running_jobs(desk, visitor):
    handle, _ = desk.job().enqueue(), desk.claim()
    [worker] = visitor.data("/workers")["workers"]
    assert (worker["held"], [job["id"] for job in worker["jobs"]]) == (1, [handle.id])


def test_a_wide_workflow_is_drawn_as_a_few_nodes(desk, visitor):
    job, flow = desk.job(), desk.app.workflow()
    flow.add(desk.job(name="sum").prepare(), after=[flow.add(job.prepare(n)) for n in range(59)])
    flow.start()
    [first] = desk.claim(1)
    desk.finish(first, error=duly.Abort())
    shown = visitor.data(f"/flows/{flow.id}")
    assert [(node["job"], node["state"], node["after"]) for node in shown["nodes"]] == [
        ("job", "dead", []),
        ("sum", "blocked", [0]),
    ]
    assert [job["id"] for job in shown["held_by"]] == [first.job.id]
    visitor.act(f"/flows/{flow.id}/cancel"), visitor.act(f"/flows/{flow.id}/cancel", 409)
    assert flow.state() == "cancelled"


def test_a_corrupt_job_breaks_no_page(desk, visitor):
    desk.job()
    desk.store.apply(
        [Insert("bad", QUEUE, "job", b"\xff[", meta="{"), Insert("odd", QUEUE, "", b"5")]
    )
    every_page(visitor), desk.run(), desk.clock.advance(1)
    assert "bad" in every_page(visitor)["/dead"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/jobs?state=lost", 400),
        ("/jobs?after=[[0,%22q%22],[1e99,%22a%22]]", 400),
        ("/jobs?q=%00&queue=%00", 200),
        ("/jobs/%00", 404),
        ("/stats?since=1000d", 400),
        ("/stats?since=soon", 400),
        ("/queues/nope", 404),
        ("/queues/within_5_seconds?since=1s", 200),
        ("/flows/nope", 404),
        ("/dead/confirm?until=nan", 400),
    ],
)
def test_bad_input_gets_an_answer(local, visit, path, status):
    visitor = visit(duly.dashboard(local.app))
    assert [visitor.get(prefix + path).status_code for prefix in ("", "/api")] == [status] * 2


@pytest.mark.parametrize("bounds", [{"min": -1}, {"max": "x"}, {"min": 5, "max": 2}, {"max": 1e9}])
def test_bad_bounds_are_refused(local, visit, bounds):
    visit(duly.dashboard(local.app)).act(f"/queues/{QUEUE}/bounds", 400, **bounds)
    assert not local.store.records("autoscaler/")


def test_an_on_dead_jobs_page_links_to_the_job_that_died(desk, visitor):
    handler = desk.job(name="handler")
    died = desk.job(on_dead=handler).with_options(timeout="7m").enqueue()
    [death] = desk.finish(*desk.claim(), error=duly.Abort("gone"))
    assert f'href="/jobs/{died.id}"' in visitor.get(f"/jobs/{death.changes[1].id}").text
    assert "<dt>Time-out</dt><dd>7 min</dd>" in visitor.get(f"/jobs/{died.id}").text
