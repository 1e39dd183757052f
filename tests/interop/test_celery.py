"""Against real Celery, on Redis and on RabbitMQ."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import celery
import httpx2
import kombu
import pytest
import redis

from duly.autoscale.policies.rules import Override, write_override
from duly.interop.celery import workers
from duly.interop.celery.system import Celery
from duly.model.errors import InvalidArguments
from duly.runtime import timing
from duly.stores import open_store
from tests.support.celery_app import CeleryApp
from tests.support.project import json_lines
from tests.support.rabbit import RabbitServer, kill_family
from tests.support.redis_shapes import quiet_port
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

TIMEOUT = 90
slow = pytest.mark.slow
on_redis = pytest.mark.parametrize("site", ["redis"], indirect=True)
on_rabbit = pytest.mark.parametrize("site", ["rabbit"], indirect=True)

# A --command. Like Heroku, it removes the highest numbers, and a task has little time to end.
DYNOS = """
import json, os, signal, subprocess, sys
from pathlib import Path

verb, pool, *rest = sys.argv[1:]
state = Path(f"{pool}.pids")
pids = state.read_text().split() if state.exists() else []
if verb == "workers":
    print(*(f"{pool}.{number}" for number in range(len(pids), 0, -1)))
    sys.exit()
count = int(rest[0])
while len(pids) < count:
    name = f"{pool}.{len(pids) + 1}"
    with open(f"{name}.log", "a") as log:
        command, environment = json.loads(Path("dynos.json").read_text()), {"DYNO": name}
        how = {"stdout": log, "stderr": log, "start_new_session": True}
        pids.append(str(subprocess.Popen(command, env=os.environ | environment, **how).pid))
while len(pids) > count:
    os.killpg(int(pids.pop()), signal.SIGKILL)
state.write_text(" ".join(pids))
with open("dynos.log", "a") as log:
    log.write(json.dumps({"count": count}) + "\\n")
"""


class Site:
    """A team's Celery app and its broker, with no Duly app."""

    def __init__(self, project, server, url):
        self.project, self.server, self.url = project, server, url
        self.app = CeleryApp(project.folder, url)
        self.settings = {"DULY_APP": None, "CELERY_BROKER_URL": url}
        self.is_rabbit = url.startswith("amqp")
        self._processes = []

    def use_management_api(self):
        if self.is_rabbit:
            self.settings["DULY_RABBITMQ_API"] = self.server.api

    def expect_no_workers(self):
        """Commands then don't wait a second for replies."""
        with (self.project.folder / "site" / "sitecustomize.py").open("a") as file:
            file.write("\nfrom duly.interop.celery import workers\nworkers._DISCOVERY *= 0\n")

    def worker(self, name, *queues, **how):
        command, environment = self.app.command(*queues, **how), self.app.environment(name)
        self._processes.append(subprocess.Popen(command, cwd=self.app.folder, env=environment))
        return self._processes[-1]

    def cli(self, *arguments, **how):
        done = self.project.cli(*arguments, "--celery", self.url, **self.settings, **how)
        assert PASSWORD not in done.stdout + done.stderr
        return done

    def status(self, *flags):
        return by_name(json.loads(self.cli("status", "--json", *flags).stdout))

    def start(self, *arguments, **environment):
        return self.project.start(*arguments, "--celery", self.url, **self.settings | environment)

    def watch(self, *flags):
        """Gives a function that waits for a queue's row to have the given figures."""
        self.watcher = self.start("status", "--watch", "--json", *flags)

        def wait_for(queue, **figures):
            seen = len(json_lines(self.watcher.log))

            def row():
                rows = [by_name(it).get(queue, {}) for it in json_lines(self.watcher.log)[seen:]]
                return next((it for it in rows if it and figures.items() <= it.items()), None)

            return wait_until(row, f"{queue} to have {figures}", TIMEOUT)

        return wait_for

    def autoscale(self, *queues, most=2):
        """One pool, called worker, with no cooldown."""
        (self.app.folder / "dynos.py").write_text(DYNOS)
        (self.app.folder / "dynos.json").write_text(json.dumps(self.app.command(*queues)))
        self.override()
        flags = [
            "--platform",
            "command",
            "--command",
            shlex.join([sys.executable, "-S", "dynos.py"]),
        ]
        flags += ["--pool", f"worker={','.join(queues)}", "--max", most, "--tick", "0.3s", "--json"]
        autoscaler = self.start("autoscale", *flags, DULY_URL=self.project.url)
        wait_ticks(autoscaler, 1)
        return autoscaler

    def override(self, **changes):
        with closing(open_store(self.project.url, "celery")) as records:
            records.migrate()
            write_override(records, "worker", Override(cooldown=0, **changes))

    def dyno(self, number):
        return int((self.app.folder / "worker.pids").read_text().split()[number - 1])

    def counts(self):
        return [entry["count"] for entry in json_lines(self.app.folder / "dynos.log")]

    def consumed(self):
        """The queues that workers take tasks from, as Celery's own command gives them."""
        command = [sys.executable, "-m", "celery", "-A", "chores", "inspect", "active_queues", "-j"]
        how = {"cwd": self.app.folder, "env": self.app.environment("client"), "timeout": 60}
        said = subprocess.run(command, capture_output=True, check=False, **how).stdout or "{}"
        return {node: sorted(q["name"] for q in its) for node, its in json.loads(said).items()}

    def wait_started(self, count):
        wait_until(lambda: len(self.app.started()) >= count, f"{count} tasks to start", TIMEOUT)

    def wait_finished(self, count):
        wait_until(lambda: len(self.app.finished()) >= count, f"{count} tasks to end", TIMEOUT)

    def wait_at_zero(self):
        wait_until(lambda: self.counts()[-1:] == [0], "the pool to be at zero", TIMEOUT)

    def close(self):
        for running in self.project.running:
            kill_family(running.process)
        for process in self._processes:
            kill_family(process)
        for state in self.app.folder.glob("*.pids"):
            for pid in state.read_text().split():
                with suppress(ProcessLookupError):
                    os.killpg(int(pid), signal.SIGKILL)
        for running in self.project.running:
            assert PASSWORD not in running.log.read_text()


