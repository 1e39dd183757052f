"""A job's page says what is so, in a browser."""

import re

import pytest
from playwright.sync_api import expect

import duly
from duly.model.changes import Put
from duly.model.keys import PAUSED, PROGRESS
from tests.support.browser import assert_fits, press

JOBS = """
    import logging

    @app.job(within="5s", retry=duly.Retry(attempts=2, backoff=0.5))
    def receipt(ride: int, document: str = "", failures: int = 9) -> None:
        begin(str(ride))
        logging.getLogger("shop").warning("asking <b>the bank</b> about %s", ride)
        time.sleep(0.3)
        note("end", str(ride))
        if duly.current().attempt <= failures:
            raise OSError(f"HTTP 503 for ride {ride}")

    @app.job(within="5s")
    def count() -> None:
        duly.current().progress(65, 70)
        gated("count")
"""


def seconds(text):
    number, unit = text.split()
    return float(number) / (1000 if unit == "ms" else 1)


def test_a_page_follows_its_job_to_the_end(local, browse):
    handle = local.deploy(JOBS).count.enqueue()
    local.worker()
    page = browse(local)
    page.goto(f"jobs/{handle.id}")
    main, state = page.locator("main"), page.locator("h1 .pill")
    expect(main).to_contain_text("65 of 70")
    expect(state).to_have_text("running")
    local.open_gate()
    expect(state).to_have_text("done")
    expect(main).not_to_contain_text("65 of 70")
    expect(main).to_contain_text("its result was not kept, since the job has no keep=")
    expect(main).to_contain_text("History reaches back")
    expect(main.get_by_role("button")).to_have_count(0)


@pytest.mark.slow
def test_the_timeline_agrees_with_the_jobs_own_notes(local, browse):
    handle = local.deploy(JOBS).receipt.enqueue(123, failures=1)
    worker = local.worker().wait_for("worker started")["worker"]
    local.wait_state(handle, "done")
    page = browse(local)
    page.goto(f"jobs/{handle.id}")
    steps = page.get_by_role("list", name="Timeline").get_by_role("listitem")
    expect(steps).to_contain_text(
        ["Enqueued by the application", "Attempt 1 failed", "Attempt 2 done", "Done"]
    )
    runs = zip(local.events("start"), local.events("end"), strict=True)
    for number, (start, end) in enumerate(runs, 1):
        step = steps.nth(number)
        ran, on = re.search(r"ran (.+?), on (\S+)", step.inner_text()).groups()
        began = step.locator("time").first.evaluate("it => Date.parse(it.dateTime) / 1000")
        # A worker's clock runs from the claim to the outcome, which is a little longer.
        assert end["at"] - start["at"] - 0.06 <= seconds(ran) < end["at"] - start["at"] + 5
        assert start["at"] - 5 < began <= start["at"]
        assert on.startswith(worker)
    steps.nth(1).get_by_text("End of its log, 1 line").click()
    expect(steps.nth(1).get_by_text("asking <b>the bank</b> about 123")).to_be_visible()
    assert_fits(page)


@pytest.mark.slow
def test_a_large_argument_folds_away_below_the_error(local, browse):
    handle = local.deploy(JOBS).receipt.enqueue(123, "lorem " * 85_000)
    local.worker()
    local.wait_state(handle, "dead")
    page = browse(local, viewport={"width": 1280, "height": 720})
    page.goto(f"jobs/{handle.id}")
    expect(page.get_by_role("heading", name="HTTP 503 for ride 123")).to_be_in_viewport()
    assert page.evaluate("document.body.scrollHeight") < 2000
    page.get_by_text("ride=123").click()
    assert page.evaluate("document.body.scrollHeight") > 2000
    expect(page.locator("main")).to_contain_text("cut short here")
    delete = page.get_by_role("link", name="Delete", exact=True)
    expect(delete).to_have_attribute("href", f"/dead/confirm?id={handle.id}&fate=delete")
    assert_fits(page)


@pytest.mark.slow
def test_a_cancelled_job_is_no_longer_due(local, browse):
    handle = local.shop.quick.with_options(delay="2h").enqueue()
    page = browse(local)
    page.goto(f"jobs/{handle.id}")
    expect(page.locator("main")).to_contain_text(re.compile(r"Due\s*in 120 min"))
    press(page, "Cancel", "Cancelled: shop.quick")
    expect(page.locator("main")).to_contain_text("Cancelled: cancelled from the dashboard")
    expect(page.locator("main")).not_to_contain_text("Due")


def test_progress_that_outlives_its_run_is_not_shown(desk, visitor):
    handle, _ = desk.job().enqueue(), desk.run(error=duly.Abort())
    desk.store.apply([Put(PROGRESS + handle.id, '{"done": 65, "total": 70}')])
    assert visitor.data(f"/jobs/{handle.id}")["job"]["progress"] is None


def test_cancel_and_run_now_say_what_happened(desk, visitor):
    def act(handle, verb, status=200):
        answer = visitor.act(f"/jobs/{handle.id}/{verb}", status)
        return answer.get("message") or answer["error"]

    job = desk.job(limits=[duly.Concurrency(1)])
    running, _ = job.enqueue(), desk.claim()
    assert "but it still waits for" in act(job.with_options(delay="1d").enqueue(), "run")
    assert "It is running." in act(running, "run", 409)
    assert act(running, "cancel").startswith("Told to stop")
    plain = desk.job(name="plain", within="5m").with_options(delay="1d")
    done, stale = plain.enqueue(), plain.with_options(expires=1).enqueue()
    assert act(done, "run") == "The job is due now."
    desk.run(after=2)
    assert "It is done." in act(done, "cancel", 409)
    assert "has expired" in act(stale, "run")
    desk.store.apply([Put(PAUSED + "within_5_minutes", "")])
    assert "is paused" in act(plain.enqueue(), "run")
    assert "History reaches back" in visitor.get("/api/jobs/never").json()["error"]


LASTING = """
    @app.job(within="5s")
    def render(page: int) -> str:
        return f"{page}.png"

    @app.job(within="5s")
    def fulfil() -> None:
        run = duly.current()
        run.step("charge", lambda: {"id": "ch_" + "3Nf" * 40, "cents": 1250})
        run.gather("pages", [render.prepare(n) for n in range(30)])
        for _ in run.iterate("notify", lambda last: [] if last else [7, 8, 9]):
            pass
        run.receive("approval", bool, timeout="1d")
"""


@pytest.mark.slow
def test_a_waiting_job_is_approved_from_its_page(local, browse, complaints):
    handle = local.deploy(LASTING).fulfil.enqueue()
    handle.send("note", {"from": "<b>Ann</b>"})
    local.worker()
    page = browse(local)
    page.goto(f"jobs/{handle.id}")
    value = page.get_by_label("Value, of type bool")
    value.fill("yes")
    press(page, "Send", "true or false")
    assert "400" in complaints.pop()
    assert_fits(page)
    value.fill("true")
    press(page, "Send", "which the job was waiting for")
    expect(page.locator("h1 .pill")).to_have_text("done")
    steps = page.get_by_role("list", name="Steps").get_by_role("listitem")
    expect(steps).to_contain_text(["charge", "pages", "notify", "approval"])
