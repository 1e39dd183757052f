"""Options for one call: its queue, its time-out and its headers."""

from contextlib import contextmanager

import pytest

import duly
from duly.admin.dead_letters.actions import retry_dead
from duly.features.limits.lanes import Lane
from duly.model.jobs import meta_of

FAST, SLOW = "within_5_seconds", "within_1_hour"


def test_a_call_goes_to_the_queue_that_it_chooses(desk):
    job = desk.job(within="1h")
    desk.app.queue("media", within="5m")
    desk.app.queue(within="5s")
    job.with_options(within="5 seconds").enqueue("fast")
    job.with_options(queue="media").enqueue("named")
    job.with_options(queue="media").with_options(within="1h").enqueue("own")
    job.enqueue("plain")
    queues = {task.run.arguments["key"]: task.run.queue for task in desk.claim()}
    assert queues == {"fast": FAST, "named": "media", "own": SLOW, "plain": SLOW}


def test_it_keeps_its_queue_time_out_and_headers_through_a_retry_and_the_dead_letters(desk):
    job = desk.job(within="1h", retry=duly.Retry(attempts=2, backoff=1))
    desk.app.queue(within="5s")
    handle = job.with_options(within="5s", timeout="10m", headers={"source": "api"}).enqueue()
    for is_dead in (False, True, False):
        [task] = desk.claim(after=2)
        seen = task.run.queue, task.definition.timeout, task.run.headers
        assert seen == (FAST, 600, {"source": "api"})
        desk.finish(task, error=OSError())
        if is_dead:
            assert retry_dead(desk.store, desk.store.read([handle.id])) == 1


def test_a_workflows_steps_take_them_too(desk):
    job = desk.job(within="1h")
    desk.app.queue(within="5s")
    flow = desk.app.workflow()
    flow.add(job.with_options(within="5s", timeout=3, headers={"a": "b"}).prepare())
    flow.start()
    [task] = desk.claim()
    assert (task.run.queue, task.definition.timeout, task.run.headers) == (FAST, 3, {"a": "b"})


def test_headers_add_up_and_middleware_sees_them(desk):
    class Adds(duly.Middleware):
        @contextmanager
        def enqueue(self, outgoing):
            outgoing.headers["saw"] = outgoing.headers["b"]
            yield

    desk.app.use(Adds())
    first = desk.job().with_options(headers={"a": "1", "b": "1"})
    with duly.log_context(request="r"):
        handle = first.with_options(headers={"b": "2"}).enqueue()
    headers = meta_of(desk.store.job(handle.id)).headers
    assert headers == {"a": "1", "b": "2", "saw": "2", "log.request": "r"}
    assert meta_of(desk.store.job(first.enqueue().id)).headers["saw"] == "1"


def test_a_limit_holds_across_queues_and_the_urgent_call_goes_first(desk):
    job = desk.job(within="1h", limits=duly.Concurrency(1))
    desk.app.queue(within="5s")
    for key in "abc":
        job.enqueue(key)
    [running] = desk.claim()
    job.with_options(within="5s").enqueue("urgent")
    assert desk.claim(after=1) == []
    desk.finish(running)
    assert desk.drain() == ["urgent", "b", "c"]
    assert not desk.leftovers()


def test_a_lanes_name_gives_back_its_parts():
    for queue in ("", "media"):
        lane = Lane(-3, "tenant", ("", "digest"), "a job,@with odd marks", queue)
        assert Lane.named(lane.name) == lane


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"countdown": 5}, r"no option countdown=\. Did you mean delay=\? .*within, queue, head"),
        ({"prioirty": 5}, "Did you mean priority="),
        ({"zzz": 5}, r"no option zzz=\. Its options are"),
        ({"queue": "medai"}, r"no worker would serve\. Did you mean 'media'\? .*app\.queue"),
        ({"queue": ["media"]}, "no worker would serve"),
        ({"within": "7s"}, r"no queue with that target.* declare app\.queue\(within='7s'\)"),
        ({"within": "5s", "queue": "media"}, "only one"),
        ({"within": "soon"}, "not a duration"),
        ({"timeout": 0}, "too short"),
        ({"headers": {"user": 7}}, "strings to strings"),
        ({"headers": {"file": "\udcff"}}, "strings to strings"),
        ({"headers": ["a"]}, "strings to strings"),
        ({"headers": {"a": "x" * 20_000}}, "16,384"),
    ],
)
def test_a_bad_option_names_the_way_out(options, message):
    app = duly.App("sqlite:///unused.db")
    app.queue("media")
    job = app.job(within="5s", name="job")(lambda: None)
    with pytest.raises(duly.InvalidArguments, match=message):
        job.with_options(**options)
    assert "within_7_seconds" not in app._core.catalog.queues


