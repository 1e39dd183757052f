"""Throw-away Redis in the shapes that production has: with TLS, sentinels, or as a cluster."""

import contextlib
import random
import re
import socket
import subprocess
from pathlib import Path

import pytest
import redis
import trustme
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.servers import PASSWORD, RedisServer, find_program
from tests.support.waiting import wait_until

GUIDE = (Path(__file__).parents[2] / "docs" / "redis.md").read_text()
SERVICE = "jobs"
BUS = 10000  # A cluster's nodes talk to each other this far above their ports.

BUSY_APP = """
@app.job(within="5s", cron="* * * * * *")
def tick() -> None:
    note("tick")

@app.job(within="5s", keep="1h", limits=duly.Concurrency(1))
def limited() -> None: ...

@app.job(within="5s", keep="1h", retry=duly.Retry(attempts=2, backoff=0.01))
def flaky() -> None:
    assert duly.current().attempt == 2
"""


def fill_for_draining(project):
    """Gives `BUSY_APP` one of each kind of work that makes a worker write."""
    shop, flow = project.shop, project.app.workflow()
    join = flow.add(shop.add.prepare(1, 2), after=[flow.add(shop.quick.prepare()) for _ in "ab"])
    flow.start()
    return [
        join,
        shop.add.enqueue(1, 2),
        shop.flaky.enqueue(),
        *(shop.limited.enqueue() for _ in "abc"),
    ]


def assert_drains(project, handles):
    for handle in handles:
        project.wait_state(handle, "done")
    project.wait_for("tick", count=2)


def documented_rule(namespace, *uses):
    """The arguments of ACL SETUSER, read from the guide so that the two can't part ways."""
    rule = re.search(r"ACL SETUSER ([^`]+)```", GUIDE)[1]
    for use in uses:
        rule += " " + re.search(rf"(?m)^{use}: +(.+)", GUIDE)[1]
    return rule.replace("PASSWORD", PASSWORD).replace("{default}", f"{{{namespace}}}").split()


def quiet_port():
    """Below the ports that connections are given, so that it is still free after a restart."""
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with contextlib.suppress(OSError), socket.socket() as main, socket.socket() as bus:
            main.bind(("127.0.0.1", port))
            bus.bind(("127.0.0.1", port + BUS))
            return port


class Certificates:
    def __init__(self, folder, name="127.0.0.1", **validity):
        folder.mkdir()
        self.ca, self.cert, self.key = (folder / f"{part}.pem" for part in ("ca", "cert", "key"))
        authority = trustme.CA()
        leaf = authority.issue_cert(name, **validity)
        authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
        self.trusting = f"ssl_ca_certs={self.ca}"
        self.presenting = f"ssl_certfile={self.cert}&ssl_keyfile={self.key}"


