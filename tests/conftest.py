import uuid

import pytest

from tests.support.databases import MysqlServer, PostgresServer
from tests.support.project import Project
from tests.support.redis_shapes import Rack
from tests.support.servers import RedisServer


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
    ]
)
def url(request, url_of):
    return url_of(request.param)


@pytest.fixture
def project_on(tmp_path, namespace):
    projects = []

    def make(url, migrated=True):
        projects.append(Project(tmp_path, url, namespace))
        if migrated and url.startswith(("postgres", "mysql")):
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
