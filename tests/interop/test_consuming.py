"""The mover, one step at a time, between a real Redis and each store."""

import base64
import json
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import duly
from duly.admin.dead_letters.actions import retry_dead
from duly.admin.jobs import find
from duly.features.history.wording import enqueuer
from duly.features.parking import lane_of
from duly.interop.celery import workers
from duly.interop.consuming import mover, processing_list
from duly.model.changes import Move, Remove
from duly.model.jobs import STORED, State, meta_of
from duly.model.signature import Signature
from duly.runtime import logs, timing
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

RULES = {"Unique": {"unique": True}, "Fleeting": {"expires": "10m"}}


class Killed(BaseException):
    pass


@dataclass
class Address:
    city: str


class Release:
    """One process with one version of the code."""

    def __init__(self, url, namespace, source, **functions):
        self.app = duly.App(url, namespace=namespace)
        jobs = {
            name: self.app.job(within="5m", name=name.lower(), **RULES.get(name, {}))(function)
            for name, function in functions.items()
        }
        self.app.consume(source, queues=["mail"], jobs=jobs)
        self.store, [self.step] = self.app._core.store, self.app._core.feeds
        self.store.migrate()

    def drain(self):
        while not self.step():
            pass
        return self.jobs()

    def jobs(self):
        return list(find(self.store, STORED))


def welcome(user_id: int): ...


def job(*args, name="Welcome", **more):
    return json.dumps({"class": name, "args": args, "queue": "mail", "jid": "a" * 24} | more)


def task(*args, name="Welcome", headers=(), properties=(), **kwargs):
    body = base64.b64encode(json.dumps([args, kwargs, {}]).encode()).decode()
    envelope = {"body": body, "content-type": "application/json"}
    envelope["headers"] = {"task": name, "id": "one"} | dict(headers)
    return json.dumps(envelope | {"properties": {"body_encoding": "base64"} | dict(properties)})


def arguments(jobs):
    return [json.loads(each.payload) for each in jobs]


@pytest.fixture
def server(own_redis):
    return own_redis("--appendonly", "no")


@pytest.fixture
def old(server):
    with server.client() as client:
        yield client


@pytest.fixture
def release(server, url_of, namespace, monkeypatch):
    monkeypatch.setattr(timing, "HEARTBEAT", 0.02)
    made = []

    def make(system=duly.Sidekiq, source=server.url, url=None, **functions):
        functions = functions or {"Welcome": welcome}
        made.append(Release(url or url_of("sqlite"), namespace, system(source), **functions))
        return made[-1]

    yield make
    for each in made:
        each.store.close()


def in_transit(old):
    return sum(old.hlen(key) for key in old.keys("duly-moving:*:held:*"))


def die(*_):
    raise Killed


def test_a_backlog_keeps_its_order_and_its_age(release, old):
    began = time.time() - 600
    # Sidekiq 8 counts milliseconds.
    times = [began + n if n % 2 else round((began + n) * 1000) for n in range(450)]
    old.lpush("queue:mail", *(job(n, enqueued_at=at) for n, at in enumerate(times)))
    old.lpush("queue:other", job(0))
    jobs = release().drain()
    assert arguments(jobs) == [{"user_id": n} for n in range(450)]
    assert jobs[0].due == pytest.approx(began, abs=0.01)
    assert (old.llen("queue:mail"), old.llen("queue:other"), in_transit(old)) == (0, 1, 0)


def test_a_death_before_the_store_has_them_loses_nothing(release, old, monkeypatch):
    old.lpush("queue:mail", job(1), job(1))
    with monkeypatch.context() as patch:
        patch.setattr(mover, "store_entries", die)
        with pytest.raises(Killed):
            release().step()
    assert in_transit(old) == 2
    assert arguments(wait_until(release().drain, "another to take over")) == [{"user_id": 1}] * 2


