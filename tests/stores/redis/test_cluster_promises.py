"""The store protocol's promises, on a cluster and as a user with the documented ACL rule."""

import pytest

from duly.stores.redis.store import RedisStore
from tests.stores.contract.test_history import *  # noqa: F403
from tests.stores.contract.test_promises import *  # noqa: F403
from tests.support.clock import MovableClock
from tests.support.redis_shapes import Cluster, Rack

pytestmark = pytest.mark.slow
# It names the stores that it is for, and Redis is not one.
del test_a_store_that_writes_in_steps_leaves_its_writes_to_a_remote_writer  # noqa: F821
del test_history_goes_with_its_namespace_and_no_other  # noqa: F821  # There is only one here.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Rack(tmp_path_factory) as rack:
        cluster = Cluster(rack, "shop")
        cluster.home.add_user("shop", "Cluster", "duly replay")  # For the promise about erasing.
        yield cluster


@pytest.fixture
def clock():
    return MovableClock(1_800_000_000)


@pytest.fixture
def store(cluster, clock):
    store = RedisStore(cluster.url(cluster.other), "shop", clock)
    yield store
    store.close()
    cluster.home.do("FLUSHALL")


@pytest.fixture
def make_store(store):
    return lambda clock: store
