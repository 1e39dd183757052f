"""Pools that stay at zero must cost next to nothing."""

import threading

from duly.admin.overview import queue_overviews
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.platforms.protocol import Fleet, Platform
from duly.model.changes import Insert
from duly.runtime import timing
from duly.stores.sqlite.store import SqliteStore
from tests.support.desk import Desk


class Counting(Platform):
    remote = metered = False

    def __init__(self):
        self.counts, self.looks = {}, []

    def look(self, pool):
        self.looks.append(pool)
        return Fleet([f"{pool}-{n}" for n in range(self.counts.get(pool, 0))])

    def scale(self, pool, count):
        self.counts[pool] = count


def settled(folder, clock, queues):
    desk, platform = Desk(SqliteStore(str(folder / f"{queues}.db"), "t", clock), clock), Counting()
    for number in range(queues):
        desk.app.queue(f"q{number}", within="5m")
    autoscaler = Autoscaler(desk.core, platform, tick=5)
    autoscaler.step(), autoscaler.step()
    platform.looks.clear()
    return desk.core, autoscaler, platform


def test_calls_to_the_store_do_not_grow_with_the_pools(tmp_path, clock, monkeypatch):
    def calls(queues):
        core, autoscaler, _ = settled(tmp_path, clock, queues)
        run, made = core.store._run, []

        def counted(*arguments, **options):
            made.append(threading.current_thread())
            return run(*arguments, **options)

        monkeypatch.setattr(core.store, "_run", counted)
        autoscaler.step()
        queue_overviews(core, core.store.stats())
        return made.count(threading.current_thread())

    assert 0 < calls(30) <= calls(2) + 2  # A task that is slower than a tick may be due.


def test_an_empty_pool_is_left_alone_until_it_is_needed(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(timing, "PLATFORM_POLL", 600)
    core, autoscaler, platform = settled(tmp_path, clock, 2)
    core.store.apply([Insert("a", "q1", "job")])
    autoscaler.step()
    assert (platform.counts, set(platform.looks)) == ({"q1": 1}, {"q1"})
