"""A secret that a job has only from a step, a signal or a child is masked like an argument's."""

import json

import pytest

import duly
from duly.model.secrets import saved
from tests.observe.test_sentry import AT_IMPORT, SDK
from tests.support.project import json_lines
from tests.support.waiting import wait_until

JOBS = """
    from pydantic import SecretStr

    def made(word):
        return "-".join(["ses" + "ame", word])

    def typed() -> SecretStr:
        return SecretStr(made("typed"))

    @app.job(within="5s")
    def child() -> dict[str, str]:
        return {"password": made("child")}

    def quote(run, *found):
        words = " ".join(found)
        logging.getLogger("shop").warning("using %s", words)
        with duly.log_context(using=words):
            run.progress(1, 2, f"using {words}")
            logging.getLogger("shop").warning("bound")
        return words

    def plain():
        run = duly.current()
        words = quote(
            run,
            run.step("log in", lambda: {"api_key": made("step")})["api_key"],
            run.step("token", made, "named"),
            run.step("fetch", typed).get_secret_value(),
            run.gather("children", [child.prepare()])[0]["password"],
            run.receive("card")["cvv"],
        )
        run.step(f"use {words}", int)
        run.receive(f"go {made('child')}")
        raise ValueError(f"refused {words}")

    async def awaiting():
        run = duly.current()
        words = quote(
            run,
            (await run.astep("log in", lambda: {"api_key": made("step")}))["api_key"],
            await run.astep("token", made, "named"),
            (await run.astep("fetch", typed)).get_secret_value(),
            (await run.agather("children", [child.prepare()]))[0]["password"],
            (await run.areceive("card"))["cvv"],
        )
        await run.astep(f"use {words}", int)
        await run.areceive(f"go {made('child')}")
        raise ValueError(f"refused {words}")

    @app.job(within="5s")
    def mourn():
        note("mourned", duly.current().dead_job.error)

    @app.on("dead")
    def dead(event):
        note("hook", event.error)
        logging.getLogger("shop").warning("it raised %s", event.exception)
        raise event.exception

    options = {"within": "5s", "retry": once, "on_dead": mourn}
    leaky = {
        "thread": app.job(**options)(plain),
        "loop": app.job(**options)(awaiting),
        "process": app.job(**options, name="isolated", isolation="process")(plain),
    }
"""
REFUSED = "ValueError: refused *** *** *** *** ***"


@pytest.mark.parametrize("place", ["thread", "loop", "process"])
def test_it_reaches_no_log_page_hook_or_tracker(local, place):
    shop = local.deploy(SDK + AT_IMPORT + JOBS)
    worker = local.worker()
    handle = shop.leaky[place].enqueue()
    handle.send("card", {"cvv": "sesame-signal"})
    wait_until(lambda: "/go " in local.store.job(handle.id).lane, "it to wait for its last signal")
    listed = json.dumps(local.json("jobs", "list"))
    shown = {"waiting": listed + json.dumps(local.json("status"))}
    shown["blocked"] = json.dumps(local.json("jobs", "show", handle.id))
    handle.send("go sesame-child")
    wait_until(lambda: local.events("mourned") and worker.lines("hook failed"), "it to be dead")
    shown["error"] = local.meta(handle).error
    shown["told"] = json.dumps(local.events("mourned") + local.events("hook"))
    shown["details"] = json.dumps(local.json("jobs", "show", handle.id))
    assert worker.stop() == 0
    shown["log"] = json.dumps(worker.lines())
    shown["sentry"] = json.dumps(json_lines(local.folder / "events"))
    assert not [where for where, text in shown.items() if "sesame" in text]
    assert "the signal 'go ***'" in listed
    assert (shown["error"], shown["told"].count(REFUSED)) == (REFUSED, 2)
    assert all("using *** ***" in shown[it] for it in ("log", "sentry"))


def test_history_keeps_none_in_the_name_of_a_step(desk, runner):
    def job():
        run = duly.current()
        run.step(f"use {run.step('token', lambda: 'open-sesame')}", int)

    handle = desk.job(job).enqueue()
    assert runner.drain() == ["done"]
    kept = repr(desk.store.history.read([handle.id]))
    assert "use ***" in kept
    assert "sesame" not in kept


def test_a_message_of_progress_is_masked_before_it_is_stored(desk, runner):
    def job():
        run = duly.current()
        run.progress(1, 2, f"using {run.step('token', lambda: 'open-sesame')}")

    desk.job(job).enqueue()
    [task] = desk.claim(1)
    runner.execute(task)
    assert task.control.progress.message == "using ***"


def test_a_result_that_passes_the_screening_is_not_searched(desk, runner, monkeypatch):
    def job():
        run = duly.current()
        run.step("order", lambda: {"id": 12345, "state": "paid"})
        raise ValueError("12345 is paid")

    searched = []
    monkeypatch.setattr(saved, "secrets_in", lambda data, *_: searched.append(data) or ())
    handle = desk.job(job).enqueue()
    runner.once()
    assert runner.error_of(handle) == "ValueError: 12345 is paid"
    assert not any(b"paid" in it for it in searched)


def test_a_secret_in_the_inputs_of_a_workflow_step_is_masked_too(local):
    shop = local.deploy("""
        @app.job(within="5s")
        def log_in():
            return {"password": "open-" + "sesame"}

        @app.job(within="5s", retry=once)
        def use():
            raise ValueError(duly.current().inputs[0]["password"])
    """)
    flow = shop.app.workflow("both")
    flow.add(shop.use.prepare(), after=[flow.add(shop.log_in.prepare())])
    flow.start()
    worker = local.worker()
    worker.wait_for("job dead")
    assert worker.lines("job dead")[0]["error"] == "ValueError: ***"
