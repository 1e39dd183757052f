"""Redis users who may do only what the guide says that Duly needs."""

import re
from importlib.resources import files

import pytest

import duly
from duly.model.changes import Remove
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.load import refusal_in_time
from tests.support.redis_shapes import documented_rule
from tests.support.servers import PASSWORD


@pytest.fixture
def server(rack, namespace):
    server = rack.start(password="for-the-operator")
    server.add_user(namespace)
    return server


@pytest.fixture
def url(server):
    return f"redis://duly:{PASSWORD}@{server.address}"


def denials(server):
    """Leaves out the driver's greeting, which it does without."""
    objects = [entry[entry.index(b"object") + 1] for entry in server.do("ACL", "LOG")]
    return [name for name in objects if not name.startswith(b"client")]


@pytest.mark.slow
def test_a_worker_and_the_commands_run_under_the_documented_rule(project, server):
    project.cli("migrate")
    worker = project.worker()
    assert project.shop.add.with_options(delay=0.1).enqueue(1, 2).result("30s") == 3
    failed = project.shop.fail.enqueue("x")
    project.wait_state(failed, "dead")
    project.cli("pause", "within_5_seconds")
    project.cli("dead", "retry", "--all")
    assert project.json("status")["queues"][0]["ready"] == 1
    project.cli("jobs", "cancel", failed.id)
    assert worker.stop() == 0
    assert denials(server) == []
    assert PASSWORD not in worker.log.read_text()


def test_the_documented_rule_has_every_command_that_a_script_names(server):
    sources = [path.read_text() for path in (files("duly.stores.redis") / "lua").iterdir()]
    words = {word.lower() for word in re.findall(r"'([A-Z]+)'", "".join(sources))}
    named = words & set(server.do("COMMAND"))
    assert "zrange" in named
    assert named - {rule.removeprefix("+") for rule in documented_rule("default")} == set()


def test_the_store_works_under_the_documented_rule(project, server):
    store, wanted = project.store, ClaimRequest(1, [("within_5_seconds", 1)])
    store.migrate()
    project.shop.quick.enqueue()
    store.heartbeat([Lease("owner", 600, new=True)])
    assert store.wait(wanted, 1)
    [job] = store.exchange("owner", 1, [], wanted).jobs
    assert store.apply([Remove(job.id, job.version)])
    assert (store.purge(), store.stats().queues, store.warnings()) == (0, {}, [])
    assert denials(server) == []


def test_any_permission_missing_from_the_rule_is_named_before_anything_is_written(
    project, server, namespace
):
    commands = [word[1:] for word in documented_rule(namespace) if word.startswith("+")]
    spared = {"info", "role", "wait"}  # Duly can do without them.
    if server.do("INFO", "server")["redis_version"].startswith("6."):
        spared.add("bzpopmin")  # No script may try it there, and none uses it.
    for command in sorted({*commands} - spared):
        server.do("ACL", "SETUSER", "duly", f"-{command}")
        error = refusal_in_time(project.deploy().quick.enqueue)
        assert command in str(error).lower().partition(server.address)[2]
        assert "docs/redis.md" in str(error)
        assert (error.job_id, server.do("DBSIZE")) == (None, 0)
        server.do("ACL", "SETUSER", "duly", f"+{command}")


def test_a_worker_that_lacks_a_permission_says_so_and_starts_once_it_is_granted(project, server):
    job = project.shop.add.enqueue(1, 2)
    server.do("ACL", "SETUSER", "duly", "-zremrangebyrank")
    worker = project.start("worker")
    assert "ZREMRANGEBYRANK" in str(worker.wait_for("store unavailable, retrying"))
    server.do("ACL", "SETUSER", "duly", "+zremrangebyrank")
    assert job.result("30s") == 3
    assert PASSWORD not in worker.log.read_text()


@pytest.mark.slow
def test_a_user_denied_dangerous_commands_works_and_is_warned_of_what_went_unchecked(
    project, server
):
    server.do("ACL", "SETUSER", "duly", "+@all", "-@dangerous")
    assert "Give the user +info" in project.cli("migrate").stderr
    project.worker()
    assert project.shop.add.enqueue(1, 2).result("30s") == 3


def test_the_rule_keeps_a_user_out_of_other_namespaces(url):
    error = refusal_in_time(lambda: duly.App(url, namespace="theirs").get("id"))
    assert "keys" in str(error)
    assert "docs/redis.md" in str(error)


def test_the_addition_for_replays_lets_one_erase_its_namespace(server, url, namespace):
    server.add_user(namespace, "duly replay")
    store = duly.App(url, namespace="replay-1")._core.store
    store.migrate()
    assert server.do("DBSIZE") == 1
    store.erase()
    assert server.do("DBSIZE") == 0


def test_the_addition_for_a_client_name_lets_connections_carry_it(server, url, namespace):
    server.add_user(namespace, "client_name=")
    app = duly.App(f"{url}?client_name=shop", namespace=namespace)
    assert app.get("id") is None
    assert b" name=shop " in server.do("CLIENT", "LIST")


@pytest.mark.parametrize("login", [f"duly:{PASSWORD}x@", f"nobody:{PASSWORD}@", ""])
def test_a_wrong_login_is_named_as_the_cause(server, login):
    app = duly.App(f"redis://{login}{server.address}")
    assert "Check the URL's user and password" in str(refusal_in_time(lambda: app.get("id")))


def test_a_password_that_the_server_echoes_is_not_repeated(rack):
    server = rack.start('rename-command AUTH ""')
    app = duly.App(f"redis://:{PASSWORD}@{server.address}")
    assert "unknown command" in str(refusal_in_time(lambda: app.get("id")))
