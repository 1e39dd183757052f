import uuid

import pytest

from duly.stores.memory import MemoryStore, MovableClock
from duly.stores.redis.store import RedisStore
from duly.stores.sqlite.store import SqliteStore


@pytest.fixture(params=["memory", "sqlite", "redis"])
def make_store(request, tmp_path):
    """Makes an empty store, in a namespace of its own, that keeps time by the given clock."""
    url = request.getfixturevalue("shared_redis").url if request.param == "redis" else None
    stores = []

    def make(clock):
        namespace = uuid.uuid4().hex
        if request.param == "sqlite":
            stores.append(SqliteStore(str(tmp_path / f"{namespace}.db"), namespace, clock))
        else:
            stores.append(RedisStore(url, namespace, clock) if url else MemoryStore(clock))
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