def test_a_death_after_makes_no_second_job_even_if_the_first_is_over(
    release, old, monkeypatch, url
):
    old.lpush("queue:mail", job(1), "garbage", job(2, name="Unmapped"))
    first, second = release(url=url), release(url=url)
    with monkeypatch.context() as patch:
        patch.setattr(processing_list.ProcessingList, "ack", die)
        with pytest.raises(Killed):
            first.step()
    assert sorted(each.state for each in first.jobs()) == ["blocked", "dead", "ready"]
    first.store.apply([Remove(each.id, each.version) for each in first.jobs()])
    wait_until(lambda: second.step() == 0 and not in_transit(old), "another to take over")
    assert second.drain() == []


def test_a_lost_reply_from_redis_strands_nothing(release, old, server):
    proxy = Proxy(server.port)
    process = release(source=f"redis://127.0.0.1:{proxy.port}/0")
    old.lpush("queue:mail", job(1))
    proxy.lose_reply_to(b"queue:mail", times=2)
    assert arguments(wait_until(process.drain, "the job")) == [{"user_id": 1}]
    assert (proxy.lost, in_transit(old)) == (2, 0)
    proxy.close()


@pytest.mark.slow
def test_while_the_store_is_down_the_backlog_stays_with_the_old_workers(release, old, own_redis):
    store = own_redis()
    process = release(url=store.url)
    process.drain()
    store.stop()
    old.lpush("queue:mail", *map(job, range(500)))
    for _ in range(2):
        with pytest.raises(duly.Unavailable):
            process.step()
    assert old.llen("queue:mail") >= 300
    store.start()
    assert len(wait_until(process.drain, "the store to be used again")) == 500


@pytest.mark.parametrize(
    ("system", "key", "message"),
    [(duly.Sidekiq, "queue:mail", job(1)), (duly.Celery, "mail", task(1))],
)
def test_nothing_is_taken_for_a_store_that_could_lose_it(
    release, old, server, own_redis, caplog, system, key, message
):
    store = own_redis("--appendonly", "no")
    process = release(system, f"{server.url}?durable=false", store.url)
    old.lpush(key, message)

    for _ in range(2):
        with pytest.raises(duly.Unavailable):
            process.step()

    assert (old.llen(key), in_transit(old)) == (1, 0)
    [line] = [it for it in caplog.records if it.message.startswith("messages left with")]
    assert "appendonly" in line.fields["error"]
    assert len(release(system, url=f"{store.url}?durable=false").drain()) == 1


def test_a_sidekiq_jobs_other_fields_and_its_cursor_become_headers(release, old):
    symbol = {"_aj_serialized": "ActiveJob::Serializers::SymbolSerializer", "value": "user"}
    cattr = [[symbol, {"_aj_globalid": "gid://shop/User/7"}]]  # As Sidekiq 8 writes it.
    old.hset(f"it-{'a' * 24}", mapping={"ex": 1, "c": '[41,"b"]', "rt": 2.5})
    old.lpush("queue:mail", job(1, name="Later", cattr=cattr, cattr_1={"a": 1}, apartment="acme"))
    release().drain()
    old.flushall()  # What was parked has all that it needs.

    [moved] = release(Later=welcome).drain()

    assert {k: v for k, v in meta_of(moved).headers.items() if k.startswith("sidekiq.")} == {
        "sidekiq.cattr": '{"user":"gid://shop/User/7"}',
        "sidekiq.cattr_1": '{"a":1}',
        "sidekiq.apartment": "acme",
        "sidekiq.cursor": '[41,"b"]',
    }


def test_a_celery_tasks_own_headers_stamps_and_limits_become_headers(release, old):
    given = {"tenant": "acme", "stamps": {"a": 1}, "timelimit": [9, None], "argsrepr": "(1,)"}
    old.lpush("mail", task(1, headers=given | {"shadow": None}))
    [moved] = release(duly.Celery).drain()
    assert {k: v for k, v in meta_of(moved).headers.items() if k.startswith("celery.")} == {
        "celery.tenant": "acme",
        "celery.stamps": '{"a":1}',
        "celery.timelimit": "[9,null]",
    }