def by_name(status):
    return {queue["name"]: queue for queue in status.get("queues", ())}


def keys_of(events):
    return [event["key"] for event in events]


def decisions(autoscaler):
    return [each for line in json_lines(autoscaler.log) for each in line.get("decisions", ())]


def wait_ticks(autoscaler, count):
    wanted = len(decisions(autoscaler)) + count
    wait_until(lambda: len(decisions(autoscaler)) >= wanted, f"{count} more ticks", TIMEOUT)


def wait_said(running, words):
    wait_until(lambda: words in running.log.read_text(), f"{words!r} in the log", TIMEOUT)


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    with RabbitServer(tmp_path_factory.mktemp("rabbit"), management=True) as server:
        yield server


@pytest.fixture(params=["redis", pytest.param("rabbit", marks=slow)])
def site(request, local, own_redis, namespace):
    if request.param == "redis":
        server = own_redis("--requirepass", PASSWORD, "--appendonly", "no")
        url = f"redis://:{PASSWORD}@127.0.0.1:{server.port}/3"
    else:
        server = request.getfixturevalue("rabbit")
        url = server.add_vhost(namespace)
    with closing(Site(local, server, url)) as site:
        yield site


@pytest.fixture
def read(monkeypatch):
    """Reads, in this process, the queues of a broker that has no workers."""
    monkeypatch.setattr(workers, "_DISCOVERY", 0)

    def read(url):
        with closing(Celery(url)) as system:
            return system.read([]).samples

    return read


def check_status_counts_every_task(site):
    site.worker("worker.1", "mail")
    site.app.push("mail", 3, countdown=3600)
    site.app.push("mail", 15, gate="main")
    site.wait_started(2)

    figures = {"ready": 5, "running": 2, "scheduled": 3, "blocked": 8, "workers": 1}
    row = site.watch("--within", "mail=1h")("mail", **figures)

    assert (row["within"], row["estimated"]) == (3600, True)


@on_redis
def test_status_counts_waiting_running_prefetched_and_eta_tasks(site):
    check_status_counts_every_task(site)


def test_status_counts_them_on_a_rabbitmq_with_no_plugin(local, tmp_path_factory):
    server = RabbitServer(tmp_path_factory.mktemp("rabbit"))
    with server, closing(Site(local, server, server.url())) as site:
        check_status_counts_every_task(site)


