"""What `duly deploy kubernetes` prints, run on a real control plane."""

import httpx2
import pytest
import yaml

from duly.autoscale.controller.journal import current_decisions
from duly.autoscale.policies.rules import Override, write_override
from duly.stores import open_store
from tests.support.kube import ControlPlane, Namespace
from tests.support.kubelet import Kubelet
from tests.support.project import is_gone
from tests.support.sidekiq import SidekiqApp
from tests.support.waiting import wait_until

URGENT, BULK = "duly-within-5-seconds", "duly-within-5-minutes"
POOLS = """
app.queue(within="5s", concurrency=1, min_workers=0, max_workers=3,
          scaling=duly.Depth(threshold=1, cooldown="1s"), max_memory="300MB", cpu=0.5)
app.queue(within="5m", concurrency=2, max_workers=3, scaling=duly.Deadline(cooldown="1s"))
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kube")) as plane:
        yield plane.start()


class Cluster:
    def __init__(self, space, project, kubelet):
        self.space, self.project, self.kubelet = space, project, kubelet
        space.create("Secret", "duly", stringData={"DULY_URL": project.url})
        secrets = {"password": "open-sesame", "metrics-token": "read-only"}
        space.create("Secret", "duly-dashboard", stringData=secrets)

    def printed(self, *flags, form="kubernetes"):
        text = self.project.cli("deploy", form, "--prefix", "duly", *flags).stdout
        return list(yaml.safe_load_all(text))

    def deploy_pools(self, *flags, change=lambda deployment: None):
        """The role and the pools, at zero."""
        for it in self.printed(*flags):
            if it["metadata"]["name"] in (URGENT, BULK):
                change(it)
                it["spec"]["replicas"] = 0
                self.space.apply(it)
            elif it["kind"] in ("ServiceAccount", "Role", "RoleBinding"):
                self.space.apply(it)
        self.token, path = self.space.token("duly-autoscaler"), self.project.folder / "kube.yaml"
        self.kubeconfig = self.space.plane.kubeconfig(path, self.token, self.space.name)

    def autoscale(self, *flags, **environment):
        command = "autoscale", "--platform", "kubernetes", "--prefix", "duly", "--tick", "0.3s"
        return self.project.start(*command, *flags, KUBECONFIG=self.kubeconfig, **environment)

    def wait_pods(self, deployment, count):
        def is_there():
            return self.space.replicas(deployment) == len(self.space.pods(deployment)) == count

        wait_until(is_there, f"{count} pods of {deployment}", 90)

    def latest(self):
        core = self.project.app._core
        return current_decisions(core, core.store.now()).get("within_5_seconds")


@pytest.fixture
def cluster(plane, local, namespace):
    local.deploy(POOLS)
    space = Namespace(plane, namespace)
    with Kubelet(space, local) as kubelet:
        yield Cluster(space, local, kubelet)


@pytest.mark.slow
def test_the_whole_manifest_runs_and_a_long_job_survives_the_way_from_zero_and_back(cluster, local):
    cluster.space.apply(*cluster.printed("--grace", "0.2s"))
    cluster.wait_pods(URGENT, 0)
    wait_until(lambda: cluster.space.get("jobs")["items"][0]["status"].get("succeeded"), "migrate")
    dashboard = "deployments/duly-dashboard"
    wait_until(lambda: cluster.space.get(dashboard)["status"].get("readyReplicas"), dashboard)

    for n in range(2):
        local.shop.gated.enqueue(f"short-{n}")
    local.wait_for("start", count=2, timeout=90)
    # On the newest pod, which is the one that Kubernetes would choose to remove.
    long = local.shop.gated.enqueue("long", "late")
    for _ in range(2):
        local.shop.quick.enqueue()
    (started,) = local.wait_for("start", "long", timeout=90)
    assert cluster.space.replicas(URGENT) == 3
    local.open_gate()
    cluster.wait_pods(URGENT, 1)
    assert not is_gone(started["pid"])

    local.open_gate("late")
    assert long.result(timeout=30) == started["pid"]
    cluster.wait_pods(URGENT, 0)
    assert sorted(local.keys("start")) == ["long", "short-0", "short-1"]
    (autoscaler,) = cluster.kubelet.of("duly-autoscaler")
    assert [line for line in autoscaler.lines() if line["level"] == "error"] == []
    assert cluster.kubelet.tokens[0] not in autoscaler.log.read_text()


def test_the_role_allows_nothing_else_and_a_second_apply_leaves_the_count(cluster):
    objects, space = cluster.printed("--image", "shop:1"), cluster.space
    cluster.kubelet.holds = lambda pod: True
    space.apply(*objects)
    space.scale(URGENT, 3)
    space.apply(*cluster.printed("--image", "shop:2"))
    assert space.replicas(URGENT) == 3
    space.apply(*cluster.printed("--image", "shop:2"))
    jobs = space.get("jobs")["items"]
    assert {job["metadata"]["labels"]["app.kubernetes.io/name"] for job in jobs} == {"duly-migrate"}
    assert [job["spec"].get("ttlSecondsAfterFinished") for job in jobs] == [None, None]

    merge = {"Content-Type": "application/merge-patch+json"}
    with space.plane.client(space.token("duly-autoscaler")) as client:

        def patch(rest):
            return client.patch(space.path(rest), json={}, headers=merge).status_code

        assert patch(f"deployments/{URGENT}/scale") == 200
        assert patch(f"deployments/{URGENT}") == 403
        assert patch("deployments/duly-dashboard/scale") == 403
        assert client.get(space.path("secrets/duly")).status_code == 403
        assert client.delete(space.path("pods")).status_code == 403


def test_the_printed_text_means_the_same_to_the_server_whatever_the_names(cluster, local):
    local.deploy('for name in ("y", "1e3", "0o17", "null"): app.queue(name)')
    cluster.kubelet.holds = lambda pod: True
    for text in local.cli("deploy", "kubernetes", "--prefix", "n").stdout.split("---\n"):
        it = yaml.safe_load(text)
        reply = cluster.space.plane.admin.post(
            cluster.space.path(f"{it['kind'].lower()}s"),
            content=text,
            params={"fieldValidation": "Strict"},
            headers={"Content-Type": "application/yaml"},
        )
        assert reply.is_success, reply.text
    (container,) = cluster.space.get("deployments/n-1e3")["spec"]["template"]["spec"]["containers"]
    assert "1e3" in container["command"]


@pytest.mark.slow
def test_a_rollout_that_is_stuck_is_named_and_does_not_keep_idle_pods(cluster, local):
    cluster.deploy_pools()
    local.shop.gated.enqueue("x")
    autoscaler = cluster.autoscale()
    local.wait_for("start", timeout=90)
    assert any("can't see this store" in line["message"] for line in autoscaler.lines())
    (old,) = cluster.space.pods(URGENT)
    cluster.kubelet.holds, merge = lambda pod: True, "application/merge-patch+json"
    change = {"spec": {"template": {"metadata": {"annotations": {"release": "2"}}}}}
    cluster.space.call("PATCH", f"deployments/{URGENT}", change, content_type=merge)
    (new,) = wait_until(lambda: set(cluster.space.pods(URGENT)) - {old}, "the new pod")
    state = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
    status = {"status": {"containerStatuses": [{"name": "duly", "state": state}]}}
    cluster.space.call("PATCH", f"pods/{new}/status", status, content_type=merge)
    wait_until(lambda: "ImagePullBackOff: no such image" in cluster.latest().limit, "the cause")
    local.open_gate()
    cluster.wait_pods(URGENT, 0)


@pytest.mark.slow
def test_a_pool_with_an_hpa_is_left_alone_while_the_others_scale(cluster, local):
    cluster.deploy_pools()
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": BULK}
    spec = {"scaleTargetRef": target, "maxReplicas": 5}
    cluster.space.create("HorizontalPodAutoscaler", "theirs", "autoscaling/v2", spec=spec)
    local.shop.bulk.enqueue("bulk")
    local.shop.quick.enqueue("urgent")
    autoscaler = cluster.autoscale()

    refusal = autoscaler.wait_for("platform failed, retrying")
    assert refusal["pool"] == "within_5_minutes"
    assert "The HPA theirs already scales" in refusal["error"]
    local.wait_for("end", "urgent", timeout=90)
    assert cluster.space.replicas(BULK) == 0

    cluster.space.call("DELETE", "horizontalpodautoscalers/theirs")
    wait_until(lambda: autoscaler.lines("platform is back"), "the pool to be Duly's", 90)
    assert cluster.token not in autoscaler.log.read_text()


@pytest.mark.slow
def test_pods_that_are_booting_count_but_not_as_ready_and_go_first(cluster, local):
    cluster.deploy_pools()
    cluster.autoscale()
    local.shop.gated.enqueue("first")
    (started,) = local.wait_for("start", timeout=90)
    cluster.kubelet.holds = lambda pod: True
    waiting = [local.shop.quick.enqueue() for _ in range(2)]
    cluster.wait_pods(URGENT, 2)
    wait_until(lambda: (it := cluster.latest()).current == 2 and it.booting == 1, "one of each")

    for handle in waiting:
        handle.cancel()
    cluster.wait_pods(URGENT, 1)
    assert not is_gone(started["pid"])


@pytest.mark.slow
def test_a_quota_is_given_as_the_cause(cluster, local):
    cluster.deploy_pools()
    cluster.space.create("ResourceQuota", "small", spec={"hard": {"pods": "1"}})
    wait_until(lambda: cluster.space.get("resourcequotas/small")["status"], "the quota")
    for n in range(3):
        local.shop.gated.enqueue(str(n))
    cluster.autoscale()
    wait_until(lambda: (it := cluster.latest()) and "exceeded quota: small" in it.limit, "it", 90)

    local.open_gate()
    local.wait_for("end", count=3, timeout=90)
    cluster.wait_pods(URGENT, 0)


@pytest.mark.slow
def test_a_count_changed_by_hand_is_noticed_and_the_idle_pods_go_again(cluster, local):
    cluster.deploy_pools()
    local.shop.quick.enqueue()
    autoscaler = cluster.autoscale()
    local.wait_for("end", timeout=90)
    cluster.wait_pods(URGENT, 0)
    assert autoscaler.lines("count changed by hand") == []
    cluster.space.scale(URGENT, 2)
    noticed = autoscaler.wait_for("count changed by hand")
    assert (noticed["pool"], noticed["to"]) == ("within_5_seconds", 2)
    cluster.wait_pods(URGENT, 0)


@pytest.mark.slow
def test_the_deadline_policy_takes_a_burst_from_zero_and_back(cluster, local):
    local.deploy(
        """
        @app.job(within="20s")
        def resize(key: str) -> None:
            time.sleep(0.5)
            note("end", key)

        app.queue(within="20s", concurrency=1, min_workers=0, max_workers=3,
                  scaling=duly.Deadline(cooldown="1s"))
        """
    )
    cluster.deploy_pools()
    name = "duly-within-20-seconds"
    (deployment,) = (it for it in cluster.printed() if it["metadata"]["name"] == name)
    deployment["spec"]["replicas"] = 0
    cluster.space.apply(deployment)
    cluster.autoscale("--only", "within_20_seconds")
    for n in range(100):
        local.shop.resize.enqueue(str(n))
    cluster.wait_pods(name, 3)
    local.wait_for("end", count=100, timeout=90)
    cluster.wait_pods(name, 0)
    assert len(local.keys("end")) == 100


@pytest.mark.slow
def test_what_goes_wrong_is_said_with_the_next_step(cluster, local):
    cluster.deploy_pools()
    once = "autoscale", "--platform", "kubernetes", "--once"
    # The dashboard is no proxy, so this also shows that NO_PROXY is heeded.
    proxied = {"HTTPS_PROXY": local.web().rstrip("/"), "NO_PROXY": "127.0.0.0/8"}
    local.cli(*once, "--prefix", "duly", KUBECONFIG=cluster.kubeconfig, **proxied)

    done = local.cli(*once, "--prefix", "other", KUBECONFIG=cluster.kubeconfig, status=1)
    assert "other-within-5-seconds" in done.stderr
    assert "Apply what `duly deploy kubernetes` prints." in done.stderr

    stale = cluster.space.plane.kubeconfig(local.folder / "stale.yaml", "stale-token", "default")
    done = local.cli(*once, KUBECONFIG=stale, status=1)
    assert "Log in to the cluster again" in done.stderr
    assert "scaling up" not in done.stderr
    assert "stale-token" not in done.stdout + done.stderr

    (local.folder / "torn.yaml").write_text("users: [{token: torn-token")
    message = local.refusal(*once, KUBECONFIG=str(local.folder / "torn.yaml"))
    assert "set KUBECONFIG" in message
    assert "torn-token" not in message


def test_the_keda_manifest_runs_and_its_trigger_reads_the_count(cluster, local):
    objects = cluster.printed("--namespace", cluster.space.name, form="keda")
    theirs = {(it["kind"], it["metadata"]["name"]): it["spec"] for it in objects if "spec" in it}
    cluster.kubelet.holds = lambda pod: "dashboard" not in pod["metadata"]["name"]
    cluster.space.apply(*(it for it in objects if it["apiVersion"] != "keda.sh/v1alpha1"))
    assert ("Deployment", "duly-autoscaler") not in theirs
    pod = theirs["Deployment", URGENT]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 3 * 86400 + 5

    # The HPA that KEDA would make of it.
    scaled = theirs["ScaledObject", URGENT]
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment"}
        | scaled["scaleTargetRef"],
        "maxReplicas": scaled["maxReplicaCount"],
        **scaled["advanced"]["horizontalPodAutoscalerConfig"],
    }
    cluster.space.create("HorizontalPodAutoscaler", "keda", "autoscaling/v2", spec=spec)

    (trigger,) = scaled["triggers"]
    (ref,) = theirs["TriggerAuthentication", trigger["authenticationRef"]["name"]][
        "secretTargetRef"
    ]
    assert ref == {"parameter": "token", "name": "duly-dashboard", "key": "metrics-token"}
    (dashboard,) = wait_until(lambda: cluster.kubelet.of("duly-dashboard"), "the dashboard", 60)
    service = f"http://duly-dashboard.{cluster.space.name}.svc/"
    url = trigger["metadata"]["url"].replace(service, dashboard.wait_for("dashboard")["url"])

    def count():
        reply = httpx2.get(url, headers={"Authorization": "Bearer read-only"}, trust_env=False)
        return reply.json()[trigger["metadata"]["valueLocation"]] if reply.is_success else None

    wait_until(lambda: count() == 0, "zero")
    for n in range(2):
        local.shop.quick.enqueue(str(n))
    wait_until(lambda: count() == 2, "two")


@pytest.mark.slow
def test_real_sidekiq_goes_from_zero_and_back_and_keeps_its_long_job(cluster, local, own_redis):
    app = SidekiqApp(local.folder, own_redis().url)
    cluster.space.create("Secret", "duly", stringData={"REDIS_URL": app.redis_url})

    def run_sidekiq(deployment):
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        container["command"] = app.command("within_5_seconds", concurrency=1, timeout=1)
        container["env"][0]["name"] = "DYNO"  # A pod's host name is its own name.
        del container["readinessProbe"]

    cluster.deploy_pools(change=run_sidekiq)
    records = open_store(local.url, "sidekiq")
    write_override(records, "within_5_seconds", Override(policy="depth", threshold=1, cooldown=1))
    records.close()
    flags = "--sidekiq", app.redis_url, "--min", "0", "--max", "3"
    settings = {"DULY_APP": None, "DULY_URL": local.url}
    autoscaler = cluster.autoscale(*flags, **settings)
    autoscaler.wait_for("running")

    app.push("within_5_seconds", 2, gate="main")
    wait_until(lambda: len(app.started()) == 2, "two workers", 90)
    (long,) = app.push("within_5_seconds", gate="late")
    app.push("within_5_seconds", 2)
    wait_until(lambda: len(app.started()) == 3, "three workers", 90)
    app.open_gate()
    cluster.wait_pods(URGENT, 1)
    assert cluster.space.pods(URGENT) == [app.started()[2]["host"]]

    app.open_gate("late")
    cluster.wait_pods(URGENT, 0)
    assert [job["key"] for job in app.finished()][4:] == [long]
    assert len(app.started()) == 5
