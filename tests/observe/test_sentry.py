"""What reaches Sentry from real workers, through the real SDK."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sentry_sdk

import duly
from duly.testing import Jobs
from tests.interop.test_django import bare, migrated_file, site, site_on  # noqa: F401
from tests.support.project import json_lines
from tests.support.waiting import wait_until

SECRET = "hunter2-correct-horse"

# Like the SDK's own transport, it sends from a thread, so an exit that doesn't flush loses events.
SDK = """
    import json, logging, threading, time
    from pathlib import Path
    import sentry_sdk
    from sentry_sdk.integrations.asyncio import AsyncioIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration
    from sentry_sdk.worker import BackgroundWorker

    class Capturing(sentry_sdk.Transport):
        worker = BackgroundWorker()

        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                self.worker.submit(lambda: self.send(event))

        def send(self, event):
            time.sleep(0.02)
            with Path("events").open("a") as file:
                file.write(json.dumps(event) + "\\n")

        def flush(self, timeout, callback=None):
            self.worker.flush(timeout, callback)

    def init(*integrations):
        sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Capturing, integrations=integrations,
                        auto_enabling_integrations=False, shutdown_timeout=20,
                        attach_stacktrace=True)
        sentry_sdk.set_tag("region", "north")

    def logs():
        return LoggingIntegration(event_level=logging.WARNING)

    app.use(duly.Sentry())
"""
AT_IMPORT = """
    if "shop:app" == os.environ.get("DULY_APP"):  # Not in the test's own process.
        init(logs())
"""
IN_HOOK = """
    @app.on("worker_start")
    async def start():
        init(logs(), AsyncioIntegration())
"""
BY_DEFAULT = """
    app.on("worker_start")(lambda: init())
"""
JOBS = """
    app.queue("fresh", within="5s", isolation="process", max_jobs=1)
    twice = duly.Retry(attempts=2, backoff=0.01)
    SHARED = OSError("one object")

    def act(how, password):
        run = duly.current()
        sentry_sdk.set_tag(f"mark-{run.id}", "yes")
        sentry_sdk.set_user({"id": run.id})
        sentry_sdk.add_breadcrumb(message=f"in {run.id} with {password}", data={"x": {password}})
        copy, api_token = [password], "-".join(["fetched", "later", "on"])
        if how == "logged":
            try:
                raise KeyError(password)
            except KeyError:
                logging.getLogger("shop").exception("it failed")
                raise
        if how == "snooze" and not is_open(run.id):
            (HERE / f"gate-{run.id}").touch()
            raise duly.Snooze(0.01)
        if how == "retry in":
            raise duly.RetryIn(0.01)
        if how == "shared":
            raise SHARED
        if how == "fail":
            raise ValueError(f"{copy} and {api_token} and {run.headers}")

    def plain(how: str, password: str, cvv: str = "") -> None:
        act(how, password)
        duly.current().sleep("nap", 0.01)

    async def inner(how, password):
        act(how, password)

    async def on_loop(how: str, password: str, cvv: str = "") -> None:
        await inner(how, password)
        await duly.current().asleep("nap", 0.01)

    def declare(function, name, **options):
        where = {} if "queue" in options else {"within": "5s"}
        return app.job(name=name, keep="1h", **{"retry": twice} | where | options)(function)

    every = [
        declare(plain, "thread"),
        declare(on_loop, "loop"),
        declare(plain, "slot", isolation="process"),
        declare(on_loop, "fresh", queue="fresh"),
    ]