def test_latency_is_exact_with_the_hook_and_marked_as_an_estimate_without(site):
    site.expect_no_workers()
    site.use_management_api()
    before = time.time()
    site.app.push("within_1_hour", 3, hook=True)
    pushed = time.time()
    site.app.push("plain", 4)

    def exact():
        asked, row = time.time(), site.status()["within_1_hour"]
        return not row["estimated"] and (asked, row)

    asked, row = wait_until(exact, "the broker's statistics")
    assert (row["within"], row["ready"]) == (3600, 3)
    assert asked - pushed - 0.5 <= row["latency"] <= time.time() - before + 0.5

    done = site.cli("status")
    rows = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert all(mark in rows["plain"] for mark in ("~", "latency is an estimate"))
    assert not any(mark in rows["within_1_hour"] for mark in ("~", "estimate"))
    assert "docs/celery.md" in done.stderr


@on_redis
@pytest.mark.parametrize(
    "options",
    [{}, {"priority_steps": list(range(10)), "sep": ":"}],
    ids=["usual", "ten steps"],
)
def test_every_priority_is_counted_and_the_oldest_gives_the_latency(site, read, options):
    site.app.configure(broker_transport_options=options)
    site.app.push("mail", priorities=[8], timestamp=(long_ago := round(time.time()) - 500))
    site.app.push("mail", priorities=range(10), hook=True)

    [(name, line)] = read(site.url).items()

    assert (name, line.waiting, line.ready[0][0]) == ("mail", 11, long_ago)


@slow
@on_rabbit
@pytest.mark.parametrize(
    ("arguments", "estimated"),
    [({"x-max-priority": 9}, False), ({"x-queue-type": "quorum"}, True)],
    ids=["priority", "quorum"],
)
def test_other_kinds_of_queue_are_counted(site, arguments, estimated):
    site.use_management_api()
    with kombu.Connection(site.url) as connection:
        queue = kombu.Queue("mail", queue_arguments=arguments)
        queue(connection.default_channel).declare()
        for priority in range(10):
            kombu.Producer(connection).publish(
                "", "mail", priority=priority, timestamp=round(time.time()) - 500
            )

    row = site.watch()("mail", ready=10, estimated=estimated)

    assert (row["latency"] > 499) is not estimated


def test_watching_and_a_dry_run_neither_take_nor_reorder_a_task(site):
    site.expect_no_workers()
    site.use_management_api()
    keys = site.app.push("mail", 30)

    assert "no workers" in site.cli("status").stdout
    [decision] = json.loads(site.cli("autoscale", "--dry-run", "--once", "--json").stdout)[
        "decisions"
    ]

    assert (decision["pool"], decision["workers"]) == ("mail", 3)
    with kombu.Connection(site.url) as connection:
        channel = connection.default_channel
        if not site.is_rabbit:
            assert all(key.endswith(b"mail") for key in channel.client.keys("*"))
        messages = [channel.basic_get("mail", no_ack=True) for _ in keys]
    assert [json.loads(message.body)[0][0] for message in messages] == keys
    assert not any(message.delivery_info.get("redelivered") for message in messages)


@on_redis
def test_a_failure_in_polling_is_logged_and_polling_goes_on(site, monkeypatch, caplog):
    monkeypatch.setattr(workers, "_DISCOVERY", 0)
    monkeypatch.setattr(timing, "PLATFORM_POLL", 0.05)
    site.app.push("mail")
    with closing(Celery(site.url)) as system:
        system.read([])
        with monkeypatch.context() as patch:
            patch.setattr(workers.CeleryWorkers, "poll", lambda _: 1 / 0)
            wait_until(lambda: "task failed, retrying" in caplog.messages, "the failure")
        with redis.Redis.from_url(site.url) as client:
            client.sadd("_kombu.binding.mail", "sms\x06\x16\x06\x16sms")
        wait_until(lambda: "sms" in system.read([]).samples, "a new queue to be found")


