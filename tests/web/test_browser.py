"""Real Chromium, a real `duly web` and real workers."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_fits, go, press
from tests.support.waiting import wait_until

SECTIONS = [
    "Statistics",
    "Jobs",
    "Dead letters",
    "Workers",
    "Cron",
    "Limits",
    "Workflows",
    "Overview",
]
MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(1)</script>"
APP = f"""
    @app.job(within="5s", name={MARKUP!r}, keep="1h", retry=once,
             cron=duly.Cron("@yearly", args=("",)),
             limits=[duly.Concurrency(3, name={MARKUP!r})])
    def marked(text: str, fails: bool = False, waits: bool = False) -> str:
        duly.current().progress(1, 4, text)
        note("marked")
        if waits:
            pass_gate("never")
        if fails:
            raise ValueError(text)
        return text
"""


@pytest.fixture
def page(local, browse):
    local.deploy(APP)
    return browse(local)


@pytest.mark.slow
def test_the_link_signs_a_browser_in_and_leaves_no_token_behind(local, page):
    link, referrers = local.running[0].wait_for("dashboard")["url"], []
    url, _, token = link.partition("?token=")
    other = page.context.browser.new_page()
    other.on("request", lambda sent: referrers.append(sent.headers.get("referer", "")))
    other.goto(url)
    expect(other.locator("body")).to_contain_text("needs its token")
    other.goto(link)
    assert (other.url, other.evaluate("document.cookie")) == (url, "")
    press(other, "Pause", "Paused")
    assert token not in other.content() + "".join(referrers)
    other.context.clear_cookies(), other.mouse.move(0, 0)
    expect(other.locator("#live")).to_have_text("Signed out")


def test_every_page_shows_markup_as_text_and_fits_a_phone(local, page):
    marked, flow = local.shop.marked, local.app.workflow(MARKUP)
    flow.add(marked.prepare(MARKUP), after=flow.add(marked.prepare(MARKUP, fails=True)))
    done, running = marked.enqueue(MARKUP), marked.enqueue(MARKUP, waits=True)
    flow.start(), local.worker(), done.result("30s")
    wait_until(lambda: flow.held_by() and running.progress(), "the jobs to settle")

    def check():
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script").count() == 0
        assert_fits(page)

    for section in SECTIONS:
        go(page, section), check()
    for path in (
        f"/flows/{flow.id}",
        *(f"/jobs/{job.id}" for job in (done, running, *flow.steps())),
    ):
        page.goto(path), check()


def test_the_overview_is_live_and_can_be_used_by_keyboard_in_the_dark(local, page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    for section in SECTIONS:
        go(page, section)
        expect(page).to_have_title(re.compile(section))
    local.shop.bulk.enqueue()
    expect(page.get_by_role("heading", level=1)).to_have_text("1 queue needs attention")
    expect(page.locator("main")).to_contain_text("No workers serve it")

    page.reload()
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("Paused within_5_minutes")
    assert local.queue("within_5_minutes").paused
    press(page, "Resume", "Resumed")
    assert not local.queue("within_5_minutes").paused
    page.get_by_role("button", name="Live").click()
    expect(page.locator("#live")).to_have_text("Paused")


@pytest.mark.slow
def test_editing_bounds_moves_the_autoscaler_and_its_reason_is_shown(local, page):
    local.start("autoscale", "--tick", 0.3)
    go(page, "within_5_minutes"), go(page, "Week")
    page.get_by_label("Fewest workers").fill("1")
    press(page, "Save", "Saved")
    page.mouse.move(0, 0)
    expect(page.get_by_role("cell", name="0 → 1")).to_be_visible()
    expect(page.locator(".panel")).to_have_count(3)
    page.get_by_label("Fewest workers").fill("")
    press(page, "Save", "Saved")
    wait_until(lambda: not local.store.records("autoscaler/override/"), "the code's bounds")


@pytest.mark.slow
def test_finding_a_job_and_running_or_cancelling_it(local, page):
    later = local.shop.add.with_options(delay="1d")
    soon, never = later.enqueue(1, 2), later.enqueue(3, 4)
    local.worker()
    for search, button, notice in (
        ("a=1", "Run now", "due now"),
        (never.id, "Cancel", "Cancelled"),
    ):
        go(page, "Jobs")
        page.get_by_role("searchbox").fill(search)
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_count(1)
        go(page, "shop.add"), press(page, button, notice)
    assert (soon.result("30s"), never.state()) == (3, "cancelled")


@pytest.mark.slow
def test_schedules_and_workflows(local, page):
    local.worker()
    go(page, "Cron")
    press(page, "Run now", "Enqueued"), local.wait_for("marked")
    press(page, "Disable", "Disabled"), press(page, "Enable", "Enabled")

    flow = local.app.workflow("checkout")
    failing = flow.add(local.shop.fail.prepare("a"))
    flow.add(local.shop.gated.prepare("b", "never"), after=failing)
    flow.start(), local.wait_state(failing, "dead"), local.open_gate()
    go(page, "Workflows"), go(page, "checkout")
    expect(page.locator(".stages .node a")).to_have_count(2)
    press(page, "Retry", "Retried"), local.wait_for("start", "b")
    press(page, "Cancel", "Cancelled workflow")
    assert local.meta(flow.steps()[1]).cancel
    page.locator(".stages .node a").first.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("shop.fail")