def test_a_lock_that_only_ruby_could_release_is_reported_once(release, old, caplog):
    old.lpush("queue:mail", *(job(n, lock_digest=f"uniquejobs:{n}", retry=False) for n in (1, 2)))
    moved = release().drain()
    assert [meta_of(it).headers["sidekiq.retry"] for it in moved] == ["false", "false"]
    assert caplog.text.count("uniqueness lock") == 1


def test_a_sidekiq_jobs_expiry_is_kept(release, old):
    at = time.time() + 600
    old.lpush("queue:mail", job(1, expires_at=at), job(2, expires_at=round(1000 * at)))
    ends = [it.enqueued + meta_of(it).expires for it in release().drain()]
    assert ends == pytest.approx([at, at], abs=5)


def test_a_cancelled_iterable_job_is_set_aside_even_if_it_is_retried(release, old):
    old.hset(f"it-{'a' * 24}", "cancelled", round(time.time()) - 600)
    old.lpush("queue:mail", job(1))
    process = release()
    [dead] = process.drain()
    assert (dead.state, "cancelled in Sidekiq" in meta_of(dead).error) == ("dead", True)

    old.flushall()
    retry_dead(process.store, [dead])
    [ready] = process.jobs()
    process.store.apply([Move(ready.id, ready.version, State.BLOCKED, lane=lane_of(ready))])
    assert [each.state for each in release().drain()] == ["dead"]


@pytest.mark.parametrize("name", ["Welcome", "Unmapped"])
def test_an_iterable_job_that_ruby_cancels_after_its_move_is_cancelled(release, old, name):
    old.mset({f"other-{n}": n for n in range(2000)})
    old.zadd("schedule", {job(n, name=name, jid=f"j{n}"): time.time() + 3600 for n in (1, 2)})
    process = release()
    wait_until(lambda: len(process.drain()) == 2, "both to move")

    old.hset("it-j2", "cancelled", round(time.time()))

    [ended] = wait_until(
        lambda: [it for it in process.drain() if it.state == "cancelled"], "the cancellation"
    )
    assert meta_of(ended).headers["log.jid"] == "j2"


@pytest.mark.parametrize("denied", ["rpop", "hset", "hdel", "zrem", "evalsha"])
def test_a_user_with_too_few_rights_loses_and_repeats_nothing(release, old, server, denied, caplog):
    rights = ["+@read", "+@write", "+@scripting", "+select"]
    old.execute_command("ACL", "SETUSER", "duly", "on", f">{PASSWORD}", "~*", *rights, f"-{denied}")
    old.lpush("queue:mail", job(1))
    old.zadd("schedule", {job(2): time.time() + 60})
    process = release(source=server.url.replace("//", f"//duly:{PASSWORD}@"))
    for _ in range(3):
        process.step()
    complaint = caplog.records[0].fields["error"]
    assert "duly-moving:*" in complaint
    assert PASSWORD not in complaint
    old.execute_command("ACL", "SETUSER", "duly", f"+{denied}")
    wait_until(lambda: process.drain() and not old.exists("schedule", "queue:mail"), "both")
    assert arguments(process.jobs()) in ([{"user_id": n} for n in ns] for ns in ((1, 2), (2, 1)))


def test_a_full_redis_can_be_emptied(release, old):
    old.lpush("queue:mail", job(1))
    old.config_set("maxmemory", 1)
    assert arguments(release().drain()) == [{"user_id": 1}]


def test_a_jobs_own_expiry_runs_from_when_its_message_is_due(release, old):
    old.zadd("schedule", {job(1, name="Fleeting"): time.time() + 3600})
    process = release(Fleeting=welcome)
    [moved] = wait_until(process.drain, "the job to move")
    assert moved.enqueued + meta_of(moved).expires == pytest.approx(moved.due + 600, abs=5)