@slow
def test_a_burst_takes_a_pool_from_zero_and_back(site):
    autoscaler = site.autoscale("within_1_minute")
    assert site.counts() == []

    keys = site.app.push("within_1_minute", 400, seconds=1)
    wait_until(lambda: len({it["host"] for it in site.app.started()}) == 2, "two workers", TIMEOUT)
    site.app.open_gate("hurry")
    site.wait_finished(400)
    site.wait_at_zero()

    assert max(site.counts()) == 2
    assert sorted(keys_of(site.app.started())) == sorted(keys)
    assert decisions(autoscaler)[-1]["concurrency"] == 2


@slow
def test_a_busy_worker_is_kept_takes_no_more_and_can_be_recalled(site):
    autoscaler = site.autoscale("mail", "sms", most=1)
    [long] = site.app.push("mail", gate="main")
    site.wait_started(1)

    site.override(max=0)
    wait_until(lambda: site.consumed() == {"celery@worker.1": []}, "it to go quiet", TIMEOUT)
    later = site.app.push("sms", 2)
    wait_ticks(autoscaler, 5)
    assert (site.counts(), keys_of(site.app.started())) == ([1], [long])

    site.override()
    site.wait_finished(2)
    assert site.consumed() == {"celery@worker.1": ["mail", "sms"]}
    site.app.open_gate()
    site.wait_at_zero()

    assert site.counts() == [1, 0]
    assert sorted(keys_of(site.app.finished())) == [long, *later]


@slow
def test_a_task_with_an_eta_keeps_one_worker_until_it_has_run(site):
    site.autoscale("mail")
    keys = site.app.push("mail", countdown=20)

    site.wait_finished(1)
    site.wait_at_zero()

    assert (site.counts(), keys_of(site.app.finished())) == ([1, 0], keys)


def two_workers_and_only_the_second_holds(site, push):
    """Then the pool is cut to one, and it is the second that must go."""
    autoscaler = site.autoscale("mail")
    site.override(min=2)
    wait_until(lambda: len(site.consumed()) == 2, "both workers", TIMEOUT)
    os.killpg(site.dyno(1), signal.SIGSTOP)
    if not site.is_rabbit:
        time.sleep(1.5)  # Its last BRPOP times out.
    try:
        keys = push()
    finally:
        os.killpg(site.dyno(1), signal.SIGCONT)
    site.override(min=1, max=1)
    return autoscaler, keys


def push_until_the_second_holds(site, **options):
    """RabbitMQ deals to a stopped worker too, in turn."""
    keys = site.app.push("mail", 2, **options)
    site.app.python("""if True:
        from chores import app
        while not app.control.inspect(["celery@worker.2"]).scheduled()["celery@worker.2"]: pass
    """)
    return keys


@slow
def test_scaling_in_waits_for_a_countdown_task_that_a_cancelled_worker_holds(site):
    autoscaler, keys = two_workers_and_only_the_second_holds(
        site, lambda: push_until_the_second_holds(site, countdown=15, gate="main")
    )
    site.wait_started(2)
    wait_ticks(autoscaler, 10)
    assert site.counts()[-1] == 2

    site.app.open_gate()
    wait_until(lambda: site.counts()[-1] == 1, "the second worker to go", TIMEOUT)
    site.wait_finished(2)
    assert sorted(keys_of(site.app.started())) == keys
    assert "worker.2" in [task["host"] for task in site.app.finished()]


@slow
def test_a_far_off_eta_passes_to_the_worker_that_stays(site):
    two_workers_and_only_the_second_holds(
        site, lambda: push_until_the_second_holds(site, countdown=3600)
    )
    wait_until(lambda: site.counts()[-1] == 1, "the second worker to go", TIMEOUT)

    ask = "from chores import app; print(*map(len, app.control.inspect().scheduled().values()))"
    wait_until(lambda: site.app.python(ask) == "2\n", "the first to hold both", TIMEOUT)


@slow
def test_scaling_in_waits_for_tasks_that_a_rate_limit_holds_back(site):
    site.autoscale("mail", most=1)
    site.app.python("""if True:
        from chores import limited
        for key in "abc": limited.apply_async([key], queue="mail")
    """)

    site.wait_at_zero()

    assert (site.counts(), keys_of(site.app.finished())) == ([1, 0], ["a", "b", "c"])


