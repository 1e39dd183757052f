"""Against records written here: those of Sidekiq 7 and 8, and those that no Sidekiq would write."""

import json
import re
import time
from contextlib import closing

import httpx2
import pytest

import duly
from duly.admin.queues import status
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.platforms.protocol import Fleet, Platform
from duly.autoscale.platforms.scalingo import Scalingo
from duly.cli.foreign import open_subject
from duly.interop.foreign.layout import target_in
from duly.model.errors import Unavailable
from duly.runtime import timing
from duly.stores.workers import live_workers
from tests.support.scalingo import FakeScalingo
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

WRAPPERS = {
    7: "ActiveJob::QueueAdapters::SidekiqAdapter::JobWrapper",
    8: "Sidekiq::ActiveJob::Wrapper",
}
GARBAGE = [
    b"",
    b"\xff\x00",
    b"[]",
    b"null",
    b"[" * 100_000,
    b'{"queue": 3}',
    b'{"enqueued_at": "yesterday"}',
    b'{"enqueued_at": 1e999}',
    b'{"enqueued_at": -1e308}',
    b'{"enqueued_at": 1}',
]


class Records:
    def __init__(self, server):
        self.server, self.url, self.redis, self.version = server, server.url, server.client(), 8
        self._made = 0

    def job(self, queue, **times):
        self._made += 1
        job = {"class": WRAPPERS[self.version], "wrapped": "MailJob", "args": [{"arguments": [1]}]}
        job |= {"queue": queue, "jid": f"{self._made:024x}", "retry": True}
        ago = {name: time.time() - age for name, age in times.items()}
        return json.dumps(
            job | {k: int(1000 * v) if self.version == 8 else v for k, v in ago.items()}
        )

    def push(self, queue, *ages):
        self.redis.sadd("queues", queue)
        for age in ages:
            self.redis.lpush(f"queue:{queue}", self.job(queue, created_at=9000, enqueued_at=age))

    def put_off(self, key, queue, due_in, count=1):
        jobs = [self.job(queue, created_at=9000) for _ in range(count)]
        self.redis.zadd(key, dict.fromkeys(jobs, time.time() + due_in))

    def beat(self, host, queues, running=(), quiet=False, lasts=60):
        identity, weights = f"{host}:7:0123456789ab", dict.fromkeys(queues, 0)
        info = {"hostname": host, "pid": 7, "concurrency": 5, "identity": identity}
        if self.version == 8:
            info["capsules"] = {"default": {"concurrency": 5, "mode": "strict", "weights": weights}}
        else:
            info |= {"queues": queues, "weights": [weights]}
        fields = {"info": json.dumps(info), "busy": len(running), "beat": time.time(), "rss": 2048}
        if self.version == 8:  # As from 8.1.2.
            fields |= {"concurrency": info.pop("concurrency"), "info": json.dumps(info)}
        self.redis.sadd("processes", identity)
        self.redis.hset(identity, mapping=fields | {"quiet": json.dumps(quiet)})
        self.redis.expire(identity, lasts)
        self.redis.delete(f"{identity}:work")
        for thread, queue in enumerate(running):
            run = {"queue": queue, "payload": self.job(queue), "run_at": int(time.time()) - 40}
            self.redis.hset(f"{identity}:work", thread, json.dumps(run))
        return identity

    def signals(self, identity):
        return self.redis.lrange(f"{identity}-signals", 0, -1)


class Counter(Platform):
    def __init__(self, **counts):
        self.counts = counts

    def look(self, pool):
        return Fleet([f"{pool}.{n}" for n in range(self.counts.get(pool, 0), 0, -1)])

    def scale(self, pool, count):
        self.counts[pool] = count


@pytest.fixture
def records(own_redis):
    return Records(own_redis("--appendonly", "no"))


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """Every look is a fresh one, and all that watch share their records."""
    monkeypatch.setattr(timing, "HEARTBEAT", 0)
    monkeypatch.setattr(timing, "PLATFORM_POLL", 0)
    monkeypatch.setenv("DULY_URL", f"sqlite:///{tmp_path}/records.db")
    opened = []

    def watch(url, within=None, pools=None, least=None, most=None):
        opened.append(open_subject(None, url, None, within, pools, least, most))
        return opened[-1]

    yield watch
    for subject in opened:
        subject.core.store.close()


