"""Fixtures that put a project on a broker."""

import pytest

from duly.brokers.rabbitmq import topology
from tests.support.rabbit import RabbitServer
from tests.support.sqs import SqsServer

QUEUES = "WITHIN_5_SECONDS", "WITHIN_5_MINUTES"


@pytest.fixture(scope="session")
def shared_rabbitmq(tmp_path_factory):
    with RabbitServer(tmp_path_factory.mktemp("rabbit")) as server:
        yield server


@pytest.fixture
def broker_url(request, monkeypatch):
    def url(kind):
        if kind == "rabbitmq":
            monkeypatch.setattr(topology, "SAVED_AFTER", 0)  # This server never crashes.
            return request.getfixturevalue("shared_rabbitmq").url()
        if kind == "redis":
            return request.getfixturevalue("shared_redis").url
        server = SqsServer()
        server.start()
        request.addfinalizer(server.stop)
        server.apply(monkeypatch)
        return server.url_of("", fifo="true") if kind == "fifo" else server.url

    return url


@pytest.fixture(
    params=[
        "redis",
        pytest.param("sqs", marks=pytest.mark.slow),
        pytest.param("rabbitmq", marks=pytest.mark.slow),
    ]
)
def broker(request, broker_url):
    return broker_url(request.param)


@pytest.fixture
def put_on(monkeypatch):
    """Puts the shop's queues on a broker, as an operator would: through the environment."""

    def put(project, url, queues=QUEUES):
        for queue in queues:
            monkeypatch.setenv(f"DULY_QUEUE_{queue}_URL", url)
        project.deploy()
        project.app._core.backends.migrate()
        return project

    return put


@pytest.fixture
def brokered(local, broker, put_on):
    """A project on SQLite, with its queues on each broker in turn."""
    return put_on(local, broker)