@slow
@on_redis
def test_a_pool_at_zero_runs_what_a_killed_worker_held(site):
    site.app.configure(task_acks_late=True)
    worker = site.worker("old", "mail", concurrency=1, pool="threads")
    keys = site.app.push("mail", countdown=8) + site.app.push("mail", 3, gate="main", priority=6)
    site.wait_started(1)
    with redis.Redis.from_url(site.url) as client:
        wait_until(lambda: client.hlen("unacked") == 4, "it to hold them all")
        kill_family(worker)
        site.app.open_gate()

        assert site.status()["mail"]["ready"] == 4
        site.cli("autoscale", "--dry-run", "--once")
        assert client.hlen("unacked") == 4

        site.autoscale("mail", most=1)
        site.wait_finished(4)
        site.wait_at_zero()
        assert not client.exists("unacked", "unacked_index")
    assert sorted(keys_of(site.app.finished())) == keys


@slow
def test_a_worker_that_an_operator_paused_stays_paused_and_another_does_the_work(site):
    autoscaler = site.autoscale("mail")
    site.override(min=1)
    wait_until(lambda: site.consumed() == {"celery@worker.1": ["mail"]}, "a worker", TIMEOUT)

    site.app.python("from chores import app\napp.control.cancel_consumer('mail', reply=True)")
    wait_said(autoscaler, "paused by somebody else")
    site.app.push("mail")
    site.wait_finished(1)

    assert [it["host"] for it in site.app.finished()] == ["worker.2"]
    assert site.consumed()["celery@worker.1"] == []


@slow
def test_a_new_autoscaler_recalls_a_worker_that_the_old_one_left_quiet(site):
    old = site.autoscale("mail", most=1)
    site.app.push("mail", gate="main")
    site.wait_started(1)
    site.override(max=0)
    wait_until(lambda: site.consumed() == {"celery@worker.1": []}, "it to go quiet", TIMEOUT)
    old.kill()
    keys = site.app.push("mail")

    site.autoscale("mail", most=1)
    site.wait_finished(1)

    assert (site.counts(), keys_of(site.app.finished())) == ([1], keys)


@slow
def test_an_estimate_follows_the_real_wait_while_arrivals_hide_departures(site, monkeypatch):
    site.project.set_timing(HEARTBEAT=1, PLATFORM_POLL=4)
    site.worker("worker.1", "mail")
    wait_for = site.watch()
    wait_for("mail", workers=1)
    sent = []

    monkeypatch.setenv("CELERY_BROKER_URL", site.url)
    with celery.Celery(set_as_current=False) as app:

        def arrive_faster_than_they_leave():
            if not sent or len(sent) < 15 * (time.time() - sent[0]):
                app.send_task("chore", ["", 0.2, None], queue="mail")
                sent.append(time.time())
            return len(sent) == 450

        wait_until(arrive_faster_than_they_leave, "the tasks to be sent", TIMEOUT)
    row = wait_for("mail", estimated=True)

    assert row["latency"] == pytest.approx(time.time() - sent[-row["ready"]], abs=3)


@slow
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_run_time_is_inferred_from_the_drain(site, pool):
    site.app.push("within_1_hour", 3000, seconds=0.2)
    site.worker("worker.1", "within_1_hour", concurrency=4, pool=pool)
    site.wait_finished(1)
    autoscaler = site.start("autoscale", "--dry-run", "--tick", "0.3s", "--json")

    def agrees():
        # With the ledger, not with 0.2 s: on a busy machine the tasks do take longer.
        ends = [task["at"] for task in site.app.finished()]
        real = 4 * (max(ends) - min(ends)) / len(ends)
        inferred = [each["queues"][0]["run_time"] or 0 for each in decisions(autoscaler)[-20:]]
        return len(inferred) == 20 and all(0.75 * real < it < 1.25 * real for it in inferred)

    wait_until(agrees, "the inferred run time to be the real one", TIMEOUT)


