import uuid

import pytest

import duly
from duly.admin import limits
from duly.model.changes import Remove
from tests.support.commands import Commands


def keys(limit):
    return [(row["key"], row["in_use"], row["waiting"]) for row in limit["keys"]]


def waiting_ids(visitor, limit, row):
    ids, after = [], ""
    while after is not None:
        page = visitor.data("/limits/waiting", limit=limit["id"], key=row["id"], after=after)
        ids, after = ids + [job["id"] for job in page["jobs"]], page["next"]
    return ids


def test_each_key_has_its_own_use_and_exactly_its_own_waiting_jobs(desk, visitor):
    job, long = desk.job(limits=[duly.Concurrency(2, key="key")]), "customer-" + "x" * 200
    first = [job.enqueue(long) for _ in range(125)]
    desk.clock.advance(10)
    second = [job.with_options(priority=n % 2).enqueue("b") for n in range(5)]
    job.enqueue("c"), job.with_options(delay="1h").enqueue("b")
    desk.job(name="other", limits=[duly.Concurrency(1, key="key")]).enqueue("b")
    running = {task.job.id for task in desk.claim()}
    desk.clock.advance(5)

    limit, other = visitor.data("/limits")["limits"]
    assert keys(limit) == [({"key": long}, 2, 123), ({"key": "b"}, 2, 3), ({"key": "c"}, 1, 0)]
    assert [row["waited"] for row in limit["keys"]] == [15, 5, None]
    assert (keys(other), other["waited"]) == ([({"key": "b"}, 1, 0)], None)
    for row, handles in zip(limit["keys"], (first, second, []), strict=True):
        assert sorted(waiting_ids(visitor, limit, row)) == sorted({h.id for h in handles} - running)
    assert long in visitor.get("/limits").text


def test_a_job_with_two_limits_waits_only_on_the_one_that_is_full(desk, visitor):
    job = desk.job(limits=[duly.Concurrency(50, name="wide"), duly.Concurrency(1, key="key")])
    _, blocked, _ = job.enqueue("a"), job.enqueue("a"), desk.claim()
    desk.clock.advance(30)
    wide, narrow = visitor.data("/limits")["limits"]
    assert (wide["waited"], keys(wide)) == (None, [({}, 1, 0)])
    assert (narrow["waited"], keys(narrow)) == (30, [({"key": "a"}, 1, 1)])
    assert waiting_ids(visitor, wide, wide["keys"][0]) == []
    shown = Commands(desk.app).json("jobs", "show", blocked.id)
    assert shown["waiting_for"] == "a permit from Concurrency(1, key='key') for key=\"a\""


def test_a_limit_with_nothing_in_use_shows_no_wait(desk, visitor):
    desk.job(limits=[duly.Concurrency(1)]).enqueue()
    desk.clock.advance(30)
    [limit] = visitor.data("/limits")["limits"]
    assert (limit["waited"], keys(limit)) == (None, [({}, 0, 0)])


def test_jobs_that_share_a_limit_share_its_keys(desk, visitor):
    for name in ("one", "two"):
        job = desk.job(name=name, limits=[duly.Rate(1, per="1h", key=("key", "other"), name="api")])
        job.enqueue("a"), job.enqueue("a", 7)
    desk.job(name="three", limits=[duly.Concurrency(9, name="api v2")]).enqueue()
    desk.run()
    limit, _ = visitor.data("/limits")["limits"]
    assert (limit["jobs"], limit["in_use"]) == (["one", "two"], 2)
    assert sorted(keys(limit), key=str) == [({"key": "a", "other": n}, 1, 1) for n in (0, 7)]
    for text in ('key="a", other=7', "other=7 key=a", "a, 7"):
        [found] = visitor.data("/limits", q=text)["limits"]
        assert keys(found) == [({"key": "a", "other": 7}, 1, 1)]


