"""The Jobs page: sent as it is found, with filters that last."""

import re
import signal
import threading
import time
from urllib.parse import parse_qs, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
import uvicorn
from playwright.sync_api import expect

import duly
from duly.admin.search import page as search_page
from duly.model.errors import Unavailable
from duly.runtime.listening import listen
from duly.stores.history import HistoryStep
from tests.support.browser import assert_fits, go
from tests.support.waiting import wait_until

in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)
fetch = build_opener(ProxyHandler({})).open


@pytest.fixture
def served(desk):
    """The dashboard's address on a real server, since a test client reads a page whole."""
    site = duly.dashboard(desk.app, auth=lambda _: True)

    async def unwatched(scope, receive, send):
        await site(scope | {"extensions": {"http.response.debug": {}}}, receive, send)

    server = uvicorn.Server(uvicorn.Config(unwatched, log_config=None, lifespan="off"))
    with listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_until(lambda: server.started, "the server")
        yield server, f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@in_memory
@pytest.mark.parametrize("path", ["/jobs", "/api/jobs"])
def test_first_rows_come_at_once_and_a_search_stops_when_its_reader_leaves(
    desk, served, monkeypatch, path
):
    (server, url), handle, is_searching = served, desk.job().enqueue(123), threading.Event()

    def endless(terms, *others):
        if not terms or server.should_exit:
            return HistoryStep([], 0, None)
        is_searching.set(), time.sleep(0.01)
        return HistoryStep([], 1, "more")

    monkeypatch.setattr(desk.store.history, "search", endless)
    if path == "/jobs":
        with fetch(f"{url}{path}?q=123", timeout=30) as answer:
            assert any(handle.id.encode() in line for line in answer)
    else:
        with pytest.raises(TimeoutError):
            fetch(f"{url}{path}?q=123", timeout=1)
        assert is_searching.wait(30)
    wait_until(lambda: not server.server_state.tasks, "the request to end", 20)


@in_memory
def test_a_search_that_fails_part_way_is_not_shown_as_whole(desk, visitor, monkeypatch):
    def fail(terms, *others):
        if terms:
            raise Unavailable("The store is down.")
        return HistoryStep([], 0, None)

    handle = desk.job().enqueue(123)
    monkeypatch.setattr(desk.store.history, "search", fail)
    text = visitor.get("/jobs?q=123").text
    assert all(it in text for it in (handle.id, "stopped before its end", "The store is down."))
    assert "1 job found" not in text
    assert visitor.get("/api/jobs?q=123").status_code == 503


@in_memory
@pytest.mark.parametrize(("query", "call"), [("", "search"), ("q=123", "extent")])
def test_a_store_that_fails_before_the_first_part_gives_an_error_page(
    desk, visitor, monkeypatch, query, call
):
    def fail(*_):
        raise Unavailable("The store is down.")

    monkeypatch.setattr(desk.store.history, call, fail)
    answer = visitor.get(f"/jobs?{query}")
    assert (answer.status_code, "The store is down." in answer.text) == (503, True)


@in_memory
def test_only_a_short_search_is_repeated_by_itself(desk, visitor, monkeypatch):
    def is_live(query):
        return bool(re.search(r"<main[^>]*data-live", visitor.get(f"/jobs?{query}").text))

    job = desk.job()
    desk.app.enqueue_many(job.prepare(n) for n in range(100))
    assert is_live("q=7")
    monkeypatch.setattr(search_page, "LONG", 99)
    assert [is_live(it) for it in ("q=7", "", "state=dead&q=7")] == [False, True, True]


@in_memory
def test_large_jobs_fill_a_page_sooner(desk, visitor):
    job = desk.job()
    handles = [job.enqueue("x" * 1_000_000) for _ in range(9)]
    first = visitor.data("/jobs")
    rest = visitor.data("/jobs", after=first["next"])
    assert [it["id"] for it in first["jobs"] + rest["jobs"]] == [it.id for it in handles]
    assert len(first["jobs"]) == 7


@in_memory
def test_what_was_typed_stays_text(desk, visitor):
    typed = '"><script>alert(1)</script>'
    params = dict.fromkeys(["q", "where", "job", "queue"], typed)
    assert "<script>alert" not in visitor.get("/jobs", params=params).text


