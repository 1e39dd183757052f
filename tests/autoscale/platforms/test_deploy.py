"""What `duly deploy` prints, given to the programs that read it. Kubernetes has its own file."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from duly.runtime.listening import listen
from tests.support.heroku import FakeHeroku
from tests.support.project import Running
from tests.support.scalingo import FakeScalingo
from tests.support.servers import find_program, free_port
from tests.support.waiting import wait_until

SIZED = """
app.queue(within="5s", max_memory="300MB", cpu=0.5, size="standard-2x", max_workers=4)
app.queue("web", within="1m")
app.queue("Mail.out")
app.queue("mail_in")
app.pool("post", ["Mail.out", "mail_in"])
"""
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

SLOW_FORMS = [
    pytest.param(it, marks=pytest.mark.slow)
    for it in ("procfile", "keda", "ecs", "compose", "systemd")
]


def printed(project, *arguments):
    return project.cli("deploy", *arguments).stdout


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def start(project, command, **environment):
    log = project.folder / f"process-{len(project.running)}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=project.folder,
            env=project.environment(PATH=PATH, DULY_APP=None, **environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    project.running.append(Running(process, log))
    return project.running[-1]


def on_loopback(text):
    return re.sub(r"0\.0\.0\.0|\[::]", "127.0.0.1", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fake", "release"),
    [(FakeHeroku, "release"), (FakeScalingo, "postdeploy")],
)
def test_a_procfile_runner_starts_the_procfile(local, fake, release):
    text = printed(local, "procfile", "--platform", fake.name)
    (local.folder / "Procfile").write_text(on_loopback(text))
    kinds = yaml.safe_load(text)  # As Scalingo reads it.
    assert list(kinds) == [release, "autoscaler", "web", "within5seconds", "within5minutes"]
    honcho, port = [sys.executable, "-m", "honcho", "start", "--no-prefix"], free_port()
    assert start(local, [*honcho, release]).wait() == 0

    del kinds[release]
    with fake(dict.fromkeys(kinds)) as api:
        runner = start(
            local,
            [*honcho, "--port", str(port), "web", *(kinds.keys() - {"web"})],
            DULY_WEB_PASSWORD="open-sesame",
            **api.settings(),
        )
        local.shop.quick.enqueue("urgent")
        local.shop.bulk.enqueue("bulk")
        local.wait_for("end", count=2, timeout=90)
        url = runner.wait_for("dashboard")["url"]
        assert httpx2.get(f"{url}healthz", trust_env=False).is_success
        wait_until(lambda: api.counts["within5seconds"], "the autoscaler to reach the platform")
        runner.stop()
    assert len(runner.lines("worker stopped")) == 2


needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="it needs IPv6")


def answers_over_both(port):
    urls = (f"http://{host}:{port}/healthz" for host in ("[::1]", "127.0.0.1"))
    return all(httpx2.get(url, trust_env=False).is_success for url in urls)


@needs_ipv6
def test_the_web_dyno_answers_over_ipv6_and_ipv4(local):
    line = yaml.safe_load(printed(local, "procfile"))["web"]
    dyno = start(local, ["sh", "-c", f"exec {line}"], PORT="0", DULY_WEB_PASSWORD="open-sesame")
    assert answers_over_both(httpx2.URL(dyno.wait_for("dashboard")["url"]).port)


@needs_ipv6
@pytest.mark.slow
def test_a_pods_probes_answer_over_ipv6_and_ipv4(local):
    *_, pool = yaml.safe_load_all(printed(local, "kubernetes"))
    [container] = pool["spec"]["template"]["spec"]["containers"]
    words = [it.replace("8766", "0").replace("$(POD_NAME)", "a") for it in container["command"]]
    pod = start(local, words)
    wait_until(lambda: answers_over_both(pod.wait_for("probes")["port"]), "both probes")


def test_with_no_ipv6_every_address_is_every_ipv4_one(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with listen("::", 0) as listener:
        assert listener.getsockname()[0] == "0.0.0.0"


def test_the_keda_manifest_names_its_version_and_keeps_its_finished_job(local):
    text = printed(local, "keda")
    assert "# It needs KEDA 2.19 or later" in text
    [job] = [it for it in yaml.safe_load_all(text) if it["kind"] == "Job"]
    assert "ttlSecondsAfterFinished" not in job["spec"]


def test_a_procfile_has_sizes_and_names_that_the_platform_allows(local):
    local.deploy(SIZED)
    text = printed(local, "procfile")
    assert "# heroku ps:type within5seconds=standard-2x\n" in text
    kinds = yaml.safe_load(text)
    assert kinds["webpool"] == 'duly worker --app shop:app --pool web --grace 25s --name "$DYNO"'
    assert kinds["web"].startswith("duly web")
    assert "--pool post " in kinds["post"]
    assert "at most 25 s" in local.refusal("deploy", "procfile", "--grace", "1m")


def test_compose_accepts_its_file_and_each_pool_scales_by_itself(local):
    local.deploy(SIZED)
    (local.folder / "compose.yaml").write_text(printed(local, "compose", "--prefix", "shop"))
    (local.folder / ".env").write_text(f"DULY_URL={local.url}\nDULY_WEB_PASSWORD=open-sesame\n")
    config = [find_program("docker-compose"), "-p", "shop", "config", "--format", "json"]
    done = run(*config, cwd=local.folder, env=local.environment())
    services = json.loads(done.stdout)["services"]
    urgent = services["shop-within-5-seconds"]
    assert (urgent["cpu_shares"], int(urgent["mem_limit"])) == (512, 5 * (2 * 300 + 64) * 2**20)
    assert urgent["depends_on"]["shop-migrate"]["condition"] == "service_completed_successfully"

    port = str(free_port())
    local.shop.quick.enqueue("urgent")
    bulk = local.shop.bulk.enqueue("bulk")
    service = start(local, [word.replace("8766", port) for word in urgent["command"]])
    local.wait_for("end", "urgent")
    check = [word.replace("8766", port) for word in urgent["healthcheck"]["test"][1:]]
    run(*check, env={"PATH": PATH})
    assert service.wait_for("running")["pools"] == ["within_5_seconds"]
    assert bulk.state() == "ready"
    start(
        local, [word.replace("8766", "0") for word in services["shop-within-5-minutes"]["command"]]
    )
    local.wait_for("end", "bulk")
    assert service.stop() == 0


def test_systemd_accepts_its_units_and_a_pool_s_command_runs(local):
    local.deploy(SIZED)
    folder = local.folder / "units"
    paths = printed(local, "systemd", "--prefix", "shop", "--output", folder).split()
    assert run(find_program("systemd-analyze"), "verify", *paths).stderr == ""
    together = printed(local, "systemd", "--prefix", "shop")
    assert all(Path(path).read_text() in together for path in paths)
    assert (folder / "shop.target").read_text().count("Wants=") == len(paths) - 1

    lines = (folder / "shop-within-5-seconds.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    assert (unit["CPUWeight"], unit["MemoryMax"]) == ("50", "3320M")
    local.shop.quick.enqueue()
    start(local, shlex.split(unit["ExecStart"]))
    local.wait_for("end")


@pytest.mark.parametrize("form", ["kubernetes", *SLOW_FORMS])
def test_a_printed_dashboard_does_not_start_without_a_password(local, form):
    text = printed(local, form)
    assert "DULY_WEB_PASSWORD" in text
    [command] = re.findall(r"duly,? web\b.*", on_loopback(text))
    words = re.sub(r"8765|\$PORT", "0", re.sub(r"[],'\"]", "", command)).split()
    assert "Set DULY_WEB_PASSWORD" in local.refusal(*words[1:], DULY_WEB_PASSWORD="")


def test_units_that_are_not_duly_s_are_never_overwritten(local):
    command = "deploy", "systemd", "--prefix", "shop", "--output", "units"
    local.cli(*command)
    local.cli(*command)
    (theirs := local.folder / "units" / "shop.target").write_text("[Unit]\n")
    assert "is not Duly's" in local.refusal(*command, status=1)
    assert theirs.read_text() == "[Unit]\n"


@pytest.mark.parametrize("form", ["procfile", "kubernetes", "keda", "ecs", "compose", "systemd"])
def test_no_secret_is_printed_and_no_store_is_needed(project_on, form):
    project = project_on(f"redis://:open-sesame@127.0.0.1:{free_port()}/0")
    text = project.cli("deploy", form, DULY_WEB_PASSWORD="open-sesame").stdout
    assert "within_5_minutes" in text
    assert "open-sesame" not in text


@pytest.mark.parametrize(
    ("extra", "arguments", "advice"),
    [
        ('app.queue("a_b"); app.queue("a.b")', ["kubernetes"], "would both be called"),
        ('app.queue("a_b"); app.queue("ab")', ["procfile"], "would both be called"),
        ("", ["keda", "--prefix", "3d"], "a letter first"),
        ("", ["kubernetes", "-n", "Shop"], "lower-case"),
        ("", ["compose", "--image", "a b"], "no spaces"),
    ],
)
def test_names_that_a_platform_would_refuse_are_refused_here(local, extra, arguments, advice):
    local.deploy(extra)
    assert advice in local.refusal("deploy", *arguments)


def test_pools_that_share_a_budget_share_one_service(local):
    local.deploy("app._core.max_connections = 20")
    services = yaml.safe_load(printed(local, "compose", "--prefix", "a", "--port", 9000))[
        "services"
    ]
    assert list(services) == ["a-migrate", "a-dashboard", "a-autoscaler"]
    assert "--only" not in services["a-autoscaler"]["command"]
    assert services["a-dashboard"]["ports"] == ["127.0.0.1:9000:8765"]
    assert "Leave out --only" in local.refusal("autoscale", "--only", "within_5_seconds")
