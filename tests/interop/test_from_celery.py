"""Real workers, with real Celery on the other side, on Redis and on RabbitMQ."""

import base64
import json
import random
import signal
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import kombu
import pytest
import redis

import duly
from duly.admin.jobs import find
from duly.interop.celery import workers
from duly.interop.celery.rabbitmq_source import RabbitSource
from duly.interop.consuming import mover
from duly.model.jobs import State, meta_of
from duly.runtime import timing
from tests.support.celery_app import CeleryApp
from tests.support.manual import blocks
from tests.support.rabbit import RabbitServer, kill_family
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

slow = pytest.mark.slow
on_rabbit = pytest.mark.parametrize("site", ["rabbit"], indirect=True)
on_redis = pytest.mark.parametrize("site", ["redis"], indirect=True)
JOBS = """
from datetime import datetime
from decimal import Decimal
from uuid import UUID

@app.job(within="5m")
def chore(key: str, seconds: float = 0, gate: str | None = None) -> None:
    note("end", key)

@app.job(within="5m")
def typed(at: datetime, who: UUID, *blobs: bytes, price: Decimal) -> None:
    note("end", "typed", got=[at.timestamp(), who.int, repr(blobs), repr(price)])

jobs = {"chore": chore, "flaky": chore, "typed": typed}
"""


class Site:
    def __init__(self, project, server, url):
        self.project, self.server, self.url = project, server, url
        self.app = CeleryApp(project.folder, url)
        self.is_rabbit = url.startswith("amqp")
        self.processes = []
        project.deploy(f'{JOBS}app.consume(duly.Celery("{url}"), queues=["no", "mail"], jobs=jobs)')

    def celery(self, *queues, name="a", pool="threads", **how):
        command = self.app.command(*queues, pool=pool, **how)
        environment = self.app.environment(name)
        self.processes.append(subprocess.Popen(command, cwd=self.app.folder, env=environment))
        return self.processes[-1]

    def jobs(self, *states):
        return list(find(self.project.store, states))

    def unacked(self):
        with redis.Redis.from_url(self.url) as client:
            return client.hlen("unacked")

    def waiting(self):
        with kombu.Connection(self.url) as connection:
            return connection.channel().queue_declare("mail", passive=True).message_count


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
    site = Site(local, server, url)
    yield site
    for process in site.processes:
        kill_family(process)
    for running in local.running:
        assert PASSWORD not in running.log.read_text()


def test_tasks_move_whole_and_those_that_cannot_are_set_aside(site, local):
    worker = local.start("worker")
    due = site.app.python("""if True:
        import datetime as d, decimal, os, uuid
        from celery import group
        from chores import app, chore

        class Trap:
            def __reduce__(self):
                return os.mkdir, (os.path.abspath("unpickled"),)

        app.conf.task_default_queue = "mail"
        chore.apply_async([Trap(), 0, None], serializer="pickle")
        step = chore.si("canvas", 0, None)
        (step | step).delay(), group(step).delay(), step.apply_async(link_error=step)
        app.send_task("unknown")
        chore.apply_async(["stale", 0, None], expires=0.001)
        due = d.datetime.now(d.timezone(d.timedelta(hours=9))) + d.timedelta(hours=1)
        chore.apply_async(["later", 0, None], eta=due, priority=6)
        values = [d.datetime.fromtimestamp(9, d.UTC), uuid.UUID(int=5), b"a", b"\\xff"]
        app.send_task("typed", values, {"price": decimal.Decimal("1.10")})
        print(due.timestamp())
    """)
    [ran] = local.wait_for("end", "typed")
    assert ran["got"] == [9, 5, repr((b"a", b"\xff")), "Decimal('1.10')"]
    [later] = wait_until(lambda: site.jobs(State.SCHEDULED), "the task with an ETA")
    assert later.due == pytest.approx(float(due), abs=0.01)
    assert later.priority == (6 if site.is_rabbit else -6)
    if not site.is_rabbit:  # Which drops an expired message itself.
        assert worker.wait_for("job cancelled")["reason"] == "expired"
    wait_until(lambda: len(site.jobs(State.DEAD)) == 4, "the rest to be set aside")
    assert [job.name for job in site.jobs(State.BLOCKED)] == ["celery/mail/unknown"]

    pickled, *canvas = sorted(site.jobs(State.DEAD), key=lambda job: job.id)
    assert "a pickle" in meta_of(pickled).error
    assert b"mkdir" in base64.b64decode(json.loads(pickled.payload)["body"])
    assert not (local.folder / "unpickled").exists()
    for job, part in zip(canvas, ("chain", "group", "errbacks"), strict=True):
        assert f"canvas ({part})" in meta_of(job).error
    assert local.keys("end") == ["typed"]