def queues(subject):
    return {row.name: row for row in status(subject.core)}


def decide_once(subject, platform):
    made = []
    core, pools, drainer = subject
    loop = Autoscaler(
        core, platform, tick=5, drainer=drainer, pools=pools, on_decisions=made.extend
    )
    loop.step()
    loop.release()
    return {decision.pool: decision for decision in made}


@pytest.mark.parametrize("version", [7, 8])
def test_later_versions_are_read(records, watch, version):
    records.version, began = version, time.time()
    records.push("mail", 120, 60, 1)
    records.put_off("schedule", "mail", 3600, 2)
    records.put_off("retry", "mail", 600)
    records.put_off("dead", "mail", -600, 4)
    records.beat("worker.1", ["mail", "search"], running=["mail", "mail", "search"])
    records.beat("worker.2", ["mail"], running=["mail"], quiet=True)

    subject = watch(records.url)
    mail, search = queues(subject).values()

    assert (mail.ready, mail.running, mail.scheduled, mail.dead, mail.workers) == (3, 3, 3, 4, 1)
    assert 120 <= mail.latency <= 120.01 + time.time() - began
    assert (search.latency, search.running, search.workers, mail.estimated) == (0, 1, 1, False)
    stats = subject.core.metrics.stats()
    assert 40 <= stats.now - stats.queues["search"].running[0][0] <= 41 + time.time() - began


def test_a_killed_process_is_no_worker(records, watch):
    records.beat("worker.1", ["mail"], lasts=20)
    records.redis.delete(records.beat("worker.2", ["mail"]))
    assert queues(watch(records.url))["mail"].workers == 0


@pytest.mark.parametrize("key", ["schedule", "retry"])
def test_the_first_decision_wakes_a_pool_for_what_only_a_set_holds(records, watch, key):
    records.put_off(key, "mail", -90)
    records.put_off(key, "search", 10)
    records.put_off(key, "yearly", 10**7, 3000)
    platform, subject = Counter(), watch(records.url)

    decide_once(subject, platform)

    assert platform.counts == {"mail": 1, "search": 1}
    assert queues(subject)["mail"].latency >= 90
    assert queues(subject)["yearly"].scheduled == 3000


NIGHTLY = '{"cron": "0 3 * * *", "class": "Report", "queue": "reports"}'
CRON_JOB = ["cron", "every day at 3", "message", '{"class": "Report", "queue": "reports"}']


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        (
            "sidekiq-cron",
            [("SADD", "cron_jobs:shop", "cron_job:shop:a"), ("HSET", "cron_job:shop:a", *CRON_JOB)],
            ("HSET", "cron_job:shop:a", "status", "disabled"),
        ),
        (
            "sidekiq-scheduler",
            [("HSET", "schedules", "a", NIGHTLY)],
            ("HSET", "sidekiq-scheduler:states", "a", '{"enabled": false}'),
        ),
        (
            "sidekiq-scheduler",
            [
                ("HSET", "shop:schedules", "a", '{"every": ["5m"], "queue": "reports"}'),
                ("HSET", "shop:sidekiq-scheduler:next_times", "a", "2027-01-31 09:00:00 UTC"),
                ("SET", "schedules", "the app's own"),
            ],
            ("HSET", "shop:schedules", "a", '{"every": ["5m"], "enabled": false}'),
        ),
        ("Sidecloq", [("HSET", "sidecloq_schedule", "a", NIGHTLY)], ("DEL", "sidecloq_schedule")),
        (
            "Sidekiq Enterprise",
            [("SET", "periodic-version", "v"), ("SADD", "loops-v", "a")],
            ("SET", "periodic-version", "w"),
        ),
    ],
)
def test_a_pool_keeps_a_worker_while_a_scheduler_needs_one(records, watch, name, on, off):
    for command in on:
        records.redis.execute_command(*command)
    subject = watch(records.url, pools=["a=mail", "b=reports,default"], least=["0"])
    platform = Counter()

    assert name in decide_once(subject, platform)["b"].reason
    assert platform.counts == {"b": 1}

    records.redis.execute_command(*off)
    assert decide_once(subject, platform)["b"].min == 0


