"""One answer across stored jobs and history, on every store, from the command and the API."""

import re
import shlex
from types import SimpleNamespace

import pytest

import duly
from duly.admin.search import finished, run
from duly.admin.search.query import read_query
from duly.admin.search.run import Search
from duly.model import history
from duly.model.changes import Insert, Move
from duly.model.errors import Unavailable
from duly.model.jobs import Metadata, State, StoredJob
from duly.stores.history import HistoryStep
from tests.support.commands import Commands
from tests.support.manual import DOCS, blocks
from tests.support.waiting import wait_until
from tests.web.conftest import Visitor

QUEUE = "within_5_seconds"
KEYS = "id job queue state error attempts crashes enqueued due since blocked_by waiting_for"
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


def receipt(ride_id, note: str = "") -> None: ...


def api_of(app):
    return Visitor(duly.dashboard(app, auth=lambda _: True), signed_in=False)


@pytest.fixture
def ask(desk):
    """The ids that match, once the command and the API have agreed on them."""
    commands, api = Commands(desk.app), api_of(desk.app)

    def ask(*where, **filters):
        flags = [f"--where={it}" for it in where] + [f"--{k}={it}" for k, it in filters.items()]
        rows = commands.json("jobs", "list", *flags)
        assert all(list(row) == KEYS.split() for row in rows)
        pages = [api.data("/jobs", where=list(where), **filters)]
        while after := pages[-1]["next"]:
            pages.append(api.data("/jobs", where=list(where), after=after, **filters))
        assert all(len(page["jobs"]) == 50 for page in pages[:-1])
        assert [job["id"] for page in pages for job in page["jobs"]] == [it["id"] for it in rows]
        return [row["id"] for row in rows]

    return ask


def one_in_each_state(desk, ride):
    plain = desk.job(receipt, name=f"receipt.plain.r{ride}x")
    kept = desk.job(receipt, name=f"receipt.kept.r{ride}x", keep="1d")
    ids = {"done": plain.enqueue({"ride_id": ride}).id, "kept": kept.enqueue(ride).id}
    desk.run(), desk.clock.advance(1)
    ids["dead"] = plain.enqueue([ride, 0]).id
    desk.run(error=duly.Abort(f"no mailbox m{ride}"))
    ids["cancelled"] = (handle := plain.enqueue(ride)).id
    handle.cancel()
    ids["running"] = plain.enqueue(str(ride)).id
    desk.claim()
    ids["scheduled"] = plain.with_options(delay="1d").enqueue(ride).id
    waiting = f'{{"ride_id":{ride}}}'.encode()
    for state, lane in (("ready", ""), ("blocked", "lane")):
        ids[state] = f"{state}{ride}"
        desk.store.apply([Insert(ids[state], "other", "receipt.other", waiting, lane=lane)])
    return ids


def fill_history(desk, count, arguments=lambda n: b'{"ride_id":%d}' % n):
    now = desk.clock()
    jobs = [
        StoredJob(f"h{n:05}", 2, State.RUNNING, QUEUE, "old", arguments(n), now, now, now)
        for n in range(count)
    ]
    for start in range(0, count, 500):
        desk.store.apply([history.done(it, Metadata(), now) for it in jobs[start : start + 500]])
    return [job.id for job in jobs]


def test_a_job_is_found_once_whatever_its_state(desk, ask):
    ids, _ = one_in_each_state(desk, 123), one_in_each_state(desk, 1234)
    order = "running", "ready", "scheduled", "blocked", "dead", "kept", "cancelled", "done"
    assert ask("ride_id=123") == ask("123") == [ids[it] for it in order]
    assert ask("123", state="done") == [ids["kept"], ids["done"]]
    assert ask("123", queue="other") == [ids["ready"], ids["blocked"]]
    assert ask("123", "KEPT") == ask(job="receipt.kept.r123x") == [ids["kept"]]
    assert ask("mailbox m123", "ride_id=123") == [ids["dead"]]
    assert [ask(it) for it in ids.values()] == [[it] for it in ids.values()]
    counts = api_of(desk.app).data("/jobs")["counts"]
    assert counts == dict.fromkeys(counts, 2) | {"done": 4}

    desk.clock.advance(86_400 + 60)  # What was kept is now only in history.
    assert sorted(ask("123")) == sorted(ids.values())


