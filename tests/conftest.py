import uuid

import pytest

from tests.support.project import Project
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


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("shared_redis").url
    return f"sqlite:///{tmp_path}/duly.db"


@pytest.fixture
def project_on(tmp_path, namespace):
    projects = []

    def make(url):
        projects.append(Project(tmp_path, url, namespace))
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