@slow
def test_a_retry_is_no_duplicate_and_nor_is_a_task_sent_twice(site, local):
    local.worker()
    old = site.celery("old")
    site.app.python("""if True:
        from chores import flaky
        for queue in ("mail", "mail", "old"):
            flaky.apply_async(["same"], task_id="one", queue=queue)
    """)
    local.wait_for("end", "same", count=3)
    assert len(site.app.started()) == 1
    assert old.poll() is None


@slow
def test_beside_celery_each_task_runs_once_and_its_etas_come_when_it_stops(site, local):
    old = site.celery("mail")
    due = datetime.now(UTC) + timedelta(hours=1)
    site.app.push("mail", eta=due.isoformat())
    site.app.push("mail")
    wait_until(site.app.finished, "Celery to start", 60)
    local.workers(2)
    keys = site.app.push("mail", 100, 0.2)

    def ran():
        return local.keys("end") + [each["key"] for each in site.app.finished()[1:]]

    wait_until(lambda: set(ran()) == set(keys), "every task", 60)
    assert sorted(ran()) == sorted(keys)
    assert 0 < len(local.keys("end")) < len(keys)
    old.terminate()
    [later] = wait_until(lambda: site.jobs(State.SCHEDULED), "the task that Celery held")
    assert later.due == pytest.approx(due.timestamp(), abs=0.01)


@on_redis
def test_a_live_workers_task_is_not_moved(site, local, monkeypatch):
    monkeypatch.setattr(timing, "LEASE", 0.001)
    site.celery("mail")
    site.app.push("mail", countdown=3600)
    wait_until(site.unacked, "Celery to take it")
    [step] = local.app._core.feeds

    for _ in range(2):  # Two polls in a row that found no owner would move it.
        step()

    assert (site.unacked(), site.jobs(State.SCHEDULED)) == (1, [])


@slow
def test_a_killed_workers_tasks_move_and_a_live_ones_stay(site, local):
    live = site.celery("mail", name="live", mingle=True)
    site.app.push("mail", countdown=7200)
    site.app.push("mail")
    wait_until(site.app.finished, "Celery to start", 60)
    site.app.python("""if True:
        from chores import app
        app.control.cancel_consumer("mail")  # It replies before it has done so.
        while app.control.inspect(["celery@live"]).active_queues() != {"celery@live": []}: pass
    """)
    doomed = site.celery("mail", name="doomed")
    due = datetime.now(UTC) + timedelta(hours=1)
    [key] = site.app.push("mail", eta=due.isoformat())
    site.app.push("mail")
    wait_until(lambda: len(site.app.finished()) == 2, "the other to start", 60)
    kill_family(doomed)

    local.worker()

    [moved] = wait_until(lambda: site.jobs(State.SCHEDULED), "the dead worker's task", 60)
    assert json.loads(moved.payload)["key"] == key
    assert moved.due == pytest.approx(due.timestamp(), abs=0.01)
    assert live.poll() is None
    assert site.is_rabbit or site.unacked() == 1


@slow
@on_redis
@pytest.mark.parametrize("why", ["solo", "no remote control", "shutting down", "rate limit"])
def test_a_live_worker_keeps_tasks_that_it_does_not_list(site, local, monkeypatch, why):
    site.app.configure(task_acks_late=True, worker_enable_remote_control=why != "no remote control")
    old = site.celery("mail", pool="solo" if why == "solo" else "prefork")
    if why == "rate limit":
        site.app.python("""if True:
            from chores import limited
            for n in range(8): limited.apply_async([str(n)], queue="mail")
        """)
    else:
        site.app.push("mail", gate="main")
    with redis.Redis.from_url(site.url) as client:
        wait_until(lambda: site.app.started() and not client.llen("mail"), "Celery to take all", 60)
    if why == "shutting down":
        old.terminate()
    monkeypatch.setattr(timing, "LEASE", 0.001)
    [step] = local.app._core.feeds

    for _ in range(5):
        step()
    assert site.unacked()
    assert site.jobs(State.READY, State.BLOCKED) == []

    kill_family(old)
    left = site.unacked()
    wait_until(lambda: step() and not site.unacked(), "them to move once it is dead", 60)
    assert len(site.jobs(State.READY, State.BLOCKED)) == left


