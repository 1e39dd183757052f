"""MongoDB URLs and servers whose settings are not the stock ones."""

import socket
import socketserver
import struct
import threading
from contextlib import closing, suppress

import bson
import pytest
import trustme

import duly
from duly.model.changes import Append, Insert, Move, Put
from duly.model.jobs import State
from duly.model.terms import Term
from duly.stores import open_store
from duly.stores.durability import Durability
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.load import refusal_in_time
from tests.support.mongo import Mongod, MongoServer, ReplicaSet, initiate
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

OP_MSG = 2013


@pytest.fixture
def server(shared_mongodb):
    return shared_mongodb


@pytest.mark.parametrize(
    "query",
    [
        "minPoolSize=5",
        "minPoolSize=50&maxPoolSize=100&maxConnecting=10&waitQueueMultiple=5",
        "retryWrites=true&w=majority&appName=Cluster0",
        "retrywrites=false&maxIdleTimeMS=120000&appName=@shop@",
        "readPreference=primary&appname=MongoDB%20Compass&ssl=false&authMechanism=DEFAULT",
        "directConnection=true&serverSelectionTimeoutMS=2000&appName=mongosh+2.3.1",
        "maxIdleTimeMS=0&waitQueueTimeoutMS=0&maxLifeTimeMS=0&heartbeatFrequencyMS=100",
        "timeoutMS=1&socketTimeoutMS=1&connectTimeoutMS=1&serverSelectionTimeoutMS=1",
        "w=0&journal=true&wtimeout=5000&fsync=true&safe=false",
        "readPreference=secondary&readPreferenceTags=nodeType:ANALYTICS&maxStalenessSeconds=120",
        "readPreferenceTags=dc:ny&readConcernLevel=linearizable",
        "useNewUrlParser=true&useUnifiedTopology=true&poolSize=10&serverSelectionTryOnce=false",
        "replicaSet=rs0;uuidRepresentation=standard;compressors=zlib",
        "authSource=shop&",
    ],
)
def test_ordinary_options_are_accepted(server, namespace, query):
    with closing(open_store(f"{server.url}?{query}", namespace)) as store:
        assert store.revision() == 0


def test_a_pools_minimum_opens_no_more_connections(server, namespace):
    with closing(open_store(f"{server.url}?minPoolSize=5", namespace)) as store:
        store.migrate()
        assert store.apply([Insert("a", "q", "job")])
        pool = store._server._database().client.options.pool_options
        assert (pool.min_pool_size, pool.max_pool_size) == (0, 3)


def test_a_stock_server_has_nothing_said_of_it(server, namespace):
    with closing(open_store(f"{server.url}?w=0&journal=false", namespace)) as store:
        assert store.durability() == Durability()
        store.migrate()
        assert store.durability() == Durability()


class InMemory(socketserver.BaseRequestHandler):
    """Relays to a real server, and names its engine as one with the inMemory engine does.

    Only the Enterprise and Percona builds have that engine.
    """

    def handle(self):
        with suppress(OSError, struct.error), socket.create_connection(self.server.real) as real:
            while True:
                real.sendall(self.read(self.request))
                reply = self.read(real)
                if struct.unpack_from("<i", reply, 12) == (OP_MSG,):
                    body = bson.encode(self.renamed(bson.decode(reply[21:])))
                    reply = struct.pack("<i", 21 + len(body)) + reply[4:21] + body
                self.request.sendall(reply)

    def read(self, source):
        head = source.recv(4, socket.MSG_WAITALL)
        return head + source.recv(struct.unpack("<i", head)[0] - 4, socket.MSG_WAITALL)

    def renamed(self, reply):
        for found in reply.get("cursor", {}).get("firstBatch", ()):
            if stats := found.get("storageStats"):
                stats["inMemory"] = stats.pop("wiredTiger")
        if "storageEngine" in reply:
            reply["storageEngine"] |= {"name": "inMemory", "persistent": False}
        return reply


