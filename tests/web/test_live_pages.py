"""A page in a real browser stays true while its server, its store and its data change."""

import re
import signal
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect

from duly.admin import queues
from duly.autoscale.policies.rules import Override, read_override, write_override
from tests.support.browser import assert_fits, go, press
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
FAST, BULK = "within_5_seconds", "within_5_minutes"


def age(page):
    return int(re.fullmatch(r"(\d+) s ago", page.locator("#age").inner_text())[1])


def refreshed(page):
    page.evaluate("new Promise(done => document.addEventListener('duly:refreshed', () => done()))")


def expect_offline(page):
    expect(page.locator("#live")).to_have_text("Offline")
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    expect(page.locator("main")).not_to_contain_text("on time")


def expect_live(page):
    expect(page.locator("#live")).to_have_text("Live")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Jobs are starting on time")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_server_that_hangs_or_dies_is_offline_whatever_the_browsers_clock(
    local, browse, complaints
):
    page = browse(local)
    page.clock.set_system_time(datetime(2001, 1, 1, tzinfo=UTC))
    before_last_read = time.monotonic()
    page.reload(), expect_live(page)
    [server] = local.running
    server.signal(signal.SIGSTOP)
    hung = time.monotonic()
    expect_offline(page)
    least, shown, most = time.monotonic() - hung, age(page), time.monotonic() - before_last_read
    assert least - 2 <= shown <= most
    server.signal(signal.SIGCONT), expect_live(page)

    server.kill(), expect_offline(page)
    press(page, "Pause", "unknown whether the change was made")
    local.start("web", "--port", re.search(r":(\d+)/", page.url)[1])
    expect(page.locator("#live")).to_have_text("Signed out")  # It has a new token.
    complaints[:] = [it for it in complaints if "Failed to load resource" not in str(it)]


def test_a_store_that_hangs_or_dies_is_offline_and_the_page_recovers(
    project_on, own_redis, browse, complaints
):
    server = own_redis()
    project = project_on(server.url)
    page = browse(project)
    expect_live(page)
    server.freeze(), expect_offline(page), server.thaw(), expect_live(page)

    server.stop()
    press(page, "Pause", "The store is down, so nothing was changed.")
    expect_offline(page)
    opened_meanwhile = page.context.browser.new_page(storage_state=page.context.storage_state())
    opened_meanwhile.goto(page.url)
    expect(opened_meanwhile.locator("#live")).to_have_text("Offline")
    server.start(), expect_live(page), expect_live(opened_meanwhile)
    assert not project.queue().paused
    press(page, "Pause", "Paused")
    complaints[:] = [it for it in complaints if "503" not in str(it)]


def test_the_age_counts_on_while_the_page_is_paused_or_held_or_hidden(local, browse):
    page = browse(local)
    hide = "it => Object.defineProperty(document, 'hidden', {value: it, configurable: true})"
    for hold, state, release in (
        (page.locator("#live").click, "Paused", page.locator("#live").click),
        (page.locator("h1").select_text, "Held still", page.locator(".zone").click),
        (lambda: page.evaluate(hide, True), "Live", lambda: page.evaluate(hide, False)),
    ):
        hold()
        expect(page.locator("#live")).to_have_text(state)
        expect(page.locator("#age")).to_have_text(re.compile(r"^[4-7] s ago"))
        release()
        expect(page.locator("#age")).to_have_text(re.compile(r"^[0-2] s ago"))
    page.locator("#live").click(), go(page, "Workers"), local.shop.quick.enqueue()
    page.go_back()
    expect(page.get_by_role("region", name=FAST)).to_contain_text("1 ready")


def test_hovering_freezes_nothing_and_a_row_that_moves_takes_no_press(local, browse):
    page = browse(local)
    page.get_by_role("button", name=f"Pause {FAST}").hover()
    queues.pause(local.store, BULK), refreshed(page), refreshed(page)
    expect(page.locator(".queue").first).to_contain_text("Paused: it accepts jobs")
    expect(page.locator("button:hover")).to_have_accessible_name(f"Resume {BULK}")
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("status")).to_contain_text("nothing was done")
    assert (local.queue(FAST).paused, local.queue(BULK).paused) == (False, True)

    press(page, f"Pause {FAST}", "Paused")
    queues.resume(local.store, FAST), queues.resume(local.store, BULK)
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    assert "paused" not in page.locator("body").inner_text().lower()
    expect(page.locator(":focus")).not_to_have_accessible_name(f"Pause {BULK}")