def test_a_message_that_gives_way_to_an_equal_job_is_logged(release, old, monkeypatch):
    lines = []
    monkeypatch.setattr(logs, "info", lambda message, **fields: lines.append(fields))
    old.lpush("queue:mail", job(1, name="Unique", jid="first"), job(1, name="Unique", jid="second"))
    [kept] = release(Unique=welcome).drain()
    assert lines == [{"job": "unique", "id": kept.id, "jid": "second"}]


def test_in_a_long_schedule_only_our_jobs_move_and_the_soonest_first(release, old):
    now = time.time()
    old.zadd("schedule", {job(n, queue="other"): now - 3600 + 4 * n for n in range(2500)})
    old.zadd("schedule", {job(1): now + 5, job(2): now + 10**6, job(3): now - 60, "garbage": 1})
    process = release()
    process.step()
    assert {"user_id": 1} in arguments(process.jobs())
    wait_until(lambda: len(process.drain()) == 3, "the rest")
    due = sorted(each.due - now for each in process.jobs())
    assert due == pytest.approx([-60, 5, 10**6], abs=0.01)
    assert old.zcard("schedule") == 2501


def test_an_unmapped_job_is_parked_with_its_time_until_code_maps_it(release, old):
    due = time.time() + 3600
    old.zadd("schedule", {job(7, name="Later"): due})
    [parked] = release().drain()
    assert (parked.state, parked.name) == ("blocked", "sidekiq/mail/Later")
    assert parked.payload.decode() == job(7, name="Later")
    [moved] = release(Later=welcome).drain()
    assert (moved.state, moved.name, moved.payload) == ("scheduled", "later", b'{"user_id":7}')
    assert moved.due == pytest.approx(due, abs=0.01)


def test_a_message_with_wrong_arguments_is_dead_until_it_is_retried_on_code_that_it_fits(
    release, old
):
    def mended(user_id: int, locale: str): ...

    def retry(process):
        retry_dead(process.store, process.jobs())
        [ready] = process.jobs()
        process.store.apply([Move(ready.id, ready.version, State.BLOCKED, lane=lane_of(ready))])
        return process.drain()

    old.lpush("queue:mail", job(7, "fr"))
    [dead] = release().drain()
    assert (dead.state, dead.payload.decode()) == ("dead", job(7, "fr"))
    assert "don't fit welcome: too many positional arguments" in meta_of(dead).error
    assert [each.state for each in retry(release())] == ["dead"]
    assert arguments(retry(release(Welcome=mended))) == [{"user_id": 7, "locale": "fr"}]


@pytest.mark.parametrize("system", [duly.Sidekiq, duly.Celery])
def test_nothing_unreadable_is_lost_or_holds_up_the_rest(release, old, system):
    common = [b"", b"\xff\x00", b"[]", b"{}", b'{"args":' + b"[" * 100_000]
    if system is duly.Sidekiq:
        key, good = "queue:mail", job(1)
        bad = [job("x"), job(), job(1, bid="b"), job(1, encrypt=True), job(1, args={})]
        bad += [job(name="Sidekiq::ActiveJob::Wrapper"), job("x" * 2**20), job(float("nan"))]
        bad += [job(1, cattr={"a": "x" * 70_000})]
    else:
        key, good = "mail", task(1)
        bad = [task(1, headers=each) for each in ({"eta": "soon"}, {"eta": "9999-01-01"})]
        bad += [task(1, headers={"task": ""}), task(1, headers={"compression": "gzip"})]
        bad += [task({"__type__": kind, "__value__": 1}) for kind in ("money", "uuid")]
        bad += [task(1, extra=2), task(1, name="celery.chord_unlock")]
    bad = common + [each.encode() for each in bad]
    old.lpush(key, *bad, good)
    jobs = release(system).drain()
    dead = [each for each in jobs if each.state == "dead"]
    assert sorted(each.payload for each in dead) == sorted(bad)
    assert all(meta_of(each).error for each in dead)
    assert arguments(each for each in jobs if each not in dead) == [{"user_id": 1}]


