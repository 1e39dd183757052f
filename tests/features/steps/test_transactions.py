"""A signal sent on a caller's connection exists if and only if the caller commits."""

# ruff: noqa: F401, F811 - Its fixtures are those of an enqueue's tests.
import pytest

import duly
from tests.client.test_transactions import DRIVERS, KINDS, QUICK_KINDS, connect, project
from tests.support.waiting import wait_until

JOBS = """
    @app.job(within="5s", keep="1h")
    def listen(count: int = 1, timeout: float | None = None) -> list[str]:
        try:
            return [duly.current().receive("word", str, timeout=timeout) for _ in range(count)]
        except duly.Timeout:
            return []
"""
LONG = "100% 'naïve' ? $1 \\ 😀" * 100  # Which is kept in a record of its own.


@pytest.fixture
def listen(project):
    return project.deploy(JOBS).listen


@pytest.fixture
def caller(connect, project, kind):
    return connect(kind, project.url)


@pytest.mark.parametrize(
    ("store", "kind"),
    [it if it in QUICK_KINDS[::2] else pytest.param(*it, marks=pytest.mark.slow) for it in KINDS],
)
def test_only_a_commit_sends_signals_and_they_keep_their_order(project, listen, caller):
    words = [LONG, *map(str, range(20, 0, -1))]
    waiting = listen.enqueue(len(words))
    project.worker()
    project.wait_state(waiting, "blocked")
    caller.send(waiting, "word", "rolled back")
    caller.rollback()
    new = caller.enqueue(listen)
    caller.send(new, "word", "early")
    caller.execute("SAVEPOINT inner_part")
    caller.send(waiting, "word", "rolled back to a savepoint")
    caller.execute("ROLLBACK TO SAVEPOINT inner_part")
    for word in words:
        caller.send(waiting, "word", word)
    assert (waiting.state(), project.store.records("wait-ends/")) == ("blocked", {})
    caller.commit()
    assert (waiting.result("30s"), new.result("30s")) == (words, ["early"])
    with pytest.raises(duly.JobEnded, match="The signal 'word' was not sent"):
        caller.send(waiting, "word", "late")


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kind"), [("postgres", "psycopg"), ("mysql", "pymysql")])
def test_an_open_transaction_stalls_no_worker_even_as_its_jobs_end(project, listen, caller):
    handles = signalled, cancelled, later = [listen.enqueue(1, 3600) for _ in range(3)]
    project.worker()
    for handle in handles:
        project.wait_state(handle, "blocked")
    timed_out = listen.with_options(delay="1s").enqueue(1, 0.1)
    for handle in *handles, timed_out:
        caller.send(handle, "word", "held")
        caller.send(handle, "other", LONG)
    signalled.send("word", "direct")
    assert cancelled.cancel()
    assert (signalled.result("20s"), timed_out.result("20s")) == (["direct"], [])
    assert project.shop.add.enqueue(1, 2).result("20s") == 3
    caller.commit()
    assert later.result("20s") == ["held"]
    wait_until(lambda: not project.store.records("saved/"), "unread signals to be deleted", 60)


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kind"), [(it, f"{DRIVERS[it]} autocommit") for it in DRIVERS])
def test_outside_a_transaction_it_is_sent_at_once(project, listen, caller):
    project.worker()
    caller.send(handle := listen.enqueue(), "word", "now")
    assert handle.result("30s") == ["now"]


@pytest.mark.parametrize(("store", "kind"), [("sqlite", "sqlite3")])
def test_a_store_that_is_down_is_said_to_have_lost_the_signal(listen, caller, monkeypatch):
    def down(*_):
        raise duly.Unavailable("The store is down.")

    handle = listen.enqueue()
    monkeypatch.setattr(type(handle._core.store), "read", down)
    for connection in (None, caller.connection):
        with pytest.raises(duly.Unavailable, match=r"^The signal 'word' was not sent. The store"):
            handle.send("word", "x", connection=connection)