def test_a_finished_job_is_found_by_its_context_and_an_earlier_error(desk, ask):
    job = desk.job(receipt, retry=duly.Retry(backoff="1s"))
    with duly.log_context(request_id="r-1"):
        handle = job.enqueue(1, "Zoë")
    desk.run(error=OSError("Connection refused")), desk.run(after=60, error=OSError("later"))
    job.enqueue(2), desk.run(after=60)
    assert desk.store.job(handle.id) is None
    for text in ("request_id=r-1", "r-1", "connection refused", "note=Zoë"):
        assert ask(text) == [handle.id]


def test_a_period_is_of_each_jobs_last_event(desk, ask):
    old = one_in_each_state(desk, 1)
    late = desk.job(receipt).enqueue(3)
    tasks = desk.claim()
    desk.clock.advance(3 * 3600)
    desk.finish(*tasks)
    new = one_in_each_state(desk, 2)
    assert sorted(ask(since="2h")) == sorted([*new.values(), late.id])
    assert sorted(ask(since="4h", until="2h")) == sorted(old.values())
    assert ask(until="4h") == []


def test_a_deleted_dead_letter_is_found_but_is_no_dead_letter(desk, ask):
    handle = desk.job(receipt).enqueue(7)
    desk.run(error=duly.Abort("no")), desk.clock.advance(3600)
    Commands(desk.app).cli("dead", "purge", handle.id)
    assert ask("7") == ask("7", state="dead") == ask(until="30m") == [handle.id]
    assert ask(state="dead") == []
    assert "and deleted" in api_of(desk.app).get("/jobs").text


def test_pages_are_for_matches_and_never_for_how_far_it_looked(desk, ask):
    ended = fill_history(desk, 3000, lambda n: b'{"ride_id":%d,"n":%d}' % (n % 40, n + 100))
    waiting = [f"w{n:05}" for n in range(3500)]
    payload = b'{"ride_id":%d,"n":%d}'
    desk.store.apply(
        [Insert(it, QUEUE, "new", payload % (n % 40, n + 100)) for n, it in enumerate(waiting)]
    )
    assert ask("ride_id=3") == waiting[3::40] + ended[3::40][::-1]
    page = api_of(desk.app).data("/jobs", q="n=100")
    assert ([it["id"] for it in page["jobs"]], page["next"]) == ([waiting[0], ended[0]], None)
    assert (page["counts"]["done"], page["total"]) == (3000, 6500)


def test_the_next_page_of_history_goes_on_though_more_jobs_have_ended(desk):
    ended, api = fill_history(desk, 70), api_of(desk.app)
    first = api.data("/jobs")
    desk.job().enqueue(), desk.run(after=1)
    rows = first["jobs"] + api.data("/jobs", after=first["next"])["jobs"]
    assert [row["id"] for row in rows] == ended[::-1]


@in_memory
@pytest.mark.parametrize("count", [3, 30])
def test_a_backlog_does_not_keep_a_recent_match_waiting(desk, ask, monkeypatch, count):
    monkeypatch.setattr(run, "LONG", 100)
    monkeypatch.setattr(run, "_FRONT", 100)
    monkeypatch.setattr(desk.store, "_SEARCHED_AT_ONCE", 100)
    ended = fill_history(desk, count, lambda n: b'{"ride_id":7}')[::-1]
    waiting = [f"w{n:05}" for n in range(380)]
    payloads = [b"{}"] * 300 + [b'{"ride_id":7}'] * 80
    desk.store.apply([Insert(it, QUEUE, "new", payloads[n]) for n, it in enumerate(waiting)])
    assert ask("ride_id=7") == ended[:10] + waiting[-80:] + ended[10:]


