"""Apps that share a PagerDuty service never share an incident, and leave none open."""

import socket
import tempfile

import pytest

import duly
from duly.admin.moving.mover import move_jobs
from duly.client.core import JobSystem
from duly.model.changes import Insert, Put
from duly.observe.alerts import delivery
from duly.observe.alerts.hooks import alert_hooks
from duly.observe.alerts.identity import Identity, address_of
from duly.observe.alerts.monitor import Monitor
from duly.runtime import timing
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

QUEUE = "within_5_minutes"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Puts the processes that are made from now on on another machine."""

    def move_to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
        monkeypatch.setattr(socket, "gethostname", lambda: name)

    move_to("first")
    monkeypatch.setattr(timing, "ALERT_CALM", 0)
    return move_to


class Watcher:
    """What `duly web` does in each second, one round at a time."""

    def __init__(self, app, receiver):
        self.app, self.core = app, app._core
        self.job = app.job(within="5m", name="job")(lambda: None)
        app.on("alert")(duly.PagerDuty("k" * 32, url=f"{receiver.url}/v2/enqueue"))
        self._monitor = Monitor(self.core)

    def check_queues(self):
        self._monitor.check_queues()
        self._deliver(self.core.store)

    def check_store(self):
        self._monitor.check_store()
        self._deliver(self._monitor._memory)

    def _deliver(self, store):
        for name, hook in alert_hooks(self.core).items():
            delivery.deliver(store, name, hook)


def test_one_apps_recovery_leaves_the_others_incident_open(machine, receiver, tmp_path):
    def late(file, namespace="default"):
        watcher = Watcher(duly.App(f"sqlite:///{tmp_path}/{file}", namespace=namespace), receiver)
        watcher.core.store.apply([Insert("old", QUEUE, "job", b"{}", enqueued=1_700_000_000)])
        watcher.check_queues()
        return watcher

    first, _, _ = late("a.db"), late("b.db"), late("a.db", "eu")
    assert len(receiver.incidents()) == 3
    first.app.get("old").cancel(), first.check_queues()
    left = receiver.incidents().values()
    assert [it["source"] for it in left] == [
        f"tests at first{tmp_path}/b.db",
        f"tests (eu) at first{tmp_path}/a.db",
    ]
    assert all(it["summary"].startswith(f"[{it['source']}] {QUEUE} is late") for it in left)


def test_the_key_follows_the_store_and_not_its_url(machine, tmp_path):
    def key(file):
        identity = Identity((app := duly.App(f"sqlite:///{tmp_path}/{file}"))._core)
        identity.refresh(), app._core.store.close()
        return identity.key("late/q")

    first = key("duly.db")
    (tmp_path / "duly.db").rename(tmp_path / "renamed.db")
    machine("second")
    assert key("renamed.db") == first != key("duly.db")


@pytest.mark.parametrize(
    "urls",
    [
        ["redis://cache", f"rediss://me:{PASSWORD}@CACHE:6379/0?durable=false"],
        ["redis://localhost:7000/1", "redis://127.0.0.1:7000/1", "redis://[::1]:7000/1"],
        ["postgresql://a,b/shop", f"postgresql://me:a/{PASSWORD}?@b:5432,a/shop?sslmode=require"],
        ["postgresql://db/shop", f"postgresql://db/shop?password={PASSWORD}@x"],
        ["sqlite:////srv/a/duly.db", "sqlite:////srv/b/../a/duly.db"],
    ],
)
def test_the_spellings_of_a_url_have_one_address_with_no_password(urls):
    [address] = set(map(address_of, urls))
    assert PASSWORD not in address


def test_other_places_have_other_addresses(machine):
    urls = ["redis://a/0", "redis://a/1", "redis://a:7000/0", "redis://b/0", "redis://localhost"]
    urls += ["sqlite:////duly.db", "postgresql:///shop?host=a", "postgresql:///shop?host=b"]
    here = set(map(address_of, urls))
    machine("second")
    assert len(here) == len(urls)
    assert {address_of(urls[4]), address_of(urls[5])}.isdisjoint(here)


@pytest.mark.slow
def test_a_store_that_is_down_is_one_incident_that_any_later_process_resolves(
    machine, own_redis, receiver
):
    server, other = own_redis(), own_redis()
    early = Watcher(duly.App(server.url), receiver)
    early.check_store()
    server.stop(), other.stop()
    late = Watcher(duly.App(server.url.replace("127.0.0.1", "localhost")), receiver)
    early.check_store(), late.check_store()
    assert len(receiver.incidents()) == 1
    Watcher(duly.App(other.url), receiver).check_store()
    [_, others] = receiver.incidents()

    machine("second")  # Those two are gone, and nothing here has ever reached the store.
    heir = Watcher(duly.App(server.url), receiver)
    heir.check_store()
    assert server.start()
    wait_until(lambda: heir.check_store() or list(receiver.incidents()) == [others], "the end")


def old_alert(kind, queue):
    key = f"duly/default/{kind}/{queue or 'store'}"
    fields = f'"kind":"{kind}","status":"firing","severity":"critical","summary":"Trouble."'
    return key, f'{{"key":"{key}",{fields},"queue":"{queue}","since":1}}'


def trigger(receiver, key):
    alert = duly.Alert(key, "late", "firing", "critical", "Trouble.", None, 1)
    duly.PagerDuty("k" * 32, url=f"{receiver.url}/v2/enqueue")(alert)


def test_an_incident_that_was_opened_under_the_old_key_ends_under_it(machine, desk, receiver):
    watcher, (key, text) = Watcher(desk.app, receiver), old_alert("late", QUEUE)
    desk.store.apply([Put(f"alert/{key}", text), Put(f"alert-told/PagerDuty/{key}", text)])
    trigger(receiver, key)
    handle = watcher.job.enqueue()
    desk.clock.advance(301), watcher.check_queues()
    assert list(receiver.incidents()) == [key]
    handle.cancel(), watcher.check_queues()
    assert receiver.incidents() == {}


def test_an_outage_that_spans_the_upgrade_ends_under_the_old_key_too(machine, own_redis, receiver):
    server = own_redis()
    duly.App(server.url)._core.store.apply([Put("history/minute/q/1", "")])
    server.stop(), trigger(receiver, "duly/default/unreachable/store")
    (watcher := Watcher(duly.App(server.url), receiver)).check_store()
    assert server.start()
    wait_until(lambda: watcher.check_store() or not receiver.incidents(), "both to end")


def test_a_move_leaves_no_incident_open_in_a_store_that_nobody_watches(machine, clock, receiver):
    old, new = (Watcher(Desk(MemoryStore(clock), clock).app, receiver) for _ in range(2))
    job_id = old.job.enqueue().id
    clock.advance(301), old.check_queues()
    [before] = receiver.incidents()
    move_jobs(old.core.store, new.core.store, lambda count: None)
    new.check_queues(), old.check_queues()
    [after] = receiver.incidents()
    assert after != before
    new.app.get(job_id).cancel(), new.check_queues()
    assert receiver.incidents() == {}


def test_watchers_of_one_sidekiq_agree_though_each_has_a_temporary_store(
    machine, monkeypatch, clock, receiver
):
    monkeypatch.delenv("DULY_URL", raising=False)
    for url in ("redis://a/0", f"redis://:{PASSWORD}@a:6379", "redis://b/0"):
        desk = Desk(MemoryStore(clock), clock)
        desk.core.system = JobSystem("Sidekiq", has_jobs=False, url=url)
        (watcher := Watcher(desk.app, receiver)).job.enqueue()
        clock.advance(301), watcher.check_queues()
    assert [it["source"] for it in receiver.incidents().values()] == [
        "Sidekiq at a",
        "Sidekiq at b",
    ]


def test_keys_too_long_for_pagerduty_stay_distinct(receiver):
    trigger(receiver, "k" * 300 + "a"), trigger(receiver, "k" * 300 + "b")
    assert len(receiver.incidents()) == 2