class Instance(RedisServer):
    """A server or a sentinel, set up by the lines of a configuration file."""

    def __init__(self, folder, lines, tls=None, password=None, sentinel=False):
        self._program = find_program("redis-server", "valkey-server")
        self._folder, self._tls, self._password = folder, tls, password
        self._flags = ["--sentinel"] if sentinel else []
        lines = ["bind 127.0.0.1", f"dir {folder}", *lines]
        if not sentinel:
            lines = ['save ""', "appendonly yes", "repl-diskless-sync-delay 0", *lines]
        if password:
            lines += [f"requirepass {password}"]
        if tls:
            lines += ["port 0", "tls-replication yes", "tls-cluster yes"]
            lines += [f"tls-cert-file {tls.cert}", f"tls-key-file {tls.key}"]
            lines += [f"tls-ca-cert-file {tls.ca}"]
        for _ in range(5):
            self.port = quiet_port()
            listen = f"{'tls-port' if tls else 'port'} {self.port}"
            (folder / "redis.conf").write_text("\n".join([listen, *lines, ""]))
            if self.start():
                return
        pytest.fail(f"Redis did not start: {self.log()}")

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def folder(self):
        return self._folder

    def log(self):
        return (self._folder / "redis.log").read_text()

    def start(self):
        with (self._folder / "redis.log").open("w") as output:
            command = [self._program, self._folder / "redis.conf", *self._flags]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        ready = "+monitor" if self._flags else "Ready to accept"
        wait_until(lambda: ready in self.log() or not self.alive, "Redis to start")
        return self.alive

    @property
    def alive(self):
        return self._process.poll() is None

    def client(self):
        options = {"password": self._password, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        if tls := self._tls:
            options |= {"ssl": True, "ssl_cert_reqs": "none", "ssl_check_hostname": False}
            options |= {"ssl_certfile": str(tls.cert), "ssl_keyfile": str(tls.key)}
        return redis.Redis("127.0.0.1", self.port, socket_timeout=30, **options)

    def do(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def is_primary(self):
        def role():
            with contextlib.suppress(redis.ConnectionError):  # A change of role cuts clients off.
                return self.do("ROLE")[0]

        return wait_until(role, "Redis to give its role") == b"master"

    def skip_on_redis_6(self, lack):
        if self.do("INFO", "server")["redis_version"].startswith("6."):
            pytest.skip(f"Redis 6 {lack}")

    def add_user(self, namespace, *uses):
        self.do("ACL", "SETUSER", *documented_rule(namespace, *uses))

    def wait_for_confirmation(self):
        """A new replica is sent no writes until it has first answered, which may take a second."""
        with self.client() as client:
            wait_until(
                lambda: client.pipeline(False).publish("", "").wait(1, 100).execute()[1],
                "a replica to confirm a write",
            )

    def cut_off_replicas(self):
        """They stay up, and can't connect again."""
        self.do("ACL", "SETUSER", "default", "-psync", "-sync")
        self.do("CLIENT", "KILL", "TYPE", "replica")

    def offset(self):
        return self.do("INFO", "replication")["master_repl_offset"]

    def catch_up_with(self, primary):
        wait_until(lambda: self.do("ROLE")[3:4] == [b"connected"], "the replica to connect")
        written = primary.offset()
        wait_until(lambda: self.offset() >= written, "the replica to catch up")


class Rack:
    """Starts instances, and kills them all at the end."""

    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory
        self._instances = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for instance in self._instances:
            instance.stop()

    def start(self, *lines, **options):
        self._instances.append(Instance(self._folders.mktemp("redis"), lines, **options))
        return self._instances[-1]

    def certificates(self, *name, **validity):
        return Certificates(self._folders.mktemp("tls") / "pem", *name, **validity)


class Watched:
    """A primary, its replicas and three sentinels."""

    def __init__(self, rack, namespace, replicas=1, down_after=60, tls=None, password=None):
        self.primary = rack.start(tls=tls)
        follow = f"replicaof 127.0.0.1 {self.primary.port}"
        self.replicas = [rack.start(follow, tls=tls) for _ in range(replicas)]
        for server in (self.primary, *self.replicas):
            server.add_user(namespace, "A database other than 0")
        wait_until(lambda: len(self.primary.do("ROLE")[2]) == replicas, "the replicas to sync")
        if replicas:
            self.primary.wait_for_confirmation()
        lines = [
            f"sentinel monitor {SERVICE} 127.0.0.1 {self.primary.port} 2",
            f"sentinel down-after-milliseconds {SERVICE} {down_after * 1000}",
            f"sentinel failover-timeout {SERVICE} 5000",
        ]
        self.sentinels = [
            rack.start(*lines, tls=tls, password=password, sentinel=True) for _ in range(3)
        ]
        hosts = ",".join(sentinel.address for sentinel in self.sentinels)
        self.url = f"redis{'s' if tls else ''}+sentinel://duly:{PASSWORD}@{hosts}/{SERVICE}/1"

    def wait_until_acquainted(self):
        for sentinel in self.sentinels:
            wait_until(
                lambda s=sentinel: len(s.do("SENTINEL", "SENTINELS", SERVICE)) == 2,
                "the sentinels to meet",
            )

    def order_failover(self, sentinel):
        def accepted():
            with contextlib.suppress(redis.ResponseError):  # Until it has looked at a replica.
                return sentinel.do("SENTINEL", "FAILOVER", SERVICE)

        wait_until(accepted, "the sentinel to start a failover")

    def promoted(self):
        return wait_until(
            lambda: next(filter(Instance.is_primary, self.replicas), None), "a promotion", 60
        )


class Cluster:
    """Three primaries, of which the first holds the namespace and may have a replica."""

    def __init__(self, rack, namespace, replica=False, node_timeout=60, tls=None):
        lines = "cluster-enabled yes", f"cluster-node-timeout {node_timeout * 1000}"
        self.nodes = [rack.start(*lines, tls=tls) for _ in range(4 if replica else 3)]
        self.home, self.other, third = self.nodes[:3]
        self.slot = key_slot(namespace.encode())
        rest = [slot for slot in range(16384) if slot != self.slot]
        shares = [self.slot, *rest[:5000]], rest[5000:10000], rest[10000:]
        for node, slots in zip((self.home, self.other, third), shares, strict=True):
            node.do("CLUSTER", "ADDSLOTS", *slots)
        for epoch, node in enumerate(self.nodes, 1):
            node.add_user(namespace, "Cluster")
            node.do("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for n, node in enumerate(self.nodes):
            for earlier in self.nodes[:n]:
                node.do("CLUSTER", "MEET", "127.0.0.1", earlier.port)
        self._wait_for_all(lambda node: b"handshake" not in node.do("CLUSTER", "NODES"))
        self._wait_for_all(lambda node: b"cluster_state:ok" in node.do("CLUSTER", "INFO"))
        if replica:
            self.replica = self.nodes[3]
            self.replica.do("CLUSTER", "REPLICATE", self.home.do("CLUSTER", "MYID"))
            self.replica.catch_up_with(self.home)
            self._wait_for_all(lambda node: b"slave" in node.do("CLUSTER", "NODES"))

    def url(self, *nodes):
        return f"redis://duly:{PASSWORD}@{','.join(node.address for node in nodes)}"

    def start_move(self, source, target):
        target.do("CLUSTER", "SETSLOT", self.slot, "IMPORTING", source.do("CLUSTER", "MYID"))
        source.do("CLUSTER", "SETSLOT", self.slot, "MIGRATING", target.do("CLUSTER", "MYID"))

    def keys_on(self, node):
        return node.do("CLUSTER", "GETKEYSINSLOT", self.slot, 1000)

    def move_key(self, key, source, target):
        source.do("MIGRATE", "127.0.0.1", target.port, key, 0, 30000)

    def finish_move(self, source, target):
        while keys := self.keys_on(source):
            self.move_key(keys[0], source, target)
        for node in (target, source):
            node.do("CLUSTER", "SETSLOT", self.slot, "NODE", target.do("CLUSTER", "MYID"))

    def _wait_for_all(self, condition):
        wait_until(lambda: all(map(condition, self.nodes)), "the cluster to agree")
