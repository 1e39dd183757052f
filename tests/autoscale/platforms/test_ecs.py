"""What `duly deploy ecs` prints, and `duly autoscale` under its policy, with real workers."""

import json
import subprocess
import sys

import pytest
import yaml

from duly.autoscale.platforms.ecs import fargate
from duly.autoscale.platforms.ecs.metadata import own_task_id
from duly.model.errors import Error
from duly.stores.workers import live_workers
from tests.support import ecs
from tests.support.ecs import FakeEcs, action_of, allows, listed, refusal
from tests.support.manual import DOCS
from tests.support.paas import DROP, Reply
from tests.support.reconcilers import hurry
from tests.support.waiting import wait_until

APP = """
    app.queue(within="5s", min_workers=0, scaling=duly.Depth(1, cooldown=0))
    app.queue("mail", concurrency=1, min_workers=0, max_workers=2,
              scaling=duly.Depth(1, cooldown=0))

    @app.job(queue="mail")
    def send(key: str) -> None:
        note("start", key, task=os.environ["ECS_CONTAINER_METADATA_URI_V4"].split("/")[-1])
        pass_gate(key)
        note("end", key)

    @app.on("alert")
    def tell(alert):
        note(alert.status, alert.kind, summary=alert.summary)
"""
MAIL = "duly-mail"
ON_ECS = "autoscale", "--platform", "ecs", "--prefix", "duly"
ECR = "123456789012.dkr.ecr.us-east-2.amazonaws.com/team/shop:1.4"


def printed(project, *flags):
    return project.cli("deploy", "ecs", "--prefix", "duly", *flags).stdout


def properties(template, resource):
    return template["Resources"][resource]["Properties"]


def container(template, task):
    return properties(template, task)["ContainerDefinitions"][-1]


def actions(policy):
    return {action for statement in policy["Statement"] for action in listed(statement["Action"])}


@pytest.fixture
def fake(local):
    local.deploy(APP)
    with FakeEcs(project=local) as fake:
        fake.template = yaml.safe_load(printed(local))
        ecs.deploy(fake, fake.template)
        yield fake


@pytest.mark.slow
@pytest.mark.parametrize("busy", [0, 1])
def test_the_printed_stack_scales_from_zero_and_back_and_stops_no_busy_task(local, fake, busy):
    fake.set(MAIL, 0)
    fake.runs = {MAIL}
    for key in "abc":  # The third keeps two workers wanted until both have started.
        local.shop.send.enqueue(key)
    local.open_gate("c")
    _, *command, _, _ = container(fake.template, "AutoscalerTask")["Command"]
    runner = local.start(*command, "--tick", 0.3, **fake.settings())
    keys = {start["task"]: start["key"] for start in local.wait_for("start", count=2)}
    staying, leaving = fake.live(MAIL)[busy], fake.live(MAIL)[1 - busy]
    assert live_workers(local.store.stats()).keys() == keys.keys()

    local.open_gate(keys[leaving.id])
    wait_until(lambda: len(fake.live(MAIL)) == 1, "a task to stop")
    assert fake.live(MAIL) == [staying]
    wait_until(lambda: not fake.protected(MAIL), "its protection to end")

    local.open_gate(keys[staying.id])
    assert staying.worker.wait() == leaving.worker.wait() == runner.stop() == 0
    assert sorted(local.keys("start")) == sorted(local.keys("end")) == [*"abc"]
    assert fake.history(MAIL) == [2, 1, 0]
    [warning] = [line for line in runner.lines() if line["level"] != "info"]
    assert "can't see this store" in warning["message"]  # It is SQLite.
    # The policy allowed every call, and allows only one that was not made, which follows a restart.
    assert {call.status for call in fake.calls} == {200}
    assert fake.permitted | {"ecs:GetTaskProtection"} == actions(fake.policy)


@pytest.mark.slow
def test_a_job_on_a_task_that_ecs_stops_is_handed_back_in_time(local):
    local.deploy(APP)
    with FakeEcs(project=local) as fake:
        job, template = local.shop.send.enqueue("a"), yaml.safe_load(printed(local, "-t", "1s"))
        fake.runs = {MAIL}
        ecs.deploy(fake, template)
        local.wait_for("start")
        [task] = fake.live(MAIL)
        fake.stop(task, "SpotInterruption")
        assert task.worker.wait() == 0
    assert container(template, "PoolMailTask")["StopTimeout"] == 6
    assert (job.state(), local.charges(job)) == ("ready", (0, 0))


def test_the_policy_reaches_only_the_pools_of_this_app(local, fake):
    alone = json.loads(printed(local, "--policy"))
    assert actions(alone) == actions(fake.policy)
    for policy in (fake.policy, alone):

        def may(action, resource, cluster="duly", policy=policy):
            context = {"ecs:cluster": fake.arn(f"cluster/{cluster}")}
            return allows(policy, f"ecs:{action}", resource and fake.arn(resource), context)

        for action in ("DescribeServices", "UpdateService"):
            assert may(action, f"service/duly/{MAIL}")
            assert not may(action, "service/duly/duly-autoscaler")
            assert not may(action, f"service/other/{MAIL}", "other")
        for action in ("DescribeTasks", "GetTaskProtection", "UpdateTaskProtection"):
            assert may(action, "task/duly/1")
            assert not may(action, "task/other/1", "other")
        assert may("ListTasks", "")
        assert not may("ListTasks", "", "other")
    assert "Policies" not in properties(fake.template, "AppRole")
    manual = (DOCS / "ecs.md").read_text()
    assert all(f"`{action.removeprefix('ecs:')}`" in manual for action in actions(alone))