@pytest.mark.slow
def test_a_message_too_large_for_one_job_is_kept_in_parts(release, old, url):
    message = job("x" * 17 * 2**20).encode()
    old.lpush("queue:mail", message)
    parts = sorted(release(url=url).drain(), key=lambda part: part.id)
    assert b"".join(part.payload for part in parts) == message
    assert "part 5 of 5" in meta_of(parts[-1]).error


def test_a_jobs_own_rules_hold(release, old):
    old.lpush("queue:mail", *(job(n, name="Unique") for n in (1, 1, 2)))
    assert arguments(release(Unique=welcome).drain()) == [{"user_id": 1}, {"user_id": 2}]


def test_active_jobs_keywords_may_fill_parameters_or_one_hash(release, old):
    def by_name(price: Decimal, *, city: str): ...

    def as_one(price: Decimal, address: Address): ...

    price = {"_aj_serialized": "ActiveJob::Serializers::BigDecimalSerializer", "value": "1.10"}
    given = [price, {"city": "Oslo", "_aj_ruby2_keywords": ["city"]}]
    for name in ("ByName", "AsOne"):
        inner = {"job_class": name, "arguments": given}
        old.lpush("queue:mail", job(inner, name="Sidekiq::ActiveJob::Wrapper", wrapped=name))
    assert arguments(release(ByName=by_name, AsOne=as_one).drain()) == [
        {"price": "1.10", "city": "Oslo"},
        {"price": "1.10", "address": {"city": "Oslo"}},
    ]


@pytest.mark.parametrize(
    ("system", "key", "message", "old_id"),
    [(duly.Sidekiq, "queue:mail", job(7), "a" * 24), (duly.Celery, "mail", task(7), "one")],
    ids=["sidekiq", "celery"],
)
def test_a_job_names_the_message_that_it_came_from(release, old, system, key, message, old_id):
    old.lpush(key, message)
    [stored] = release(system).drain()
    origin = meta_of(stored).enqueued_by
    assert enqueuer(origin) == f"a {system.__name__} message for Welcome"
    assert origin.id == old_id


def test_a_celery_value_never_turns_into_text_unnoticed(release, old):
    def untyped(rows): ...

    def as_text(rows: list[dict[str, str]]): ...

    message = [{"at": {"__type__": "date", "__value__": "2027-01-31"}}]
    old.lpush("mail", task(message))
    [stored] = release(duly.Celery, Welcome=untyped).drain()
    assert Signature(untyped, "job").unpack(stored.payload)[1] == {
        "rows": [{"at": date(2027, 1, 31)}]
    }
    old.lpush("mail", task(message))
    jobs = release(duly.Celery, Welcome=as_text).drain()
    assert any("Expected `str`, got `date`" in (meta_of(it).error or "") for it in jobs)


@pytest.mark.parametrize("denied", ["client", "publish", "rpush", "zrem"])
def test_a_dead_workers_task_stays_whole_until_the_user_may_restore_it(
    release, old, server, monkeypatch, caplog, denied
):
    monkeypatch.setattr(timing, "LEASE", 0.001)
    monkeypatch.setattr(workers, "_DISCOVERY", 0)  # There is no worker to wait for.
    rights = ["~*", "&*", "+@all", f"-{denied}"]
    old.execute_command("ACL", "SETUSER", "duly", "on", f">{PASSWORD}", *rights)
    old.hset("unacked", "tag", f'[{task(1)}, "", "mail"]')
    old.zadd("unacked_index", {"tag": time.time()})
    old.lpush("mail", task(2))
    process = release(duly.Celery, server.url.replace("//", f"//duly:{PASSWORD}@"))

    process.step()
    assert (arguments(process.jobs()), old.hlen("unacked")) == ([{"user_id": 2}], 1)
    assert "can't be moved" in caplog.text

    old.execute_command("ACL", "SETUSER", "duly", f"+{denied}")
    wait_until(lambda: process.step() == 0, "it to move")
    assert (len(process.jobs()), old.exists("unacked", "unacked_index", "mail")) == (2, 0)