@pytest.fixture
def in_memory(server):
    """A URL."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), InMemory) as relay:
        relay.real, relay.daemon_threads = ("127.0.0.1", server.port), True
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        port = relay.server_address[1]
        yield server.url.replace(str(server.port), str(port)) + "?directConnection=true"
        relay.shutdown()


def test_an_engine_in_memory_takes_jobs_only_with_durable_false(in_memory, project_on):
    project = project_on(in_memory)
    with pytest.raises(duly.Unavailable, match=r"inMemory.*wiredTiger.*durable=false"):
        project.shop.quick.enqueue()
    project.connect_to(f"{in_memory}&durable=false")
    project.deploy().quick.enqueue()
    assert project.queue().ready == 1


@pytest.mark.slow
def test_commands_refuse_that_engine_and_a_worker_drains_it_regardless(in_memory, project_on):
    project = project_on(in_memory)
    with pytest.raises(duly.Unavailable, match=r"inMemory.*wiredTiger.*durable=false") as caught:
        project.shop.add.enqueue(1, 2)
    for command in ("migrate", "check"):
        assert "inMemory" in project.refusal(command, status=1)
    assert (project.queue().ready, PASSWORD in str(caught.value)) == (0, False)

    project.connect_to(f"{in_memory}&durable=false")
    handle = project.deploy().add.enqueue(1, 2)
    for command in ("migrate", "check"):
        assert "inMemory" not in project.cli(command).stderr

    project.connect_to(in_memory)
    worker = project.worker()
    assert handle.result("30s") == 3
    wait_until(lambda: "inMemory" in worker.log.read_text(), "the worker to name the risk")


def test_a_user_who_may_monitor_learns_of_that_engine_before_setting_up(
    server, in_memory, namespace
):
    server.add_user(namespace, "readWrite", {"role": "clusterMonitor", "db": "admin"})
    with closing(open_store(in_memory.replace("//shop", f"//{namespace}"), namespace)) as store:
        (risk,) = store.durability().risks
    assert "inMemory" in risk


def reconfigure(server, **settings):
    config = server.command("replSetGetConfig")["config"]
    del config["term"]
    server.command("replSetReconfig", config | settings | {"version": config["version"] + 1})


@pytest.mark.slow
def test_a_job_survives_a_crash_whatever_the_url_and_the_servers_defaults_say(namespace):
    with MongoServer() as server:
        reconfigure(server, writeConcernMajorityJournalDefault=False)
        lax = {"w": 1, "j": False}
        server.command(
            "setDefaultRWConcern", defaultWriteConcern=lax, defaultReadConcern={"level": "majority"}
        )
        url = f"{server.url}?w=1&journal=false&retryWrites=false"
        with closing(open_store(url, namespace)) as store:
            store.migrate()
            for job_id in "abc":
                server.command("setParameter", journalCommitInterval=500)
                assert store.apply([Insert(job_id, "q", "job")])
                server.kill()
                assert server.start()
                wait_until(server.is_primary, "a primary")
                assert store.job(job_id)
            assert store.durability() == Durability()


@pytest.mark.slow
def test_no_job_is_accepted_or_read_on_the_word_of_one_member(namespace):
    with ReplicaSet() as members:
        members.wait_whole()
        primary = members.primary()
        primary.command("setDefaultRWConcern", defaultWriteConcern={"w": 1})
        url = f"{members.url}&w=1&readPreference=secondary"
        with closing(open_store(url, namespace)) as store:
            store.migrate()
            for member in members.members:
                if member is not primary:
                    member.command("fsync", lock=True)  # It still answers, but takes no write.
            assert refusal_in_time(lambda: store.apply([Insert("a", "q", "job")])).uncertain
            assert store.job("a")


def test_a_server_that_forbids_table_scans_runs_every_query(server, namespace, clock):
    with closing(open_store(server.url, namespace)) as store:
        store._clock = clock
        store.migrate()
        server.command("setParameter", notablescan=True)
        try:
            store.apply([Insert("a", "q", "job"), Insert("b", "q", "job", lane="l"), Put("k", "")])
            store.heartbeat([Lease("worker", 60, new=True)])
            (job,) = store.exchange("worker", 1, [], ClaimRequest(2, [("q", 2)])).jobs
            assert store.apply(
                [Move(job.id, job.version, State.DONE, keep=1), Append("a", b'["a"]')]
            )
            clock.advance(3600)
            assert len(store.search("l", [Term("job")]).jobs) == 1
            assert store.history.search([Term("a")]).entries == store.history.read(["a"])["a"]
            assert (store.history.trim(clock()), store.history.extent().entries) == (False, 0)
            assert (store.purge(), store.wait(ClaimRequest(1, [("q", 1)]), 0)) == (1, False)
            assert store.stats().queues["q"].counts == {"blocked": 1}
            assert (list(store.lanes("")), store.records("")) == (["l"], {"k": ""})
        finally:
            server.command("setParameter", notablescan=False)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("tlsCAFile=ca.pem&tlsAllowInvalidCertificates=true", "contradict"),
        ("TLSCAFILE=ca.pem&tlsinsecure=true", "contradict"),
        ("tlsCAFile=ca.pem&tls=false", "contradict"),
        ("tlsCAFile=ca.pem&ssl=false", "contradict"),
        ("tlsCAFile=empty.pem", "path of a PEM file"),
        ("ssl=true&ssl_ca_certs=ca.pem", "options"),
    ],
)
def test_an_authority_that_would_go_unchecked_is_refused(
    server, tmp_path, monkeypatch, query, message
):
    monkeypatch.chdir(tmp_path)
    trustme.CA().cert_pem.write_to_path("ca.pem")
    (tmp_path / "empty.pem").touch()
    with pytest.raises(duly.Error, match=message) as caught:
        open_store(f"{server.url}?{query}", "default")
    assert PASSWORD not in str(caught.value)


@pytest.mark.slow
def test_an_authority_that_is_given_is_checked(tmp_path, namespace):
    server = Mongod(
        *("replSet=rs0", "tlsMode=allowTLS", "tlsCertificateKeyFile=own.pem", "tlsCAFile=ca.pem"),
        "tlsAllowConnectionsWithoutCertificates",
    )
    authority, ca = trustme.CA(), server.folder / "ca.pem"
    certificate = authority.issue_cert("db.shop.test", common_name="db.shop.test")
    certificate.private_key_and_cert_chain_pem.write_to_path(server.folder / "own.pem")
    authority.cert_pem.write_to_path(ca)
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger.pem")
    any_name = "tlsAllowInvalidHostnames=true"

    def revision(query):
        with closing(open_store(f"{server.url}?{query}", namespace)) as store:
            return store.revision()

    with server:
        initiate([server])
        assert revision(f"tlsCAFile={ca}&{any_name}") == 0
        with pytest.raises(duly.Unavailable, match="a name that its certificate lists"):
            revision(f"tlsCAFile={ca}")
        with pytest.raises(duly.Unavailable, match="authority's certificate"):
            revision(f"tlsCAFile={tmp_path}/stranger.pem&{any_name}")