@pytest.mark.parametrize("history", [86400, None])
def test_a_rates_key_is_named_or_counted_after_its_jobs_have_ended(desk, visitor, history):
    desk.core.history = history
    job = desk.job(limits=[duly.Rate(5, per="1h", key="key")])
    handle, _ = job.enqueue("gone"), desk.run()
    assert not desk.store.job(handle.id)
    [limit] = visitor.data("/limits")["limits"]
    expected = ([({"key": "gone"}, 1, 0)], 0) if history else ([], 1)
    assert (keys(limit), limit["unnamed"]) == expected
    assert keys(visitor.data("/limits", q="gone")["limits"][0]) == [({"key": "gone"}, 1, 0)]


def test_a_secret_key_is_masked_and_a_guess_at_it_is_not_confirmed(desk, visitor):
    def call(api_token: str) -> None: ...

    job, secret = desk.job(call, limits=[duly.Concurrency(1, key="api_token")]), "hunter2-secret"
    _, blocked, _ = job.enqueue(secret), job.enqueue(secret), desk.claim()
    [limit] = visitor.data("/limits")["limits"]
    assert keys(limit) == [({"api_token": "***"}, 1, 1)]
    link = f"/limits/waiting?limit={limit['id']}&key={limit['keys'][0]['id']}"
    for path in ("/limits", link, f"/jobs/{blocked.id}", "/api" + link):
        assert "***" in (text := visitor.get(path).text)
        assert secret not in text
    assert visitor.data("/limits", q=secret)["limits"] == []


def test_with_more_keys_than_are_read_the_longest_waiting_show_and_any_can_be_found(
    desk, visitor, monkeypatch
):
    def call(account: uuid.UUID) -> None: ...

    monkeypatch.setattr(limits.listing, "MOST_LANES", 20)
    monkeypatch.setattr(limits.usage, "LANES_AT_ONCE", 7)
    job = desk.job(call, limits=[duly.Concurrency(1, key="account")])
    accounts = [uuid.UUID(int=n) for n in range(70)]
    for number, account in enumerate(accounts):
        desk.app.enqueue_many([job.with_options(priority=number % 3).prepare(account)] * 2)
        desk.clock.advance(1)
    desk.claim()

    page = visitor.data("/limits")
    [limit], shown = page["limits"], [({"account": str(it)}, 1, 1) for it in accounts]
    assert (keys(limit), page["is_complete"]) == (shown[:10], False)
    assert "There are more keys" in visitor.get("/limits").text
    first = visitor.data("/limits", limit=limit["id"])
    second = visitor.data("/limits", limit=limit["id"], after=first["next"])
    assert keys(first["limits"][0]) + keys(second["limits"][0]) == shown
    assert second["next"] is None
    for number in (0, 34, 68):
        [found] = visitor.data("/limits", q=accounts[number])["limits"]
        assert keys(found) == [shown[number]]


def test_a_job_that_leaves_is_no_longer_counted_and_bad_addresses_are_refused(desk, visitor):
    job = desk.job(limits=[duly.Concurrency(1, name="one")])
    _, blocked, _ = job.enqueue(), job.enqueue(), desk.claim()
    desk.store.apply([Remove(blocked.id, desk.store.job(blocked.id).version)])
    assert keys(visitor.data("/limits")["limits"][0]) == [({}, 1, 0)]
    for path, status in (
        ("/limits?limit=two", 404),
        ("/limits?limit=one&after=x", 400),
        ("/limits/waiting?limit=two", 404),
        ("/limits/waiting?limit=one&key=abc", 400),
        ("/limits/waiting?limit=one&after=x", 400),
    ):
        assert visitor.get(path).status_code == status, path


def test_a_key_is_found_by_its_value_whatever_else_its_job_requires(desk, visitor):
    @desk.app.job(within="5s", limits=[duly.Concurrency(1, key="account")])
    def sync(page: int, account: str, since: float) -> None: ...

    sync.enqueue(1, "acme", 0.5), sync.enqueue(2, "acme", 0.5), desk.claim()
    [limit] = visitor.data("/limits", q="acme")["limits"]
    assert keys(limit) == [({"account": "acme"}, 1, 1)]