@on_redis
def test_a_task_sent_through_a_topic_is_put_back_in_its_own_queue(site, local, monkeypatch):
    monkeypatch.setattr(workers, "_DISCOVERY", 0)  # There is no worker to wait for.
    site.app.python("""if True:
        import os, kombu
        from chores import app, chore
        queue = kombu.Queue("mail", kombu.Exchange("events", "topic"), "user.#")
        app.conf.task_queues = [queue]
        channel = app.connection().default_channel
        queue(channel).declare()
        chore.apply_async(["k", 0, None], queue=queue, routing_key="user.new")
        assert channel.basic_get("mail").delivery_info["exchange"] == "events"
        os._exit(0)
    """)
    assert site.unacked() == 1
    [step] = local.app._core.feeds
    [moved] = wait_until(lambda: step() and site.jobs(State.READY), "the task to move")
    assert (json.loads(moved.payload)["key"], site.unacked()) == ("k", 0)


@slow
@on_rabbit
def test_through_kill_9_each_message_makes_exactly_one_job(site, local):
    keys = site.app.push("mail", 1500)
    for _ in range(3):
        worker, before = local.start("worker", "-q", "within_5_seconds"), site.waiting()
        wait_until(lambda: not before or site.waiting() < before, "some to be taken")  # noqa: B023
        time.sleep(random.random() / 5)
        worker.signal(signal.SIGKILL, everyone=True)
    local.worker("-q", "within_5_seconds")
    wait_until(lambda: local.queue("within_5_minutes").ready >= len(keys), "all to move")
    wait_until(lambda: not site.waiting(), "the queue to empty")
    assert sorted(json.loads(job.payload)["key"] for job in site.jobs(State.READY)) == sorted(keys)


@slow
@on_rabbit
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_redelivery_makes_no_second_job_but_a_retry_does(site, local, monkeypatch, kind):
    def hang_up(self):
        with suppress(duly.Unavailable), self._connector.kept_open():
            raise ConnectionResetError

    def fail(*_):
        raise duly.Unavailable("The store is down.")

    site.app.configure(task_create_missing_queue_type=kind)
    [step] = local.app._core.feeds
    send = "from chores import flaky; flaky.apply_async(['k'], task_id='one', queue='mail', {})"
    site.app.python(send.format("retries=0"))
    assert site.server.manage("GET", f"queues/{local.namespace}/mail")["type"] == kind
    with monkeypatch.context() as patch:
        patch.setattr(RabbitSource, "ack", hang_up)
        wait_until(lambda: step() == 0, "the first delivery")
    site.app.python(send.format("retries=1"))
    with kombu.Connection(site.url) as connection:
        channel = connection.channel()
        for _ in range(2):
            wait_until(lambda: channel.basic_get("mail"), "a message to take and give back")
    wait_until(lambda: site.waiting() == 2, "both to be back")
    with monkeypatch.context() as patch:
        patch.setattr(mover, "store_entries", fail)
        with pytest.raises(duly.Unavailable):
            step()
    assert step() == 0
    assert step() > 0
    assert (len(site.jobs(State.READY)), site.waiting()) == (2, 0)


@slow
@on_rabbit
def test_a_rabbitmq_that_hangs_is_reported_and_holds_up_nothing_else(site, local):
    site.app.push("mail")
    worker = local.worker()
    local.wait_for("end")
    site.server.freeze()
    try:
        local.shop.quick.enqueue("own")
        local.wait_for("end", "own")
        worker.wait_for("Celery unavailable, retrying")
    finally:
        site.server.thaw()
    [key] = site.app.push("mail")
    local.wait_for("end", key)


@slow
@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_the_guides_example_works(site, local):
    guide = Path(__file__).parents[2] / "docs" / "celery-queues.md"
    (local.folder / "example.py").write_text("\n".join(blocks(guide, "python")))
    site.app.python(
        "from chores import app; app.send_task('shop.tasks.welcome', [7], queue='mail')"
    )
    settings = {"DULY_APP": "example:app", "DULY_URL": local.url, "OLD_BROKER_URL": site.url}
    assert local.start("worker", **settings).wait_for("job done")["job"] == "example.welcome"
