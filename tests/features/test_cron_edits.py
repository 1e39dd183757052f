import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import duly
from duly.admin import cron
from duly.features.cron import edits, schedules
from duly.features.cron.scheduler import CronScheduler
from duly.model import keys
from duly.model.changes import Drop, Put
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk


class CountingStore(MemoryStore):
    def __init__(self, clock):
        super().__init__(clock)
        self.counts = Counter()

    def records(self, *args, **kwargs):
        found = super().records(*args, **kwargs)
        self.counts.update(reads=1, records=len(found))
        return found

    def apply_each(self, groups):
        self.counts.update(writes=1, changes=sum(map(len, groups)))
        return super().apply_each(groups)


EDITS = {
    "add": lambda desk, job: desk.app.schedule("new", job.prepare("a"), "0 * * * *"),
    "change": lambda desk, job: desk.app.schedule("s3", job.prepare("a"), duly.Every("1h")),
    "disable": lambda desk, job: cron.set_enabled(desk.core, "s3", False),
    "enable": lambda desk, job: cron.set_enabled(desk.core, "s3", True),
    "run now": lambda desk, job: cron.run_now(desk.core, "s3"),
    "remove": lambda desk, job: desk.app.unschedule("s3"),
    "list": lambda desk, job: cron.list_schedules(desk.core, limit=3),
}


def costs(clock, count):
    """What each edit costs its editor, a worker, and an autoscaler that only looks ahead."""
    desk = Desk(store := CountingStore(clock), clock)
    job, watcher, found = desk.job(), CronScheduler(store, desk.core.definitions), {}
    for number in range(count):
        desk.app.schedule(f"s{number}", job.prepare("a"), "0 * * * *")

    def follow():
        while desk.scheduler.cron.step() <= 0:
            pass
        watcher.upcoming(clock())

    follow()
    for name, edit in EDITS.items():
        store.counts.clear()
        edit(desk, job), follow()
        found[name] = dict(store.counts)
    return found


def test_an_edit_costs_the_same_however_many_schedules_there_are(clock):
    assert costs(clock, 300) == costs(clock, 10)


def coming(scheduler, desk):
    return sum(count for _, (_, count) in scheduler.upcoming(desk.clock()))


def test_the_look_ahead_counts_many_schedules_in_few_slices(clock):
    desk = Desk(MemoryStore(clock), clock)
    call = desk.job().prepare("a")
    for number in range(1000):
        desk.app.schedule(f"s{number}", call, duly.Every(1000 + number))
    slices = desk.scheduler.upcoming(clock())["within_5_seconds"]
    assert (slices[0][0], sum(count for _, count in slices)) == (clock() + 1000, 1000)
    assert len(slices) < 20


def edit_as_the_last_release(desk, name):
    record = desk.store.record(keys.SCHEDULE + "first")
    desk.store.apply([Put(keys.SCHEDULE + name, record), Put(keys.SCHEDULES_VERSION, name)])


@pytest.mark.parametrize("order", ["o", "on", "no", "non", "onon"])
def test_an_edit_that_is_not_logged_is_seen_among_those_that_are(desk, order):
    call = desk.job().prepare("tick")
    desk.app.schedule("first", call, "* * * * *"), desk.run_tasks()
    for number, who in enumerate(order):
        if who == "o":
            edit_as_the_last_release(desk, f"s{number}")
        else:
            desk.app.schedule(f"s{number}", call, "* * * * *")
    assert len(desk.run(after=60)) == 1 + len(order)


@pytest.mark.parametrize(("count", "away"), [(4, 0), (5, 0), (6, 0), (13, 0), (2, edits.KEPT + 1)])
def test_a_worker_that_falls_behind_the_log_misses_nothing(desk, monkeypatch, count, away):
    monkeypatch.setattr(edits, "SLOTS", 5)
    call = desk.job().prepare("tick")
    desk.app.schedule("gone", call, "0 * * * *"), desk.run_tasks()
    desk.app.unschedule("gone"), desk.clock.advance(away)
    for number in range(count):
        desk.app.schedule(f"s{number}", call, "0 * * * *")
    assert coming(desk.scheduler.cron, desk) == count
    assert len(desk.store.all_records(keys.SCHEDULE_EDIT)) <= 5


def test_a_store_that_lost_an_edit_and_took_another_is_read_afresh(desk):
    job = desk.job()
    desk.app.schedule("kept", job.prepare("kept"), "* * * * *")
    version = desk.store.record(keys.SCHEDULES_VERSION)
    desk.app.schedule("lost", job.prepare("lost"), "* * * * *"), desk.run_tasks()
    desk.store.apply([Drop(keys.SCHEDULE + "lost"), Put(keys.SCHEDULES_VERSION, version)])
    desk.app.schedule("later", job.prepare("later"), "* * * * *")
    assert sorted(desk.run(after=60)) == ["kept", "later"]


def test_a_worker_follows_concurrent_editors_without_reading_everything(desk, monkeypatch):
    call, scheduler = desk.job().prepare("tick"), desk.scheduler.cron
    scheduler.step()
    monkeypatch.setattr(schedules, "load", None)

    def edit(editor):
        for number in range(10):
            desk.app.schedule(f"s{editor}-{number}", call, "0 * * * *")
        for number in random.sample(range(10), 3):
            assert desk.app.unschedule(f"s{editor}-{number}")

    with ThreadPoolExecutor(4) as pool:
        editors = [pool.submit(edit, number) for number in range(4)]
        while not all(it.done() for it in editors):
            scheduler.step()
    assert [it.result() for it in editors] == [None] * 4
    assert coming(scheduler, desk) == 28


def test_async_edits_that_are_made_together_share_their_writes(clock):
    desk = Desk(store := CountingStore(clock), clock)
    call = desk.job().prepare("tick")

    async def add():
        await asyncio.gather(*(desk.app.aschedule(f"s{n}", call, "@daily") for n in range(300)))

    asyncio.run(add())
    assert store.counts["changes"] == 3 * 300  # None was tried twice.
    assert coming(desk.scheduler.cron, desk) == 300


def test_a_schedule_that_is_disabled_under_an_alias_stops_under_every_name(desk):
    desk.job(cron="* * * * *")
    renamed = desk.another()
    renamed.job(name="renamed", aliases=["job"], cron="* * * * *")
    desk.run_tasks(), renamed.run_tasks()
    for editor in (desk, renamed):
        for enabled in (False, True):
            cron.set_enabled(editor.core, "job", enabled)
            assert [coming(it.scheduler.cron, it) for it in (desk, renamed)] == [enabled] * 2


def test_pages_list_each_schedule_once_in_order(desk):
    call = desk.job(name="c", cron="@daily").prepare()
    for name in ("a", "b", "d", "e", "é"):
        desk.app.schedule(name, call, "@daily")
    desk.store.apply([Put(keys.SCHEDULE + "bad", "{")])
    pages = [cron.list_schedules(desk.core, limit=2)]
    while pages[-1].next:
        pages.append(cron.list_schedules(desk.core, pages[-1].next, limit=2))
    assert ["".join(it.name for it in page.schedules) for page in pages] == ["ab", "cd", "eé"]
