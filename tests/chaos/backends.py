"""Each back end as the servers that it needs, which can be crashed and frozen."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.chaos.terms import SCALED
from tests.support.databases import MysqlServer, PostgresServer
from tests.support.mongo import MongoServer
from tests.support.rabbit import RabbitServer
from tests.support.servers import RedisServer
from tests.support.sqs import SqsServer

STORES = "sqlite", "redis", "postgres", "mysql", "mongodb"
BROKERS = "rabbitmq", "sqs"


@dataclass
class Service:
    port: int
    settings: dict[str, str]  # The environment variables that lead to it.
    crash: Callable
    start: Callable
    freeze: Callable
    thaw: Callable
    server: object

    def through(self, port):
        return {k: v.replace(str(self.port), str(port)) for k, v in self.settings.items()}


def _service(server, settings, crash):
    return Service(server.port, settings, crash, server.start, server.freeze, server.thaw, server)


def _queues_at(url):
    return {f"DULY_QUEUE_{queue.upper()}_URL": url for queue in ("within_5_seconds", SCALED)}


def redis(stack, folder):
    server = RedisServer(folder, "--appendonly", "yes", "--appendfsync", "always")
    stack.callback(server.stop)
    return [_service(server, {"DULY_URL": server.url}, server.stop)]


def database(kind, options=""):
    def start(stack, folder):
        server = stack.enter_context(kind())
        return [_service(server, {"DULY_URL": server.url + options}, server.kill)]

    return start


def rabbitmq(stack, folder):
    (folder / "rabbit").mkdir()
    server = stack.enter_context(RabbitServer(folder / "rabbit"))
    return [*redis(stack, folder), _service(server, _queues_at(server.url()), server.crash)]


def sqs(stack, folder):
    it = stack.enter_context(SqsServer())
    settings = it.environment() | _queues_at(it.url)
    fake = Service(it.port, settings, it.stop, it.start, it.hang, it.heal, it)
    return [*redis(stack, folder), fake]


BACKENDS = {
    "sqlite": lambda stack, folder: [],
    "redis": redis,
    "postgres": database(PostgresServer),
    "mysql": database(MysqlServer),
    # Otherwise the driver would learn the server's own address, and go round the proxy.
    "mongodb": database(MongoServer, "?directConnection=true"),
    "rabbitmq": rabbitmq,
    "sqs": sqs,
}