def test_another_pool_keeps_the_scheduler_up_if_its_queues_own_may_not(records, watch):
    records.redis.hset("schedules", "a", NIGHTLY)
    platform = Counter()
    decide_once(watch(records.url, pools=["a=reports", "b=mail", "c=sms"], most=["a=0"]), platform)
    assert platform.counts == {"b": 1}


@pytest.mark.parametrize("option", ["", "?durable=false"])
def test_a_stock_redis_is_watched_and_keeps_the_records(records, local, option):
    records.push("mail", 1)
    url = records.url + option
    flags = ["--sidekiq", url, "--once", "--json", "--platform", "command", "--command", "true"]

    done = local.cli("autoscale", *flags, DULY_URL=url)

    assert [it["workers"] for it in json.loads(done.stdout)["decisions"]] == [1]
    assert "appendonly" not in done.stderr


def test_a_retry_with_the_score_zero_waits_from_when_it_is_first_seen(records, watch):
    records.redis.zadd("retry", {records.job("mail"): 0})
    began, subject = time.time(), watch(records.url)
    wait_until(lambda: queues(subject)["mail"].latency > 0.2, "its wait to grow")
    assert queues(subject)["mail"].latency <= time.time() - began


def test_the_first_decision_keeps_a_busy_fleet_whose_run_time_is_unknown(records, watch):
    pool = "within_1_hour"
    records.push(pool, *[1] * 50)
    processes = [records.beat(f"{pool}.{n}", [pool], running=[pool] * 5) for n in (1, 2, 3)]
    platform = Counter(within_1_hour=3)

    assert decide_once(watch(records.url), platform)[pool].workers == 3
    assert not any(map(records.signals, processes))


@pytest.mark.parametrize("key", ["queue:within_1_hour", "schedule"])
def test_a_job_just_taken_keeps_its_worker_until_the_next_heartbeat(records, watch, key):
    pool, platform = "within_1_hour", Counter(within_1_hour=1)
    process = records.beat(f"{pool}.1", [pool], lasts=55)
    if key == "schedule":
        records.put_off(key, pool, -1)
    else:
        records.push(pool, 1)
    subject = watch(records.url)
    assert queues(subject)[pool].workers == 1
    records.redis.delete(key)

    assert decide_once(subject, platform)[pool].workers == 1
    assert records.signals(process) == []

    def is_let_go():
        records.beat(f"{pool}.1", [pool])
        return decide_once(subject, platform)[pool].workers == 0

    wait_until(is_let_go, "a heartbeat with no job to free it")


def test_the_next_autoscaler_restarts_a_process_that_the_last_one_quieted(records, watch):
    ours, platform = records.beat("mail.1", ["mail"]), Counter(mail=1, search=1)
    theirs = records.beat("search.1", ["search"], quiet=True)
    decide_once(watch(records.url, least=["search=1"], most=["mail=0"]), platform)
    assert (records.redis.rpop(f"{ours}-signals"), platform.counts["mail"]) == (b"TSTP", 1)
    records.beat("mail.1", ["mail"], quiet=True)

    decide_once(watch(records.url, least=["1"]), platform)

    assert (records.signals(ours), records.signals(theirs)) == ([b"TERM"], [])