def test_a_job_that_ended_twice_shows_once(desk, ask):
    fill_history(desk, 60), desk.clock.advance(1)
    assert sorted(ask()) == sorted(fill_history(desk, 60)) == sorted(ask())


def changes_of_state(desk, job_id):
    """A job's life, one change at each call."""

    def move(state, **fields):
        assert desk.store.apply([Move(job_id, desk.store.job(job_id).version, state, **fields)])

    tasks = []
    return [
        lambda: move(State.SCHEDULED, delay=0.5),
        lambda: None,  # It becomes due.
        lambda: tasks.extend(desk.claim()),
        lambda: desk.finish(tasks.pop(), error=duly.Snooze("1h")),
        lambda: move(State.READY, delay=0),
        lambda: desk.run(error=duly.Abort("no")),
        lambda: move(State.READY, delay=0),
        lambda: tasks.extend(desk.claim()),
        lambda: desk.finish(tasks.pop()),
    ]


@in_memory
@pytest.mark.parametrize("change", range(9))
def test_a_job_that_changes_state_during_a_search_is_found_once(desk, change):
    job = desk.job(receipt)
    for state in ("scheduled", "blocked", "dead"):  # So that each state is searched.
        desk.store.apply([Insert(state, QUEUE, "other", delay=10**6, lane="x" * (state < "c"))])
    desk.store.apply([Move("dead", 1, State.DEAD)])
    for moment in range(8):
        ride = 500 + moment
        desk.store.apply([Insert(f"j{ride}", QUEUE, job.name, b'{"ride_id":%d}' % ride, lane="x")])
        life = changes_of_state(desk, f"j{ride}")

        def live(steps):
            for step in steps:
                desk.clock.advance(1), step()

        live(life[:change])
        query = read_query(desk.clock(), None, where=[str(ride)])
        steps, found = Search(desk.core, query, desk.store.stats()).steps(), []
        for _ in range(moment):
            found += next(steps)
        live(life[change : change + 1])
        found += [hit for hits in steps for hit in hits]
        assert [hit.job.id for hit in found] == [f"j{ride}"], moment
        live(life[change + 1 :])


@in_memory
def test_a_search_remembers_only_so_many_matches(desk, ask, monkeypatch):
    monkeypatch.setattr(run, "MOST_REMEMBERED", 5)
    job = desk.job(keep="1h")
    handles = desk.app.enqueue_many(job.prepare(n) for n in range(20))
    desk.finish(*desk.claim(10))
    assert sorted(ask()) == sorted(it.id for it in handles)


@in_memory
def test_a_count_that_is_not_whole_says_so(desk, monkeypatch):
    monkeypatch.setattr(finished, "MOST_COUNTED", 1)
    fill_history(desk, 300)
    entries = desk.store.history.search([]).entries

    def in_thirds(terms, since, until, after):
        start = int(after or 0)
        return HistoryStep(
            entries[start : start + 100], 100, str(start + 100) * (start < 200) or None
        )

    monkeypatch.setattr(desk.store.history, "search", in_thirds)
    page = (api := api_of(desk.app)).data("/jobs")
    assert (page["at_least"], page["total"]) == (["done", "cancelled"], 300)
    assert "Done <small>100+</small>" in api.get("/jobs").text
    assert ">Cancelled</a>" in api.get("/jobs").text


