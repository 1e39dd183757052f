"""Statistics, Limits, Cron and Workflows in Chromium, checked against the jobs' own ledger."""

import re
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_fits, go, press
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
APP = """
    @app.job(within="5s", timeout="1s", retry=once)
    def mixed(key: str, seconds: float) -> None:
        begin(key)
        time.sleep(seconds)

    @app.job(within="5s", limits=[duly.Concurrency(50), duly.Concurrency(2, key="key")])
    def sync(key: str) -> None:
        begin(key)
        pass_gate("main")

    @app.job(within="5s", unique=True, cron=duly.Cron("30 9 1 1 *", tz="Asia/Tokyo"))
    def yearly() -> None:
        note("end")

    @app.job(within="5s", retry=once)
    def link(number: int, fails: bool = False) -> None:
        if fails and not is_open("main"):
            raise ValueError(f"row {number} is bad")
        note("end", number)
"""


@pytest.fixture
def page(local, browse):
    local.deploy(APP)
    return browse(local, timezone_id="America/Chicago")


def cell(row, label):
    return row.locator(f'td[data-label="{label}"]')


def row_of(page, text):
    return page.get_by_role("row").filter(has_text=text)


def test_statistics_count_the_runs_that_were_killed_and_keep_their_order(local, page):
    for n in range(10):
        local.shop.mixed.enqueue(str(n), 0.01 if n < 4 else 600)
    local.app.enqueue_many(local.shop.quick.prepare() for _ in range(12))
    local.worker("--concurrency", 30), go(page, "Statistics")
    row = row_of(page, "shop.mixed")
    for label, count in (("Failed", 6), ("Done", 4), ("Started", 10)):
        expect(cell(row, label)).to_have_text(str(count))
    assert len(local.events("start")) == 10
    expect(cell(row, "Run p99")).to_have_text(re.compile(r"^[1-9][0-9.]* s$"))
    for column, first in (("Failed", "mixed"), ("Failed", "quick"), ("Started", "quick")):
        address = page.url
        go(page, column), expect(page).not_to_have_url(address), page.reload()
        expect(page.locator("tbody tr").first).to_contain_text(f"shop.{first}")
    go(page, "Day")
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Started")
    assert_fits(page)


def test_limits_list_each_key_and_link_to_just_its_jobs(local, page):
    sizes = {"acme-" + "x" * 120: 7, "globex": 3, "initech": 1}
    ids = {key: {local.shop.sync.enqueue(key).id for _ in range(n)} for key, n in sizes.items()}
    local.worker(), local.wait_for("start", count=5), go(page, "Limits")
    for key, size in sizes.items():
        running, row = len(local.events("start", key)), row_of(page, key)
        expect(cell(row, "In use")).to_have_text(f"{running} of 2")
        expect(cell(row, "Waiting")).to_contain_text(str(size - running or "none"))
    expect(cell(row_of(page, "All of its jobs"), "Longest wait")).to_have_text("-")
    assert_fits(page), go(page, "5 jobs")
    key = next(iter(sizes))
    waiting = {it for it in ids[key] if local.app.get(it).state() == "blocked"}
    expect(page.locator("tbody tr")).to_have_count(5)
    assert set(page.locator("tbody .quiet code").all_inner_texts()) == waiting
    assert_fits(page), go(page, "shop.sync")
    expect(page.locator("main")).to_contain_text(f"Concurrency(2, key='key') for key=\"{key}\"")
    go(page, "Limits"), page.get_by_label("Key").fill("globex"), page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1), page.reload()
    expect(page.locator("tbody tr")).to_contain_text("globex")


def test_cron_shows_its_own_zone_and_the_last_outcome(local, page):
    now = datetime.now(ZoneInfo("Asia/Tokyo"))
    tick = date((now - timedelta(hours=9.5)).year + 1, 1, 1)
    go(page, "Cron")
    row = row_of(page, "shop.yearly")
    expect(cell(row, "Next run")).to_contain_text(f"{tick:%a %Y-%m-%d} 09:30:00 JST")
    press(page, "Run now", "Enqueued"), press(page, "Run now", "No new job")
    local.worker()
    expect(cell(row, "Outcome")).to_have_text("done")
    assert len(local.events("end")) == 1
    press(page, "Disable", "Disabled"), assert_fits(page)
    cell(row, "Outcome").get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("done")


def test_the_step_that_holds_a_flow_is_in_view_and_can_be_retried(local, page):
    link, chain, last = local.shop.link, local.app.workflow("chain"), ()
    finished, fan = local.app.workflow("finished"), local.app.workflow("fan")
    finished.add(local.shop.quick.prepare())
    for number in range(200):
        last = chain.add(link.prepare(number, number == 170), after=last)
    fan.add(link.prepare(-1), after=[fan.add(link.prepare(-2, n == 151)) for n in range(300)])
    finished.start(), chain.start(), fan.start(), local.worker()
    wait_until(lambda: len(local.events("end")) == 1 + 170 + 299, "all that can run")
    go(page, "Workflows")
    for row, name in enumerate(("chain", "fan", "finished")):
        expect(page.locator("tbody tr").nth(row)).to_contain_text(name)
    expect(row_of(page, "chain")).to_contain_text(re.compile("held.*row 170 is bad", re.DOTALL))
    go(page, "Held 2"), expect(page.locator("tbody tr")).to_have_count(2), page.reload()
    expect(page.locator("tbody tr")).to_have_count(2), assert_fits(page)

    for flow, step, nodes in ((fan, 151, 2), (chain, 170, 3)):
        page.goto(f"/flows/{flow.id}"), assert_fits(page)
        expect(page.locator(".node")).to_have_count(nodes)
        expect(page.locator(".holder")).to_be_in_viewport(ratio=1)
        expect(page.locator(".node[data-is=dead]")).to_contain_text(f"#{step}")
    local.open_gate(), press(page, "Retry", "Retried")
    expect(page.get_by_role("heading", level=1)).to_contain_text("200 of 200 done")
    expect(page.locator(".node")).to_have_count(1)