@pytest.mark.parametrize("host", ["my-shop-mail-2", "mail-2"], ids=["host name", "DYNO"])
def test_on_scalingo_an_idle_process_is_quieted_and_removed_beside_a_busy_one(
    records, watch, monkeypatch, host
):
    busy = records.beat("my-shop-mail-1", ["mail"], running=["mail"])
    idle, other_apps = (records.beat(name, ["mail"]) for name in (host, "staging-mail-2"))
    with FakeScalingo({"mail": None}) as fake:
        monkeypatch.setattr(timing, "HEARTBEAT", 1e-6)  # The API's rate limit is divided by it.
        fake.app = "my-shop"
        fake.set("mail", 2)
        for name, value in fake.settings().items():
            monkeypatch.setenv(name, value)

        decide_once(watch(records.url, most=["1"]), Scalingo())
        assert [records.signals(it) for it in (busy, idle, other_apps)] == [[], [b"TSTP"], []]
        assert fake.writes() == []

        records.beat(host, ["mail"], quiet=True)
        decide_once(watch(records.url, most=["1"]), Scalingo())
        wait_until(lambda: fake.counts == {"mail": 1}, "the idle container to go")


def test_a_quieted_process_with_a_long_job_does_not_stand_in_for_a_worker(records, watch):
    records.beat("mail.1", ["mail"], running=["mail"])
    platform = Counter(mail=1)
    decide_once(watch(records.url, most=["0"]), platform)
    process = records.beat("mail.1", ["mail"], running=["mail"], quiet=True)
    records.redis.delete(f"{process}-signals")
    records.push("mail", 600)

    subject = watch(records.url, least=["1"])
    for _ in range(2):  # The first finds out who quieted it.
        decide_once(subject, platform)

    assert (platform.counts, records.signals(process)) == ({"mail": 2}, [])


def test_a_busy_process_is_not_removed_before_it_can_report_after_an_outage(records, watch):
    records.beat("mail.1", ["mail"], running=["mail"])
    subject, platform = watch(records.url, most=["0"]), Counter(mail=1)
    records.server.stop()
    with pytest.raises(Unavailable):
        queues(subject)
    assert records.server.start()

    decide_once(subject, platform)
    assert platform.counts == {"mail": 1}

    records.beat("mail.1", ["mail"], quiet=True)
    decide_once(subject, platform)
    assert platform.counts == {"mail": 0}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("within_5_seconds", 5),
        ("less_than_five_minutes", 300),
        ("less_than_twenty_four_hours", 86400),
        ("within_30_seconds_high_memory", 30),
        ("mailers_within_1_hour_30_minutes", 5400),
        ("withinHalfAnHour", 1800),
        ("latency-5m", 300),
        ("1h_sla", 3600),
        ("within_0_seconds", 1),
        ("default", None),
        ("under_18_users", None),
        ("within_5", None),
        ("within_99999999999999999999_days", None),
    ],
)
def test_a_target_is_read_from_a_name(name, target):
    assert target_in(name) == target


def test_flags_give_targets_pools_and_bounds(records, watch):
    for queue in ("within_5_seconds", "less_than_five_minutes", "mail", "other"):
        records.push(queue)
    within = ["mail=90s", "less_than_five_minutes=1h"]
    pools = ["fast=within_5_seconds", "slow=mail", "slow=less_than_five_minutes,new"]

    made = decide_once(watch(records.url, within, pools, ["slow=2"], ["4", "slow=7"]), Counter())

    assert {
        pool: (it.min, it.max, [(queue.name, queue.within) for queue in it.queues])
        for pool, it in made.items()
    } == {
        "fast": (1, 4, [("within_5_seconds", 5)]),
        "slow": (2, 7, [("mail", 90), ("less_than_five_minutes", 3600), ("new", None)]),
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"within": ["mail"]}, "written like --within mail=5m"),
        ({"within": ["mail=soon"]}, "not a duration"),
        ({"within": ["ma\udcffil=5m"]}, "can't name a queue"),
        ({"pools": ["worker=mail,3"]}, "no weights"),
        ({"pools": ["a=mail", "b=mail"]}, "given to --pool twice"),
        ({"pools": ["a=mail"], "most": ["mail=3"]}, "'mail' is none"),
        ({"least": ["-1"]}, "must be like 3 or mail=3"),
        ({"most": ["0" * 30 + "99999"]}, "at most 10,000"),
        ({"least": ["3"], "most": ["2"]}, "above the maximum"),
    ],
)
def test_a_flag_that_cannot_be_used_says_why(shared_redis, watch, flags, message):
    with pytest.raises(duly.InvalidArguments, match=message):
        watch(shared_redis.url, **flags)