@in_memory
def test_every_answer_says_how_far_back_it_reaches_and_an_empty_one_why(desk):
    handle, commands = desk.job(receipt).enqueue([0] * 2000 + [123]), Commands(desk.app)
    desk.run(), desk.clock.advance(600)
    assert "History reaches back 10 min" in commands.cli("jobs", "list", "--json").stderr
    empty = commands.cli("jobs", "list", "--where", "ride_id=123", "--json")
    assert empty.stdout == "[]\n"
    for words in ("never enqueued", "“123” alone", "back 10 min", "what was cut can't be found"):
        assert words in empty.stderr
        assert words in " ".join(api_of(desk.app).data("/jobs", q="ride_id=123")["notes"])
    elsewhere = commands.cli("jobs", "list", "--where", handle.id, "--state", "dead")
    assert f"{handle.id} is done" in elsewhere.stderr
    since = commands.cli("jobs", "list", "--since", "2027-01-15 07:30").stderr
    assert re.search(r"from 2027-01-15 07:30:00 \S+\.", since)


@in_memory
@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("ride 123", "“ride 123” was taken as one phrase"),
        ("state=dead", "There is a filter for the job's own state"),
        ("ride=123", "Search for “123” alone"),
    ],
)
def test_an_empty_answer_says_how_the_search_may_have_been_misread(desk, text, hint):
    assert hint in " ".join(api_of(desk.app).data("/jobs", q=text)["notes"])


@in_memory
@pytest.mark.parametrize("text", ["5", "seconds", "done"])
def test_a_record_is_not_decoded_for_text_that_only_its_queue_or_outcome_has(desk, text):
    fill_history(desk, 3, lambda n: b'{"n":"%s"}' % (text.encode() * (n == 1)))
    steps = finished.steps(desk.store, read_query(desk.clock(), None, where=[text]))
    assert [record.id for step in steps for record in step.records] == ["h00001"]


@in_memory
def test_with_history_off_only_stored_jobs_are_searched(desk, ask):
    fill_history(desk, 3)
    desk.core.history = None
    assert ask() == ask("h00001") == []
    assert "History is off" in Commands(desk.app).cli("jobs", "list").stderr


@in_memory
def test_rows_are_printed_as_they_are_found_and_a_failure_leaves_no_whole_list(desk, monkeypatch):
    def fail(*arguments):
        raise Unavailable("The store is down.")

    handle = desk.job().enqueue()
    monkeypatch.setattr(desk.store.history, "search", fail)
    done = Commands(desk.app).cli("jobs", "list", "--json", status=1)
    assert handle.id in done.stdout
    assert (done.stdout[-1], done.stderr.strip()) == ("}", "duly: The store is down.")


@in_memory
def test_the_manuals_examples_run(desk):
    one_in_each_state(desk, 123)
    lines = "".join(blocks(DOCS / "history.md", "sh")).splitlines()
    printed = [Commands(desk.app).cli(*shlex.split(it, comments=True)[1:]).stdout for it in lines]
    assert printed[0].count("receipt.") == 8


def test_jobs_on_a_broker_are_counted_until_they_can_be_found(brokered):
    commands, api = Commands(brokered.app), api_of(brokered.app)
    handles = [brokered.shop.quick.enqueue(key) for key in "aab"]
    wait_until(lambda: api.data("/jobs", q="key=a")["unlisted"]["broker"] == 3, "their count")
    assert "3 jobs on a broker can't be" in commands.cli("jobs", "list", "-w", "key=a").stderr
    assert "sent to a broker" in commands.cli("jobs", "list", "-w", handles[0].id).stderr
    assert "broker" not in commands.cli("jobs", "list", "--state", "dead").stderr
    brokered.worker()

    def done():
        return {it["id"] for it in commands.json("jobs", "list", "-w", "key=a", "--state", "done")}

    wait_until(lambda: done() == {handles[0].id, handles[1].id}, "their records")


@in_memory
@pytest.mark.parametrize(
    ("count", "words"), [(2, "2 jobs in the outbox can't be"), (None, "nor be counted")]
)
def test_jobs_in_a_frameworks_outbox_are_counted(desk, count, words):
    desk.core.outbox = SimpleNamespace(waiting=lambda: count)
    page = api_of(desk.app).data("/jobs", q="ride_id=123")
    assert page["unlisted"] == {"broker": 0, "outbox": count}
    assert words in " ".join(page["notes"])
