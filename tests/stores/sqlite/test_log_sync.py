"""A busy worker's log is synced beside its commits."""

import os
import threading
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import pytest

from duly.stores.sqlite import log_sync
from duly.stores.sqlite.store import SqliteStore
from tests.support.waiting import wait_until


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(log_sync, "_BUSY_WITHIN", 3600)
    with closing(SqliteStore(str(tmp_path / "duly.db"), "shop")) as store:
        yield store


def commit(store, rounds=1):
    for _ in range(rounds * log_sync._COMMITS):
        store.purge()


def test_commits_go_on_during_a_slow_sync_and_start_no_second_one(store, tmp_path, monkeypatch):
    synced, disk = SimpleQueue(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda file: (synced.put(Path(file.name)), disk.wait()))
    commit(store)
    assert synced.get(timeout=30) == tmp_path.resolve() / "duly.db-wal"
    first = store._log_sync._thread
    commit(store, rounds=3)
    assert store._log_sync._thread is first
    disk.set()


def test_a_worker_that_seldom_writes_starts_no_sync(store, monkeypatch):
    monkeypatch.setattr(log_sync, "_BUSY_WITHIN", 0)
    commit(store, rounds=3)
    assert store._log_sync._thread is None


def test_a_sync_that_fails_is_logged(store, monkeypatch, caplog):
    def fail(file):
        raise OSError("Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    commit(store)
    wait_until(lambda: "can't be synced: Input/output error" in caplog.text, "the warning")


def test_a_commit_succeeds_when_no_thread_can_start(store, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    commit(store, rounds=2)
    assert not store._log_sync._thread.is_alive()
