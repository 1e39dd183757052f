from contextlib import asynccontextmanager, contextmanager

import pytest

import duly
from duly.admin import cron
from duly.model.jobs import meta_of


class Noting(duly.Middleware):
    def __init__(self, before=lambda outgoing: None, after=lambda outgoing: None):
        self.before, self.after, self.seen, self.ends = before, after, [], []

    @contextmanager
    def enqueue(self, outgoing):
        self.seen.append(outgoing)
        outgoing.headers["tenant"] = "acme"
        self.before(outgoing)
        try:
            yield
        except BaseException as error:
            self.ends.append(str(error))
            raise
        self.ends.append("stored")
        self.after(outgoing)


def declare(desk, middleware=None, **options):
    if middleware:
        desk.app.use(middleware)
    job = desk.job(cron=duly.Cron("* * * * *", args=("tick",), **options))
    desk.run_tasks()
    return job


def errors(caplog):
    return [(it.message, it.fields["error"]) for it in caplog.records if it.levelname == "ERROR"]


def refuse(outgoing):
    if outgoing.job == "job":
        raise PermissionError("closed")


def test_headers_from_middleware_reach_a_tick_and_a_run_now(desk):
    declare(desk, middleware := Noting())
    desk.run_tasks(60), cron.run_now(desk.core, "job")
    jobs = [task.job for task in desk.claim()]
    assert [meta_of(job).headers for job in jobs] == [{"tenant": "acme"}] * 2
    assert [(it.id, it.args) for it in middleware.seen] == [(job.id, ("tick",)) for job in jobs]


def test_async_middleware_sees_a_tick(desk):
    class Async(duly.Middleware):
        @asynccontextmanager
        async def aenqueue(self, outgoing):
            outgoing.headers["tenant"] = "acme"
            yield

    declare(desk, Async())
    assert [meta_of(it.job).headers for it in desk.claim(after=60)] == [{"tenant": "acme"}]


@pytest.mark.parametrize("has_the_job", [True, False])
def test_a_stored_schedule_keeps_its_options_and_passes_through_middleware(desk, has_the_job):
    job, ticker = desk.job(), desk if has_the_job else desk.another()
    ticker.app.use(middleware := Noting())
    desk.app.queue(within="5m")
    chosen = job.with_options(within="5m", headers={"from": "eu"}, timeout="7s", priority=3)
    desk.app.schedule("eu", chosen.prepare("tick"), duly.Every("1m"))
    assert list(ticker.scheduler.upcoming(desk.clock())) == ["within_5_minutes"]
    ticker.run_tasks(60)
    [outgoing] = middleware.seen
    stored = desk.store.job(outgoing.id)
    assert (outgoing.kwargs["key"], stored.queue) == ("tick", "within_5_minutes")
    assert meta_of(stored).headers == {"from": "eu", "tenant": "acme"}
    assert (meta_of(stored).timeout, stored.priority) == (7, 3)


def test_only_a_chosen_queue_outlasts_a_deploy_that_moves_the_job(desk):
    job, deployed = desk.job(), desk.another()
    desk.app.queue(within="5m")
    desk.app.schedule("follows", job.prepare("a"), "* * * * *")
    desk.app.schedule("stays", job.with_options(within="5m").prepare("b"), "* * * * *")
    deployed.job(within="1h"), deployed.run_tasks(60)
    assert set(desk.store.stats().queues) == {"within_1_hour", "within_5_minutes"}


def test_only_one_of_the_processes_that_race_for_a_tick_shows_it_to_middleware(desk):
    declare(other := desk.another(), loser := Noting())
    declare(desk, winner := Noting(before=lambda _: other.run_tasks()))
    assert desk.run(after=60) + other.run(after=1) == ["tick"]
    assert (winner.ends, loser.seen, desk.leftovers(after=3)) == (["stored"], [], [])


def test_a_tick_is_taken_from_a_process_that_stalls_whose_middleware_is_then_told(desk, caplog):
    declare(other := desk.another(), winner := Noting(), catch_up=0)
    declare(desk, stalled := Noting(before=lambda _: other.run_tasks(3.5)), catch_up=0)
    assert desk.run(after=60) == ["tick"]
    assert (winner.ends, errors(caplog)) == (["stored"], [])
    assert ["was not stored" in it for it in stalled.ends] == [True]