def test_a_jobs_unknown_option_names_those_that_exist():
    with pytest.raises(duly.InvalidJob, match=r"max_retries=\. Did you mean retry=\? .*on_dead"):
        duly.App("sqlite:///unused.db").job(within="5s", max_retries=3)


@pytest.mark.parametrize("options", [{"queue": "media"}, {"timeout": 5}])
def test_calls_that_share_a_run_cannot_choose_how_it_goes(options):
    app = duly.App("sqlite:///unused.db")
    app.queue("media")

    @app.batch(within="5s", size=5)
    def batched(items: list[int]): ...

    @app.job(within="5s", debounce=duly.Debounce("1s"))
    def debounced(): ...

    for job in (batched, debounced):
        with pytest.raises(duly.InvalidArguments, match=f"can't take .*{min(options)}="):
            job.with_options(**options)


@pytest.mark.parametrize("kind", ["thread", "coroutine", "process"])
def test_a_worker_enforces_the_calls_time_out_whether_shorter_or_longer(local, kind):
    shop = local.deploy(
        f"""
        options = dict(retry=once, keep=60, isolation="process" if {kind == "process"} else None)

        def plain(seconds: float) -> None:
            until = time.monotonic() + seconds
            while time.monotonic() < until and not duly.current().stopping:
                time.sleep(0.02)

        async def coroutine(seconds: float) -> None:
            await asyncio.sleep(seconds)

        body = coroutine if {kind == "coroutine"} else plain
        roomy = app.job(within="5s", name="roomy", **options)(body)
        tight = app.job(within="5s", name="tight", timeout=0.1, **options)(body)
        """
    )
    cut = shop.roomy.with_options(timeout=0.2).enqueue(600)
    extended = shop.tight.with_options(timeout="5m").enqueue(0.4)
    local.worker()
    assert extended.result(60) is None
    with pytest.raises(duly.JobFailed, match="ran for over 200 ms"):
        cut.result(60)


def test_a_call_gets_a_process_if_either_queue_gives_one(local):
    shop = local.deploy(
        """
        import threading
        app.queue("fresh", within="5s", isolation="process", max_jobs=1)

        def where() -> tuple[bool, int]:
            return threading.current_thread() is threading.main_thread(), os.getpid()

        shared = app.job(within="5s", name="shared", keep=60)(where)
        apart = app.job(queue="fresh", name="apart", keep=60)(where)
        """
    )
    local.worker()
    assert not shop.shared.enqueue().result(60)[0]
    calls = [shop.shared.with_options(queue="fresh"), shop.apart.with_options(within="5s")]
    places = [call.enqueue().result(60) for call in calls * 2]
    assert all(is_main for is_main, _ in places)
    assert len({pid for _, pid in places}) == 4


@pytest.mark.slow
def test_a_call_goes_by_the_broker_of_the_queue_that_it_chooses(brokered):
    shop = brokered.deploy('app.queue("stored", within="5s")')
    moved = shop.quick.with_options(queue="stored").enqueue("stored")
    sent = shop.quick.with_options(within="5m", headers={"a": "b"}).enqueue("sent")
    assert [job.id for job in brokered.store.read([moved.id, sent.id])] == [moved.id]
    brokered.worker()
    brokered.wait_for("end", count=2)


def test_a_time_out_that_would_come_before_the_soft_one_is_refused():
    job = duly.App("sqlite:///unused.db").job(within="5s", name="job", soft_timeout="1m")(lambda: 1)
    job.with_options(timeout="2m")
    with pytest.raises(duly.InvalidArguments, match="no time to clean up"):
        job.with_options(timeout="1m")


def test_the_command_line_takes_them_and_shows_them(local):
    options = "--queue", "within_5_minutes", "--timeout", "7m", "--header", "tenant=a=b"
    made = local.json("enqueue", "shop.quick", *options)
    shown = local.json("jobs", "show", made["id"])
    assert made["queue"] == shown["queue"] == "within_5_minutes"
    assert (shown["timeout"], shown["headers"]) == (420, {"tenant": "a=b"})
    said = local.refusal("enqueue", "shop.quick", "--header", "hunter2")
    assert "NAME=VALUE" in said
    assert "hunter2" not in said


def test_a_calls_soft_time_out_outlasts_the_dead_letters(desk):
    job = desk.job(soft_timeout="1m", retry=duly.Retry(attempts=1))
    handle = job.with_options(soft_timeout="5s").enqueue()
    desk.finish(*desk.claim(), error=OSError())
    assert retry_dead(desk.store, desk.store.read([handle.id])) == 1
    [task] = desk.claim()
    assert task.definition.soft_timeout == 5