def rides(local):
    """Ride n has a finished job, a waiting one if it is even, and a dead one if it ends in 3."""
    shop = local.shop
    handles = [*local.app.enqueue_many(shop.quick.prepare(f"{n}") for n in range(100, 160))]
    handles += [shop.fail.enqueue(f"{n}") for n in range(103, 160, 10)]
    worker = local.worker()
    wait_until(lambda: all(it.state() in ("done", "dead") for it in handles), "the jobs to end")
    worker.stop()
    local.app.enqueue_many(shop.bulk.prepare(f"{n}") for n in range(100, 160, 2))


@pytest.mark.slow
@pytest.mark.parametrize("has_script", [True, False])
def test_a_reader_searches_and_pages_with_or_without_a_script(local, browse, has_script):
    rides(local)
    page = browse(local, java_script_enabled=has_script)
    rows, tabs = page.locator("tbody tr"), page.get_by_role("navigation", name="State")
    go(page, "Jobs")
    for tab in ("Ready 30", "Dead 6", "Done 60", "Cancelled 0"):
        expect(tabs).to_contain_text(tab)
    expect(rows).to_have_count(50)
    go(page, "Next")
    expect(rows).to_have_count(46)
    page.get_by_role("searchbox").fill("key=123")
    page.keyboard.press("Enter")
    expect(rows.locator(".pill")).to_have_text(["dead", "done"])
    expect(page.locator(".outcome")).to_contain_text("2 jobs found. History reaches back")
    expect(page.get_by_text("Searching…")).to_be_hidden()
    page.get_by_role("searchbox").fill("999")
    page.keyboard.press("Enter")
    expect(page.locator(".empty")).to_contain_text("never enqueued")


@pytest.mark.slow
def test_filters_last_and_times_are_the_readers_on_a_phone_too(local, browse):
    rides(local)
    page = browse(local, timezone_id="Asia/Tokyo")
    expect(page.locator(".zone")).to_contain_text("Asia/Tokyo")
    go(page, "Jobs")
    page.get_by_role("searchbox").fill("124")
    page.get_by_label("Since").fill("2020-01-31 09:00")
    page.get_by_label("Queue", exact=True).select_option("within_5_minutes")
    page.get_by_role("button", name="Search").click()
    go(page, "Ready")
    local.shop.bulk.enqueue("124")
    expect(page.locator("tbody tr")).to_have_count(2)  # A refresh has come.
    page.reload()
    chosen = {"q": "124", "since": "2020-01-31 09:00", "queue": "within_5_minutes"}
    assert parse_qs(urlsplit(page.url).query) == {
        name: [text] for name, text in (chosen | {"state": "ready"}).items()
    }
    for name, text in chosen.items():
        expect(page.locator(f"[name={name}]")).to_have_value(text)
    expect(page.locator(".period time")).to_have_attribute("datetime", re.compile("01-31T00:00"))
    assert_fits(page)


@pytest.mark.slow
def test_a_page_says_so_when_its_server_hangs_in_the_middle_of_a_search(local, browse):
    local.deploy("""
        import sys

        from duly.admin.search.page import Pager

        steps = Pager.steps

        def endless(pager):
            yield from steps(pager)
            time.sleep(600)

        if "pytest" not in sys.modules:  # The test's own process imports this too.
            Pager.steps, Pager.is_long = endless, True
    """).quick.enqueue("123")
    page = browse(local)
    page.goto("/jobs?q=123", wait_until="commit")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("#live")).to_have_text("Snapshot")
    local.running[-1].signal(signal.SIGSTOP)
    expect(page.locator("#live")).to_have_text("Offline")
    expect(page.locator(".searching")).to_contain_text("The search was interrupted")


@pytest.mark.slow
def test_the_scripts_start_even_if_they_arrive_before_the_body(local, browse):
    def with_a_pause(route):
        answer = route.fetch()
        blocking = '<script src="/pause.js"></script></head>'
        route.fulfill(response=answer, body=answer.text().replace("</head>", blocking))

    page, paused = browse(local), []
    page.route("**/jobs", with_a_pause, times=1)
    page.route("**/pause.js", lambda route: paused.append(route))
    with page.expect_request_finished(lambda sent: sent.url.endswith("/jobs.js")):
        page.goto("/jobs", wait_until="commit")
    page.wait_for_timeout(500)  # A script that is only waiting gives no sign of having run.
    paused[0].fulfill(content_type="text/javascript", body="")
    expect(page.locator("#live")).to_have_text("Live")
    expect(page.locator("#live")).to_be_visible()
