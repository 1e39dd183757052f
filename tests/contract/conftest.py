import uuid

import pytest

from duly.stores.memory import MemoryStore, MovableClock
from duly.stores.mysql.store import MysqlStore
from duly.stores.postgres.store import PostgresStore
from duly.stores.redis.store import RedisStore
from duly.stores.sqlite.store import SqliteStore

SERVED = {"redis": RedisStore, "postgres": PostgresStore, "mysql": MysqlStore}


@pytest.fixture(params=["memory", "sqlite", *SERVED])
def make_store(request, url_of, tmp_path):
    """Makes an empty store, in a namespace of its own, that keeps time by the given clock."""
    stores = []

    def make(clock):
        namespace = uuid.uuid4().hex
        if request.param == "sqlite":
            stores.append(SqliteStore(str(tmp_path / f"{namespace}.db"), namespace, clock))
        elif request.param == "memory":
            stores.append(MemoryStore(clock))
        else:
            stores.append(SERVED[request.param](url_of(request.param), namespace, clock))
        stores[-1].migrate()
        return stores[-1]

    yield make
    for store in stores:
        store.close()


@pytest.fixture
def clock():
    return MovableClock(1_800_000_000)


@pytest.fixture
def store(make_store, clock):
    return make_store(clock)