def fill_with_garbage(records):
    for number, text in enumerate(GARBAGE):
        records.push(f"bad{number}")
        records.redis.lpush(f"queue:bad{number}", text, text)
        for key in ("schedule", "retry", "dead"):
            records.redis.zadd(key, {text: [0, "inf", "-inf", -1e300][number % 4]})
        identity = records.beat(f"odd.{number}", [])
        records.redis.hset(identity, mapping=dict.fromkeys(("busy", "beat", "rss"), text))
        records.redis.hset(f"{identity}:work", "thread", text)
        records.redis.hset(records.beat(f"broken.{number}", []), "info", text)
    records.redis.hset(f"{identity}:work", "other", '{"queue": "mail", "run_at": -1e308}')
    records.redis.hset(identity, "info", '{"hostname": "a", "concurrency": -3, "queues": ["mail"]}')
    records.redis.sadd("queues", b"", b"a\0b", b"\x1b[2J", b"x" * 5000)
    records.push("mail", 120)
    records.redis.lpush("queue:mail", *GARBAGE)


def test_garbage_is_counted_as_jobs_and_hides_no_others(records, watch, url, monkeypatch):
    monkeypatch.setenv("DULY_URL", url)
    fill_with_garbage(records)
    subject, platform = watch(records.url), Counter()

    decide_once(subject, platform)
    found = queues(subject)

    bad = [f"bad{number}" for number in range(len(GARBAGE))]
    assert platform.counts == dict.fromkeys([*bad, "default"], 1) | {"mail": 2}
    assert all(found[name].ready == 2 and found[name].estimated for name in bad)
    assert max(found.values(), key=lambda queue: queue.latency).name == "mail"
    assert (120 <= found["mail"].latency < 300, found["mail"].estimated) == (True, False)


def test_every_page_and_link_works_over_garbage(records, local):
    fill_with_garbage(records)
    records.push("reports/daily", 1)
    assert "latency is an estimate" in local.cli("status", "--sidekiq", records.url).stdout
    url = local.web("--sidekiq", records.url)
    with closing(httpx2.Client(base_url=url, timeout=30, trust_env=False)) as web:
        paths = {*re.findall(r'href="(/[^"]*)"', web.get("/").text), "/queues/mail?since=90d"}
        assert {"/queues/bad0", "/queues/reports/daily", "/workers"} <= paths
        for path in [*paths, "/api/overview", "/api/workers", "/api/queues/mail"]:
            assert web.get(path).status_code == 200, path
        assert "duly_store_up 1.0" in web.get("/metrics").text


def test_the_count_follows_a_queue_from_its_first_job_and_is_refused_in_an_outage(
    records, local, receiver
):
    url = local.web("--sidekiq", records.url, DULY_ALERT_WEBHOOK=receiver.url)
    with closing(httpx2.Client(base_url=url, timeout=30, trust_env=False)) as web:
        assert "Sidekiq has no queues here" in web.get("/").text
        assert "duly_store_up 1.0" in web.get("/metrics").text
        assert web.get("/api/scale/within_1_minute").status_code == 404

        def count(pool):
            return web.get(f"/api/scale/{pool}").json().get("workers")

        records.push("mail")
        wait_until(lambda: count("mail") == 0, "a count of zero")
        records.push("within_1_minute", 120)
        wait_until(lambda: count("within_1_minute") == 1, "a count of one")
        wait_until(lambda: receiver.statuses("late") == ["firing"], "an alert")

        records.server.stop()
        wait_until(lambda: web.get("/api/scale/mail").status_code == 503, "a refusal")
        assert "duly_store_up 0.0" in web.get("/metrics").text
        assert web.get("/").status_code == 503
        wait_until(lambda: receiver.statuses("unreachable") == ["firing"], "an alert")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "not a Redis URL"),
        ("{password}@{address}", "not a Redis URL"),
        ("http://:{password}@{address}", "not a Redis URL"),
        ("redis://:{password}@{address}/one", "not a Redis URL"),
        ("redis://:{password}#1@{address}", "percent-encode"),
        ("redis://{address}?pasword={password}", "the options are"),
        ("redis+sentinel://:{password}@{address}/main", "through Sentinel"),
        ("redis://:{password}@{address},{address}", "as a cluster"),
        ("redis://{address}", "Check the user and password"),
        ("redis://:{password}-not@{address}", "Check the user and password"),
        ("redis://:{password}@{address}/99", "out of range"),
    ],
)
def test_a_wrong_url_says_why_and_shows_no_password(own_redis, watch, url, message):
    server = own_redis("--requirepass", PASSWORD)
    with pytest.raises(duly.Error, match=message) as raised:
        queues(watch(url.format(password=PASSWORD, address=f"127.0.0.1:{server.port}")))
    assert PASSWORD not in str(raised.value)


