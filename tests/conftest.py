import gc
import uuid
from pathlib import Path

import pytest

from duly.stores.memory import MemoryStore
from duly.stores.mongodb.store import MongoStore
from duly.stores.mysql.store import MysqlStore
from duly.stores.postgres.store import PostgresStore
from duly.stores.redis.store import RedisStore
from duly.stores.sqlite.store import SqliteStore
from tests.support.clock import MovableClock
from tests.support.crowding import room
from tests.support.databases import Database, MysqlServer, PostgresServer
from tests.support.desk import Desk
from tests.support.mongo import MongoServer
from tests.support.project import Project
from tests.support.receiver import Receiver
from tests.support.redis_shapes import Rack
from tests.support.servers import RedisServer
from tests.support.tasks import stopping_tasks

pytest_plugins = ["tests.support.brokers"]

SERVED = {
    "redis": RedisStore,
    "postgres": PostgresStore,
    "mysql": MysqlStore,
    "mongodb": MongoStore,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What is built above the stores is tried on the database servers only by `make test-all`."""
    for item in items:
        if "desk" in item.fixturenames and item.callspec.params["make_store"] in (
            "postgres",
            "mysql",
            "mongodb",
        ):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all the tests and libraries again.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    if not hasattr(item.config, "workerinput"):
        return (yield)
    with room(Path(item.config.option.basetemp).parent):  # Before its time-out starts.
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _database_templates(request, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    Database.templates = own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(autouse=True)
def _no_task_outlives_its_test():
    with stopping_tasks():
        yield


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


@pytest.fixture
def own_redis(tmp_path_factory):
    """Starts a server that the test may configure, freeze or restart."""
    servers = []

    def start(*options):
        servers.append(RedisServer(tmp_path_factory.mktemp("redis"), *options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_mysql():
    with MysqlServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_mongodb():
    with MongoServer() as server:
        yield server


@pytest.fixture
def rack(tmp_path_factory):
    with Rack(tmp_path_factory) as rack:
        yield rack


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def url_of(request, tmp_path):
    def url(store):
        if store == "sqlite":
            return f"sqlite:///{tmp_path}/duly.db"
        return request.getfixturevalue(f"shared_{store}").url

    return url


@pytest.fixture(
    params=[
        "sqlite",
        "redis",
        pytest.param("postgres", marks=pytest.mark.slow),
        pytest.param("mysql", marks=pytest.mark.slow),
        pytest.param("mongodb", marks=pytest.mark.slow),
    ]
)
def url(request, url_of):
    return url_of(request.param)


@pytest.fixture
def project_on(tmp_path, namespace):
    projects = []

    def make(url, migrated=True):
        projects.append(Project(tmp_path, url, namespace))
        if migrated and url.startswith(("postgres", "mysql", "mongodb")):
            projects[-1].store.migrate()
        return projects[-1]

    yield make
    for project in projects:
        project.close()


@pytest.fixture
def project(project_on, url):
    """A project on each store in turn."""
    return project_on(url)


@pytest.fixture
def local(project_on, tmp_path):
    """A project on SQLite, for what no store has a say in."""
    return project_on(f"sqlite:///{tmp_path}/duly.db")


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


@pytest.fixture
def desk(store, clock):
    return Desk(store, clock)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