"""


def events_after(project, worker, handles):
    for handle in handles:
        wait_until(lambda: handle.state() in ("done", "dead"), f"{handle} to end", 60)  # noqa: B023
    assert worker.stop() == 0
    assert not worker.lines("error tracker failed")
    return json_lines(project.folder / "events")


def of(events, handle):
    found = [it for it in events if it.get("tags", {}).get("duly.id") == handle.id]
    return sorted(found, key=lambda it: it["tags"]["duly.attempt"])


def verdicts(events, handle):
    names = "duly.cause", "duly.attempt", "duly.will_retry"
    return sorted(tuple(it["tags"][name] for name in names) for it in of(events, handle))


def raised(event):
    return event["exception"]["values"][-1]


@pytest.mark.parametrize(
    "init", [AT_IMPORT, IN_HOOK, BY_DEFAULT], ids=["import", "hook", "default"]
)
def test_each_exception_arrives_once_masked_and_with_only_its_own_scope(local, init):
    shop = local.deploy(SDK + init + JOBS)
    hows = "fail", "logged", "shared", "retry in", "snooze", "succeed"
    headers = {"authorization": "Bearer in-a-header-1234"}
    handles = {
        (job.name, how): job.with_options(headers=headers).enqueue(how, SECRET, cvv="q7z")
        for job in shop.every
        for how in hows
    }
    events = events_after(local, local.worker(), handles.values())

    both = [("error", "1", "true"), ("error", "2", "false")]
    for (job, how), handle in handles.items():
        expected = {"retry in": both[1:], "snooze": [], "succeed": []}.get(how, both)
        assert verdicts(events, handle) == expected, (job, how)
        for event in of(events, handle):
            kind = {"fail": "ValueError", "logged": "KeyError", "shared": "OSError"}
            assert raised(event)["type"] == kind.get(how, "RetryIn")
            assert raised(event)["stacktrace"]["frames"][-1]["function"] == "act"
            tags = event["tags"]
            assert (tags["duly.job"], tags["region"], event["transaction"]) == (job, "north", job)
            assert [it for it in tags if it.startswith("mark-")] == [f"mark-{handle.id}"]
            assert event["user"]["id"] == handle.id
            crumbs = [it["message"] for it in event["breadcrumbs"]["values"]]
            assert [it for it in crumbs if it != "it failed"] == [f"in {handle.id} with ***"]
            assert event["contexts"]["job"]["arguments"]["how"] == how
    assert [it for it in events if "duly.id" not in it["tags"] and it["level"] == "error"] == []
    for secret in SECRET, "q7z", "in-a-header", "fetched-later-on":
        assert secret not in json.dumps(events)


def test_failures_without_an_exception_arrive_once_by_job_and_cause(local):
    source = """
        def hang(password: str) -> None:
            time.sleep(3600)

        async def ahang(password: str) -> None:
            await asyncio.sleep(3600)

        def deaf(password: str) -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(3600)

        def crash(password: str) -> None:
            os._exit(3)

        def lazy(password: str):
            return map(str, [password])

        def unkept(password: str):
            return object()

        def changed(password: KIND) -> None: ...

        timed = [
            declare(ahang, "ahang", timeout=0.3, retry=once),
            declare(hang, "hang", timeout=0.3, retry=once, isolation="process"),
            declare(deaf, "deaf", timeout=0.3, retry=once, isolation="process"),
        ]
        crash = declare(crash, "crash", isolation="process")
        unusable = [declare(lazy, "lazy"), declare(unkept, "unkept")]
        changed = declare(changed, "changed")
    """.replace("\n    ", "\n")
    shop = local.deploy(SDK + IN_HOOK + JOBS + source.replace("KIND", "str"))
    timed, unusable = ([it.enqueue(SECRET) for it in jobs] for jobs in (shop.timed, shop.unusable))
    crash, changed = shop.crash.enqueue(SECRET), shop.changed.enqueue(SECRET)
    local.deploy(SDK + IN_HOOK + JOBS + source.replace("KIND", "int"))
    (worker := local.worker()).wait_for("job parked")
    events = events_after(local, worker, [*timed, *unusable, crash])

    for handle in timed:
        assert verdicts(events, handle) == [("timeout", "1", "false")]
    assert "ahang" in str(raised(of(events, timed[0])[0])["stacktrace"])
    for handle in unusable:
        assert verdicts(events, handle) == [("unusable result", "1", "false")]
    assert verdicts(events, crash) == [("crash", "1", it) for it in ("false", "true", "true")]
    assert verdicts(events, changed) == [("unreadable arguments", "1", "true")]
    for event in (it for it in events if it["level"] == "error"):
        tags = event["tags"]
        assert event["fingerprint"] == ["duly", tags["duly.job"], tags["duly.cause"]]
    assert SECRET not in json.dumps(events)


@pytest.mark.parametrize("how", ["crash", "timeout"])
def test_a_job_that_takes_its_child_down_is_reported_by_the_next(local, how):
    shop = local.deploy(
        SDK
        + BY_DEFAULT
        + """
    @app.job(within="5s", keep="1h", timeout=1, retry=once)
    def fatal(how: str) -> None:
        if how == "once" and is_open("main"):
            return duly.current().sleep("nap", 0.01)
        (HERE / "gate-main").touch()
        time.sleep(3600) if how == "timeout" else os._exit(3)
    """
    )
    worker, handles = local.worker(), []
    for each in ["once", "crash"] if how == "crash" else [how]:
        handles.append(handle := shop.fatal.enqueue(each))
        local.wait_state(handle, "done" if each == "once" else "dead")
    events = events_after(local, worker, handles)
    if how == "crash":
        assert verdicts(events, handles[0]) == [("crash", "1", "true")]
        assert verdicts(events, handle) == [("crash", "1", it) for it in ("false", "true", "true")]
    else:
        assert verdicts(events, handle) == [("timeout", "1", "false")]


def test_only_what_fails_an_attempt_is_a_jobs_error_and_other_error_lines_still_arrive(local):
    shop = local.deploy(
        SDK
        + IN_HOOK
        + """
    from contextlib import contextmanager

    class Forgiving(duly.Middleware):
        @contextmanager
        def run(self, run):
            try:
                yield
            except KeyError:
                pass

    app.use(Forgiving())
    app.use(duly.Sentry())

    @app.on("dead")
    def broken(event):
        sentry_sdk.capture_message(f"from a hook: {event.arguments}")
        raise RuntimeError("the hook broke")

    @app.job(within="5s", keep="1h")
    def forgiven(password: str) -> None:
        sentry_sdk.capture_message("from a job")
        raise KeyError

    @app.job(within="5s", retry=once)
    async def grouped() -> None:
        async def part():
            raise ValueError
        async with asyncio.TaskGroup() as group:
            group.create_task(part())

    @app.batch(within="1s", size=2, retry=once)
    def record(rows: list[dict[str, str]]) -> None:
        assert all(row["ok"] for row in rows), rows
    """
    )
    forgiven, grouped = shop.forgiven.enqueue(SECRET), shop.grouped.enqueue()
    good, bad = (shop.record.enqueue({"ok": ok, "password": SECRET + ok}) for ok in ("yes", ""))
    cancelled, handed_back = shop.gated_async.enqueue("a"), shop.gated_async.enqueue("b")
    worker = local.worker("--grace", "0.1")
    local.wait_for("start", count=2)
    cancelled.cancel()
    local.wait_for("interrupted", "a")
    wait_until(lambda: len(worker.lines("hook failed")) == 2, "the hooks to fail")
    events = events_after(local, worker, [forgiven, grouped, good, bad])

    assert not [it for each in (cancelled, handed_back, good) for it in of(events, each)]
    assert [it["message"] for it in of(events, forgiven)] == ["from a job"]
    assert verdicts(events, grouped) == verdicts(events, bad) == [("error", "1", "false")]
    lines = [it for it in events if it.get("logger") == "duly" and it["level"] == "error"]
    assert [it["message"] for it in lines] == ["hook failed: RuntimeError: the hook broke"] * 2
    assert SECRET not in json.dumps(events)


def test_djangos_integration_adds_no_second_event(site):  # noqa: F811
    site.append(
        "shop/jobs.py",
        "\n    import duly"
        + SDK
        + """
    from sentry_sdk.integrations.django import DjangoIntegration
    init(logs(), DjangoIntegration())

    @app.job(within="5s", retry=duly.Retry(attempts=1))
    async def missing() -> None:
        await Group.objects.aget(name="none")
    """,
    )
    site.append("shop/tasks.py", "\n@task\ndef failing():\n    raise ValueError('no good')\n")
    worker = site.worker()
    site.script("""
        for handle in jobs.missing.enqueue(), jobs.app.get(tasks.failing.enqueue().id):
            wait_until(lambda: handle.state() == "dead", "it to die", 60)
    """)
    worker.stop()
    events = [it for it in json_lines(site.folder / "events") if it["level"] == "error"]
    found = sorted((raised(it)["type"].split(".")[-1], it["tags"]["duly.attempt"]) for it in events)
    assert found == [("DoesNotExist", "1"), ("ValueError", "1"), ("ValueError", "2")]


def test_a_worker_says_so_if_the_sdk_was_never_set_up(local):
    shop = local.deploy(SDK + JOBS)
    worker = local.worker("--processes", "1")
    assert events_after(local, worker, [it.enqueue("fail", SECRET) for it in shop.every]) == []
    assert (
        len(worker.lines("nothing is sent to Sentry: sentry_sdk.init() has not been called")) == 1
    )


def test_a_drained_job_is_reported_as_in_a_worker(monkeypatch):
    events = []
    client = sentry_sdk.Client(
        before_send=lambda it, _: events.append(it), default_integrations=False
    )
    monkeypatch.setattr(sentry_sdk.get_global_scope(), "client", client)
    (app := duly.App()).use(duly.Sentry())

    @app.job(within="5s")
    async def fail(password: str) -> None:
        sentry_sdk.set_tag("mark", "yes")
        raise duly.Abort(password)

    with Jobs() as jobs:
        handle = fail.enqueue(SECRET)
        with pytest.raises(duly.Abort):
            jobs.drain()
    assert verdicts(events, handle) == [("error", "1", "false")]
    assert (raised(events[0])["value"], events[0]["tags"]["mark"]) == ("***", "yes")


def test_a_hook_inside_a_run_has_the_secrets_of_both_jobs_masked(monkeypatch):
    events = []
    client = sentry_sdk.Client(
        before_send=lambda it, _: events.append(it), default_integrations=False
    )
    monkeypatch.setattr(sentry_sdk.get_global_scope(), "client", client)
    (app := duly.App()).use(duly.Sentry())
    child = app.job(within="5s", name="child")(lambda password: None)

    @app.job(within="5s")
    def parent(password: str) -> None:
        child.enqueue(SECRET)

    @app.on("enqueued")
    def tell(event: duly.Event) -> None:
        if event.job == "child":
            sentry_sdk.capture_message(f"{event.arguments['password']} and the-parents-own")

    with Jobs() as jobs:
        jobs.run(parent.prepare("the-parents-own"))
    assert [it["message"] for it in events] == ["*** and ***"]


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentry_sdk", None)
    with pytest.raises(duly.Error, match=r"duly\[sentry\]"):
        duly.Sentry()


def test_the_sdks_own_transport_delivers_from_a_forked_slot(local):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        init = f"""
    if os.environ.get("DULY_APP") == "shop:app":
        sentry_sdk.init("http://key@127.0.0.1:{server.server_port}/1", shutdown_timeout=20,
                        auto_enabling_integrations=False, send_client_reports=False,
                        _experiments={{"transport_compression_level": 0}})
"""
        shop = local.deploy(SDK + init + JOBS)
        handles = [job.enqueue("fail", SECRET) for job in shop.every]
        events_after(local, worker := local.worker(), handles)
        server.shutdown()
    assert not worker.lines("each process slot imports the app, since it can't be forked")
    events = [json.loads(line) for body in bodies for line in body.splitlines()]
    assert [len(of(events, it)) for it in handles] == [2] * 4