def test_commands_refuse_in_a_line_and_show_no_password(records, local):
    url = records.url.replace("//", f"//nobody:{PASSWORD}@")
    assert "no queues here" in local.cli("status", "--sidekiq", records.url).stderr
    assert "Give a --platform" in local.refusal("autoscale", "--sidekiq", records.url)
    for command in (["status"], ["autoscale", "--once", "--dry-run"]):
        refusal = local.refusal(*command, "--sidekiq", url, status=1)
        assert ("can't be read" in refusal, PASSWORD in refusal) == (True, False)


def test_a_database_that_holds_something_else_is_refused(records, watch):
    records.redis.set("queues", "three")
    with pytest.raises(Unavailable, match="Check the database's number"):
        queues(watch(records.url))


def test_a_user_that_may_only_read_can_watch_and_one_that_may_signal_can_scale_in(records, watch):
    def allow(rule):
        records.redis.execute_command("ACL", "SETUSER", "duly", "on", f">{PASSWORD}", *rule.split())

    url = records.url.replace("//", f"//duly:{PASSWORD}@")
    process, platform = records.beat("mail.1", ["mail"]), Counter(mail=1)
    allow("~* +ping")
    with pytest.raises(Unavailable, match=r"Allow this user \+@read"):
        queues(watch(url))

    allow("+@read +multi +exec +select")
    subject = watch(url, most=["0"])
    assert [worker.slots for worker in live_workers(subject.core.metrics.stats()).values()] == [5]
    assert "*-signals" in decide_once(subject, platform)["mail"].trouble
    assert platform.counts == {"mail": 1}

    allow("+lrem +lpush +expire")
    assert not decide_once(subject, platform)["mail"].trouble
    assert records.signals(process) == [b"TSTP"]


def test_a_self_signed_server_is_read_only_when_the_url_allows_it(rack, watch):
    certificates = rack.certificates()
    server = rack.start("tls-auth-clients no", tls=certificates)
    server.do("SADD", "queues", "mail")
    url = f"rediss://{server.address}"

    with pytest.raises(Unavailable, match="ssl_cert_reqs=none"):
        queues(watch(url))
    for option in (certificates.trusting, "ssl_cert_reqs=CERT_NONE&decode_responses=true"):
        assert list(queues(watch(f"{url}?{option}"))) == ["mail"]


def test_a_watched_server_must_match_the_ca_that_is_given(rack, watch, monkeypatch):
    certificates = rack.certificates()
    server = rack.start("tls-auth-clients no", tls=certificates)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca))  # As if a public CA had signed it.
    with pytest.raises(Unavailable, match="certificate"):
        queues(watch(f"rediss://{server.address}?{rack.certificates().trusting}"))


def test_status_says_why_a_pool_cannot_be_scaled(local):
    local.cli("autoscale", "--once", "--platform", "command", "--command", "false", status=1)
    assert "The pool within_5_seconds can't be scaled. `false" in local.cli("status").stdout