@slow
def test_the_dashboard_shows_queues_and_workers_and_marks_an_estimate(site):
    site.worker("worker.1", "within_5_minutes")
    site.app.push("within_5_minutes", 20, gate="main")
    url = site.project.web("--celery", site.url, **site.settings)

    with httpx2.Client(base_url=url, timeout=30, trust_env=False) as web:
        wanted = {
            'duly_queue_jobs{queue="within_5_minutes",state="ready"} 10.0',
            'duly_queue_jobs{queue="within_5_minutes",state="running"} 2.0',
            'duly_queue_jobs{queue="within_5_minutes",state="blocked"} 8.0',
            'duly_pool_workers{pool="within_5_minutes"} 1.0',
        }
        wait_until(lambda: wanted <= set(web.get("/metrics").text.splitlines()), "the metrics")
        pages = [web.get(path) for path in ("/", "/queues/within_5_minutes", "/workers")]
        wait_until(lambda: web.get("/api/scale/within_5_minutes").is_success, "the first advice")
        assert web.get("/api/scale/within_5_minutes").json()["workers"] >= 1

    for page in pages:
        assert (page.status_code, "Celery" in page.text, PASSWORD in page.text) == (200, 1, 0)
    assert "<b>~" in pages[0].text
    assert "worker.1" in pages[2].text


def test_garbage_is_counted_and_a_missing_queue_is_empty_and_not_made(site):
    site.expect_no_workers()
    site.use_management_api()
    garbage = [b"", b"\xff\x00", b"[" * 5000, b'{"headers": {"eta": 5}}', b'{"properties": null}']
    with kombu.Connection(site.url) as connection:
        channel = connection.default_channel
        channel.queue_declare("mail", durable=True, auto_delete=False)
        for each in garbage:
            if site.is_rabbit:
                kombu.Producer(channel).publish(each, "mail", content_type="application/json")
            else:
                channel.client.lpush("mail", each)

        found = site.status("--pool", "worker=absent,mail")

        assert [(name, it["ready"], it["estimated"]) for name, it in sorted(found.items())] == [
            ("absent", 0, False),
            ("mail", 5, True),
        ]
        with pytest.raises(connection.channel_errors, match="NOT_FOUND"):
            channel.queue_declare("absent", passive=True)


def test_a_wrong_password_is_refused_and_never_shown(site):
    url = site.url.replace(PASSWORD, "wr0ng-word")

    said = site.project.refusal("status", "--celery", url, status=1)

    assert "password" in said
    assert "wr0ng" not in said


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_broker_that_is_down_is_named(local, scheme):
    address = f"127.0.0.1:{quiet_port()}"

    said = local.refusal("status", "--celery", f"{scheme}://me:{PASSWORD}@{address}/0", status=1)

    assert f"{address}/0 can't be read" in said
    assert PASSWORD not in said


