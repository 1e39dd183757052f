"""History and searches in a SQLite file."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from duly.model.changes import Append
from duly.model.ids import new_ids
from duly.stores.sqlite import checkpoints
from duly.stores.sqlite.store import SqliteStore


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "duly.db")


@pytest.fixture
def store(path, clock):
    with closing(SqliteStore(path, "shop", clock)) as store:
        yield store


def write(store, count):
    ids = new_ids(count)
    store.apply([Append(it, b'["%s","%s"]' % (it.encode(), b"x" * 140)) for it in ids])
    return ids


def by_hand(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(sql.replace("$history", '"duly:shop:history"'))


def test_the_file_stays_level_under_steady_load_and_the_extent_knows_its_size(store, clock):
    empty, sizes = store.server_metrics().disk, []
    for _ in range(30):
        write(store, 1000)
        clock.advance(1)
        while store.history.trim(clock() - 10):
            pass
        sizes.append(store.server_metrics().disk - empty)
    assert sizes[-1] <= sizes[12] * 1.02
    assert store.history.extent().size == pytest.approx(sizes[-1], rel=0.25)


def test_a_look_up_and_the_extent_cost_no_more_with_ten_times_the_entries(store):
    def instructions():
        steps = []
        store._connection.set_progress_handler(lambda: steps.append(1), 1)
        assert store.history.read([known, "absent"]).keys() == {known}
        store.history.extent()
        store._connection.set_progress_handler(None, 1)
        return len(steps)

    known = write(store, 2000)[1000]
    before = instructions()
    write(store, 18_000)
    assert instructions() <= before * 1.1


def test_a_process_that_keeps_reading_lets_the_log_start_afresh(store, path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LONG_READ", 0)
    monkeypatch.setattr(checkpoints, "_READING_BETWEEN", 0)
    write(store, 1000)
    once = Path(f"{path}-wal").stat().st_size
    with closing(SqliteStore(path, "shop")) as reader:
        for _ in range(10):  # Each write comes during a read, as it does in a long search.
            reader._read(lambda db: (db.value("SELECT 1 FROM $history"), write(store, 1000)))
    assert Path(f"{path}-wal").stat().st_size < 3 * once


def test_totals_recover_from_rows_that_were_deleted_by_hand(store, path):
    store.history.limit = 100_000
    write(store, 1000)
    by_hand(path, "DELETE FROM $history")
    assert not store.history.trim(0)
    ids = write(store, 10)
    assert not store.history.trim(0)
    assert (len(store.history.read(ids)), store.history.extent().entries) == (10, 10)


def test_a_damaged_entry_hides_no_other_and_is_logged(store, path, caplog):
    ids = write(store, 3)
    by_hand(path, "UPDATE $history SET body = CAST('damaged' || char(10) || body AS BLOB)")
    assert store.history.read(ids).keys() == set(ids)
    assert "of a finished job is ignored" in caplog.text