def test_a_refresh_keeps_choices_folds_scroll_and_focus(local, browse):
    local.deploy("""
        def nothing() -> None: ...
        urgent = [app.job(name=f"j{n}", within=n / 10)(nothing) for n in range(1, 7)]
    """)
    local.app.enqueue_many(job.prepare() for job in local.shop.urgent)
    page = browse(local, viewport={"width": 1000, "height": 500})
    expect(page.locator("#alert-count")).to_have_text("12 open alerts")
    expect(page.locator("#alert-count")).to_be_in_viewport()
    page.get_by_text("7 more").click()
    button = page.get_by_role("button", name=f"Pause {BULK}")
    button.focus()
    local.shop.quick.enqueue()
    expect(page.get_by_role("region", name=FAST)).to_contain_text("1 ready")
    expect(button).to_be_focused(), expect(button).to_be_in_viewport()
    expect(page.locator("#alerts details")).to_have_attribute("open", "")

    go(page, "Jobs")
    page.get_by_label("Queue", exact=True).select_option(BULK)
    page.get_by_role("searchbox").fill("half a thou")
    refreshed(page)
    expect(page.get_by_label("Queue", exact=True)).to_have_value(BULK)
    expect(page.get_by_role("searchbox")).to_have_value("half a thou")


@pytest.mark.parametrize("has_script", [True, False])
def test_bounds_are_saved_in_place_beside_a_colleagues_change(
    local, browse, complaints, has_script
):
    def stored():
        return read_override(local.store, BULK)

    page = browse(local, java_script_enabled=has_script)
    go(page, BULK)
    url, least, most = page.url, page.get_by_label("Fewest"), page.get_by_label("Most")
    least.fill("8")
    write_override(local.store, BULK, Override(max=5))
    if has_script:
        expect(most).to_have_value("5")
    press(page, "Save", "above the maximum of 5")
    expect(least).to_have_accessible_description(re.compile("above the maximum of 5"))
    expect(least).to_have_value("8")
    assert (page.url, stored()) == (url, Override(max=5))

    write_override(local.store, BULK, Override(max=9))
    press(page, "Save", "Saved")
    assert (page.url, stored()) == (url, Override(min=8, max=9))
    expect(most).to_have_value("9"), expect(page.locator("#min-error")).to_be_empty()
    press(page, "Reset", "Reset the bounds")
    expect(least).to_have_value("")
    assert stored() == Override()
    complaints[:] = [it for it in complaints if "400" not in str(it)]


@pytest.mark.parametrize(
    ("has_script", "zone", "name", "hours"),
    [(True, "Asia/Tokyo", "JST", 9), (False, "UTC", "UTC", 0)],
)
def test_text_tooltips_and_axes_are_in_one_named_zone(local, browse, has_script, zone, name, hours):
    page = browse(local, timezone_id="Asia/Tokyo", java_script_enabled=has_script)
    expect(page.locator(".zone")).to_have_text(f"Times are in {zone}.")
    go(page, FAST)
    expect(page.locator(".zone")).to_have_text(f"Times are in {zone}.")
    start = datetime.fromisoformat(page.locator(".axis time").first.get_attribute("datetime"))
    assert abs(time.time() - 3600 - start.timestamp()) < 180
    clock = f"{start.astimezone(timezone(timedelta(hours=hours))):%H:%M} {name}"
    expect(page.locator(".axis time").first).to_have_text(clock)
    assert clock in page.locator(".column title").first.text_content()
    main = page.locator("main").text_content()
    assert set(re.findall(r"\d\d:\d\d(?::\d\d)? ?([A-Z]*)", main)) == {name}


def test_long_names_and_values_fit_a_phone(local, browse):
    name = "W" * 60
    local.deploy(f"""
        app.queue({name!r}, within="1s"), app.pool("P" * 60, [{name!r}, {FAST!r}])

        @app.job(name="shop." + "W" * 150, queue={name!r})
        def long(key: str) -> None:
            begin(key), pass_gate("never")
    """)
    local.app.enqueue_many(local.shop.long.prepare("W" * 300) for _ in range(30))
    local.worker("--concurrency", 2), local.wait_for("start")
    page = browse(local)
    wait_until(lambda: local.store.records("alert/"), "an alert")
    for path in ("/", f"/queues/{name}", "/workers", "/jobs"):
        page.goto(path)
        for width in (320, 768, 1280):
            assert_fits(page, width)