def test_a_list_with_a_colon_is_a_priority_only_if_celery_says_so(release, old):
    old.lpush("mail:3", task(3, properties={"priority": 3}))
    old.lpush("mail:6", task(6))
    assert release(duly.Celery).drain() == []
    old.sadd("_kombu.binding.mail", "mail::mail", "mail:6::mail:6")
    [moved] = release(duly.Celery).drain()
    assert (moved.payload, moved.priority, old.llen("mail:6")) == (b'{"user_id":3}', -3, 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"source": "redis://127.0.0.1:1"}, "duly.Sidekiq"),
        ({"queues": "mail"}, "must list"),
        ({"queues": []}, "must list"),
        ({"jobs": {}}, "must map"),
        ({"jobs": {"Welcome": welcome}}, "@app.job"),
    ],
)
def test_a_mistake_in_consume_is_named(mistake, words):
    app = duly.App()
    given = {"source": duly.Celery("amqp://127.0.0.1:1"), "queues": ["mail"]}
    given["jobs"] = {"Welcome": app.job(within="5m")(welcome)}
    given |= mistake
    source = given.pop("source")
    with pytest.raises(duly.InvalidJob, match=words):
        app.consume(source, **given)


def test_no_password_is_shown():
    url = f"amqp://user:{PASSWORD}@127.0.0.1:1"
    with pytest.raises(duly.InvalidArguments, match="starts with redis://") as caught:
        duly.Sidekiq(url)
    assert PASSWORD not in f"{caught.value} {duly.Celery(url)}"


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ([datetime.now(UTC)], {}, "plain JSON"),
        ([{1: 2}], {}, "plain JSON"),
        ([], {"queue": ""}, "can't name"),
        ([], {"at": datetime.fromisoformat("2027-01-31")}, "time zone"),
        ([], {"at": datetime.now(UTC), "delay": 1}, "only one"),
    ],
)
def test_what_sidekiq_could_not_use_is_refused(args, options, words):
    with pytest.raises(duly.InvalidArguments, match=words):
        duly.Sidekiq("redis://127.0.0.1:1").enqueue("Chore", *args, **options)


def test_a_delay_for_sidekiq_counts_from_the_enqueue(server, old):
    duly.Sidekiq(server.url).enqueue("Chore", delay="1h")
    [(pushed, due)] = old.zrange("schedule", 0, -1, withscores=True)
    assert due == pytest.approx(json.loads(pushed)["created_at"] + 3600, abs=0.001)


def test_a_failed_enqueue_says_whether_sidekiq_may_have_the_job(server, old):
    proxy = Proxy(server.port)
    sidekiq = duly.Sidekiq(f"redis://127.0.0.1:{proxy.port}/0")
    proxy.lose_reply_to(b"queue:default")
    with pytest.raises(duly.Unavailable, match="may not be stored") as caught:
        sidekiq.enqueue("Chore")
    [pushed] = old.lrange("queue:default", 0, -1)
    assert json.loads(pushed)["jid"] == caught.value.job_id
    proxy.close()
    with pytest.raises(duly.Unavailable, match="was not enqueued") as caught:
        duly.Sidekiq(f"redis://:{PASSWORD}@127.0.0.1:{proxy.port}/0").enqueue("Chore")
    assert PASSWORD not in str(caught.value)
    assert caught.value.job_id is None


def test_a_moved_job_is_announced_once_though_its_message_is_taken_twice(release, old, monkeypatch):
    one, events = release(), []
    one.app.on("enqueued")(events.append)
    old.lpush("queue:mail", job(7), job(8, name="Unknown"))
    with monkeypatch.context() as patch:
        patch.setattr(mover.Mover, "_cancel", die)
        with pytest.raises(Killed):
            one.step()
    one.drain()
    assert [(it.job, it.arguments) for it in events] == [("welcome", {"user_id": 7})]