@pytest.mark.parametrize(
    "url",
    [
        "",
        "sqs://me:{secret}@{address}",
        "me:{secret}@{address}",
        "amqp://me:{secret}/more@{address}/",
        "amqp://me:1#{secret}@{address}/",
        "redis://:{secret}?@{address}/0",
        "amqp://me:{secret}@{address}x/",
        "amqps://me:{secret}@{address}/?ssl_cert_reqs=maybe",
        "amqp://me:{secret}@{address}/;amqp://me:{secret}@{address}/",
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_its_password(url):
    with pytest.raises(InvalidArguments, match="URL") as refusal:
        Celery(url.format(secret=PASSWORD, address=f"127.0.0.1:{quiet_port()}"))
    assert PASSWORD not in str(refusal.value)


@slow
def test_counts_stay_while_the_broker_hangs_and_scaling_goes_on_after(site):
    autoscaler = site.autoscale("mail", most=1)
    site.app.push("mail", gate="main")
    site.wait_started(1)

    site.server.freeze()
    try:
        wait_said(autoscaler, "can't be read")
        assert "can't be read" in site.cli("status", status=1).stderr
    finally:
        site.server.thaw()
    wait_said(autoscaler, "store is back")
    wait_ticks(autoscaler, 10)
    assert site.counts() == [1]

    site.app.open_gate()
    site.wait_at_zero()
    assert len(site.app.finished()) == 1


@slow
def test_watching_goes_on_after_rabbitmq_restarts(local, tmp_path_factory):
    server = RabbitServer(tmp_path_factory.mktemp("rabbit"))
    with server, closing(Site(local, server, server.url())) as site:
        site.app.push("celery", 3)
        wait_for = site.watch()
        wait_for("celery", ready=3)

        server.stop()
        wait_said(site.watcher, "can't be read")
        assert server.start()
        site.app.push("mail", 2, gate="main")
        site.worker("worker.1", "mail")

        assert wait_for("mail", running=2)["workers"] == 1


@slow
def test_depth_is_read_while_a_rabbitmq_alarm_blocks_the_roll_call(local, tmp_path_factory):
    server = RabbitServer(
        tmp_path_factory.mktemp("rabbit"), "vm_memory_high_watermark.absolute = 1MB"
    )
    with server, closing(Site(local, server, server.url())) as site:
        with kombu.Connection(site.url) as connection:
            connection.default_channel.queue_declare("celery", durable=True, auto_delete=False)

        done = site.cli("status", "--json")

    assert list(by_name(json.loads(done.stdout))) == ["celery"]
    assert "workers can't be asked" in done.stderr


@slow
@on_redis
def test_a_user_that_may_only_read_still_sees_the_queues(site):
    site.app.push("mail", 3, hook=True)
    rule = f"reader on >{PASSWORD} ~* +@read +@connection +@transaction"
    redis.Redis.from_url(site.url).execute_command("ACL", "SETUSER", *rule.split())
    site.url = site.url.replace("//", "//reader")

    done = site.cli("status", "--json")

    assert by_name(json.loads(done.stdout))["mail"]["ready"] == 3
    assert "workers can't be asked" in done.stderr


@slow
@on_rabbit
def test_without_its_management_api_rabbitmq_is_still_read(site):
    site.app.push("celery", 3, hook=True)
    site.settings["DULY_RABBITMQ_API"] = f"http://127.0.0.1:{quiet_port()}"

    done = site.cli("status", "--json")

    row = by_name(json.loads(done.stdout))["celery"]
    assert (row["ready"], row["estimated"]) == (3, True)
    assert "DULY_RABBITMQ_API" in done.stderr


@slow
@on_rabbit
def test_a_long_task_that_is_acknowledged_late_is_not_taken_for_latency(site):
    site.use_management_api()
    site.app.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    site.worker("worker.1", "mail", concurrency=1)
    site.app.push("mail", 3, gate="main", hook=True)
    wait_for = site.watch()

    wait_for("mail", ready=2, running=1, blocked=0, estimated=False)

    assert wait_for("mail", estimated=True)["ready"] == 2


@slow
def test_a_workers_own_queues_are_not_taken_for_pools(site):
    site.use_management_api()
    site.app.configure(worker_direct=True)
    site.worker("worker.1", "mail")
    site.app.push("mail")
    site.wait_finished(1)

    assert list(site.status()) == ["mail"]


@slow
@on_redis
def test_an_answer_in_pickle_is_not_loaded(site):
    site.app.configure(task_serializer="pickle", accept_content=["pickle", "json"])
    site.worker("worker.1", "mail")
    site.app.push("mail", 12, gate="main", hook=True)

    assert site.watch()("mail", ready=2)["workers"] == 0
    wait_said(site.watcher, "Set their task_serializer to json")


@slow
@pytest.mark.parametrize("scheme", ["rediss", "amqps"])
def test_a_brokers_certificate_is_checked(local, rack, tmp_path_factory, scheme):
    tls, port = rack.certificates(), quiet_port()
    with ExitStack() as stack:
        if scheme == "rediss":
            server = rack.start("tls-auth-clients no", tls=tls, password=PASSWORD)
            url = f"rediss://:{PASSWORD}@{server.address}/0"
        else:
            settings = [f"listeners.ssl.default = 127.0.0.1:{port}"]
            settings += [f"ssl_options.certfile = {tls.cert}", f"ssl_options.keyfile = {tls.key}"]
            server = stack.enter_context(RabbitServer(tmp_path_factory.mktemp("rabbit"), *settings))
            url = server.url().replace("amqp", "amqps").replace(str(server.port), str(port))

        assert "ertificate" in local.refusal("status", "--celery", url, status=1)
        for option in (tls.trusting, "ssl_cert_reqs=CERT_NONE"):
            done = local.cli("status", "--celery", f"{url}?{option}", "--within", "mail=1m")
            assert ("mail" in done.stdout, done.stderr) == (True, "")