def test_a_dry_run_only_reads_and_once_acts(local, fake):
    for key in "ab":
        local.shop.send.enqueue(key)
    report = local.json(*ON_ECS, "--once", "--dry-run", **fake.settings())
    [mail] = [it for it in report["decisions"] if it["pool"] == "mail"]
    assert (mail["current"], mail["workers"], fake.writes()) == (1, 2, [])
    local.cli(*ON_ECS, "--once", **fake.settings())
    assert fake.count(MAIL) == 2


@pytest.mark.slow
def test_a_missing_permission_fails_once_and_shows_in_an_alert(local, fake):
    denied = refusal("AccessDeniedException", "Not authorized to perform: ecs:ListTasks")
    fake.fault = lambda call: denied if action_of(call) == "ListTasks" else None
    done = local.cli(*ON_ECS, "--once", status=1, **fake.settings())
    assert "duly deploy ecs --policy" in done.stdout
    local.start(*ON_ECS, "--tick", 0.3, **fake.settings())
    assert "ecs:ListTasks" in local.wait_for("firing", "platform")[0]["summary"]


@pytest.mark.slow
def test_tasks_that_cannot_start_show_in_an_alert_and_in_doctor(local, fake):
    local.shop.send.enqueue("a")
    fake.set(MAIL, 0)
    fake.boots = False
    fake.set(MAIL, 1)
    fake.stop(fake.live(MAIL)[0], "TaskFailedToStart", "CannotPullContainerError: no such tag")
    local.start(*ON_ECS, "--tick", 0.3, **fake.settings())
    assert "no such tag" in local.wait_for("firing", "crashing")[0]["summary"]
    assert "no such tag" in local.cli("doctor", status=1).stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--image", ECR, "--cluster", "Shared_1", "--secret", "A"]])
def test_cloudformation_s_linter_accepts_the_template(local, flags):
    local.deploy('app.queue("Mail.out", cpu=1.5, max_memory="3GB"); app.queue("autoscaler")')
    (path := local.folder / "duly.yaml").write_text(printed(local, *flags))
    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", path]
    done = subprocess.run(lint, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_task_gets_its_size_and_only_its_own_secrets_and_image(local):
    local.deploy('app.queue("big", cpu=0.5, max_memory="1GB")')
    template = yaml.safe_load(printed(local, "--image", ECR, "--secret", "STRIPE_KEY"))
    task = properties(template, "PoolBigTask")
    assert (task["Cpu"], task["Memory"]) == ("512", "3072")
    assert "DesiredCount" not in properties(template, "PoolBigService")
    for name, more in {"PoolBigTask": [], "DashboardTask": ["DULY_WEB_PASSWORD"]}.items():
        secrets = [it["Name"] for it in container(template, name)["Secrets"]]
        assert secrets == ["DULY_URL", "STRIPE_KEY", *more]
    execution = json.dumps(properties(template, "ExecutionRole"))
    assert ':ecr:us-east-2:123456789012:repository/team/shop"' in execution
    assert "ecr:" not in printed(local, "--image", "ghcr.io/team/shop:1.4")


@pytest.mark.parametrize(
    ("cores", "megabytes", "size"),
    [(0, 0, (256, 512)), (0.3, 0, (512, 1024)), (0, 2049, (512, 3072)), (17, 0, None)],
)
def test_a_task_is_the_smallest_that_fargate_has(cores, megabytes, size):
    assert fargate.smallest_size(cores, megabytes) == size


def test_the_health_check_passes_only_on_a_healthy_answer(fake):
    _, _, *check = container(fake.template, "PoolMailTask")["HealthCheck"]["Command"]
    check[-1] = check[-1].replace("8766", str(fake.server_port))
    for reply, status in [(Reply(200), 0), (Reply(503), 1), (DROP, 1)]:
        fake.fault = lambda _, reply=reply: reply
        done = subprocess.run([sys.executable, *check], capture_output=True, check=False)
        assert (done.returncode, fake.calls[-1].path) == (status, "/healthz")


def test_a_worker_waits_for_its_task_s_id_and_says_if_none_comes(monkeypatch):
    hurry(monkeypatch)
    with FakeEcs() as fake:
        fake.create(MAIL, 1)
        [task] = fake.live(MAIL)
        fake.apply(monkeypatch, ECS_CONTAINER_METADATA_URI_V4=f"{fake.url}/v4/{task.id}")
        replies = [DROP, Reply(500), Reply(200, {})]
        fake.fault = lambda _: replies.pop() if replies else None
        assert own_task_id() == task.id
        fake.fault = lambda _: Reply(500)
        with pytest.raises(Error, match=r"did not say which task this is .*500"):
            own_task_id()


@pytest.mark.parametrize(
    ("extra", "arguments", "advice"),
    [
        ("", ["deploy", "ecs", "--grace", "116s"], "115s or less"),
        ("", ["deploy", "ecs", "--secret", "KEY=open-sesame"], "only a variable's name"),
        ("", ["deploy", "ecs", "--cluster", "a/*"], "not the name of an ECS cluster"),
        ('app.queue("big", max_memory="70GB")', ["deploy", "ecs"], "largest task"),
        ('app.queue("a_1"); app.queue("a1")', ["deploy", "ecs"], "would both be called"),
        ("", ["autoscale", "--cluster", "a"], "goes with --platform ecs"),
        ("", ["worker", "--name-from-ecs"], "only in an ECS task"),
        ("", ["worker", "--name-from-ecs", "--name", "a"], "give only one"),
    ],
)
def test_what_ecs_would_refuse_is_refused_here(local, extra, arguments, advice):
    local.deploy(extra)
    message = local.refusal(*arguments, ECS_CONTAINER_METADATA_URI_V4=None)
    assert advice in message
    assert "open-sesame" not in message