def test_a_refused_tick_is_logged_and_tried_ever_less_often_and_holds_up_no_other(desk, caplog):
    desk.job(name="other", cron=duly.Cron("* * * * *", args=("other",)))
    declare(desk, middleware := Noting(before=refuse))
    assert desk.run(after=60) + [key for _ in range(20) for key in desk.run(after=1)] == ["other"]
    assert errors(caplog) == [("tick refused by middleware", "PermissionError: closed")] * 6
    middleware.before = lambda _: None
    assert desk.run(after=12) == ["tick"]


def test_a_refused_tick_is_dropped_without_catch_up(desk):
    declare(desk, middleware := Noting(before=refuse), catch_up=0)
    assert desk.run(after=60) == []
    middleware.before = lambda _: None
    assert (desk.run(after=6), desk.run(after=54)) == ([], ["tick"])


def test_a_refused_run_now_says_why_and_keeps_secrets(desk, caplog):
    def quote(outgoing):
        raise ValueError(f"no to {outgoing.kwargs['password']}")

    desk.app.use(Noting(before=quote))
    desk.app.schedule("eu", desk.job(lambda password: None).prepare("hunter2-long"), "@daily")
    with pytest.raises(duly.Error, match="not enqueued, as middleware raised ValueError") as raised:
        cron.run_now(desk.core, "eu")
    assert "hunter2" not in f"{raised.value} {[it.fields for it in caplog.records]}"
    assert desk.run() == []


def test_middleware_that_fails_after_the_write_neither_loses_nor_repeats_the_tick(desk, caplog):
    declare(desk, Noting(after=refuse), overlap=True)
    assert (desk.run(after=60), desk.run(after=10)) == (["tick"], [])
    assert errors(caplog) == [("enqueue middleware failed", "PermissionError: closed")]


@pytest.mark.parametrize("rule", [{"unique": True}, {"debounce": duly.Debounce("10m")}])
def test_the_enqueued_hook_hears_of_each_stored_tick_but_of_no_duplicate(desk, rule):
    heard = []
    desk.app.on("enqueued")(heard.append)
    desk.app.use(Noting())
    desk.job(cron=duly.Cron("* * * * *", args=("tick",), overlap=True), **rule)
    desk.job(name="other", cron=duly.Cron("@daily", args=("other",)))
    desk.run_tasks(), desk.run_tasks(60), desk.run_tasks(60)
    cron.run_now(desk.core, "job"), cron.run_now(desk.core, "other")
    found = [(it.arguments["key"], it.headers) for it in heard]
    assert found == [("tick", {"tenant": "acme"}), ("other", {"tenant": "acme"})]


def test_the_thread_that_makes_ticks_is_cleaned_up_after_middleware(desk):
    declare(desk, middleware := Noting(before=refuse))
    desk.core.after_hooks.append(lambda: middleware.ends.append("cleaned"))
    desk.run_tasks(60)
    assert middleware.ends == ["cleaned"]


@pytest.mark.slow
def test_of_several_workers_one_shows_each_tick_to_middleware_and_hooks(local):
    local.deploy("""
        import contextlib

        class Stamp(duly.Middleware):
            @contextlib.contextmanager
            def enqueue(self, outgoing):
                outgoing.headers["stamp"] = outgoing.id
                note("seen", outgoing.id)
                yield

        app.use(Stamp())
        app.on("enqueued")(lambda event: note("enqueued", event.id))

        @app.job(within="5s", cron=duly.Every("1s", overlap=True))
        def tick() -> None:
            note("tick", duly.current().headers["stamp"])
    """)
    local.workers(3)
    local.wait_for("tick", count=len(local.events("tick")) + 4)
    ran = local.keys("tick")
    for job_id in ran:
        local.wait_for("enqueued", job_id)
    seen = local.keys("seen")
    assert seen[: max(map(seen.index, ran)) + 1] == sorted(ran, key=seen.index)


@pytest.mark.parametrize("has_the_job", [True, False])
def test_a_stored_schedule_keeps_both_time_outs(desk, has_the_job):
    job, ticker = desk.job(soft_timeout="1m"), desk if has_the_job else desk.another()
    call = job.with_options(timeout="7s", soft_timeout="5s").prepare("tick")
    desk.app.schedule("short", call, duly.Every("1m"))
    ticker.run_tasks(60)
    [task] = desk.claim()
    assert (task.definition.timeout, task.definition.soft_timeout) == (7, 5)
