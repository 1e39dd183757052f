"""Which pods Kubernetes is told to remove, with a stand-in for its API."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from duly.autoscale.platforms.kubernetes import platform
from duly.autoscale.platforms.kubernetes.objects import COST
from duly.autoscale.platforms.protocol import Busy, PlatformError
from tests.support.reconcilers import hurry


class Cluster:
    def __init__(self):
        self.hpas = []
        self.replicas, self.pods = 2, {"old": pod("old", "1"), "young": pod("young", "2")}

    def get(self, group, path, kind):
        replies = {
            "deployments/duly-mail": {"spec": {"template": {"spec": {}}}},
            "deployments/duly-mail/scale": {"spec": {"replicas": self.replicas}, "status": {}},
            "horizontalpodautoscalers": {"items": self.hpas},
            "pods?labelSelector=": {"items": list(self.pods.values())},
        }
        return msgspec.convert(replies[path], kind)

    def patch(self, group, path, change):
        if path.startswith("pods/"):
            self.pods[path.removeprefix("pods/")]["metadata"] |= change["metadata"]
        else:
            self.replicas = change["spec"]["replicas"]


def pod(name, created, revision="a"):
    metadata = {
        "name": name,
        "creationTimestamp": created,
        "labels": {"pod-template-hash": revision},
        "ownerReferences": [{"kind": "ReplicaSet", "name": f"duly-mail-{revision}"}],
    }
    return {"metadata": metadata, "spec": {}}


@pytest.fixture
def cluster(monkeypatch):
    hurry(monkeypatch)
    cluster = Cluster()
    monkeypatch.setattr(platform, "Cluster", lambda namespace: cluster)
    return cluster


def test_the_chosen_pod_gets_the_lowest_deletion_cost_and_so_goes_first(cluster):
    kubernetes = platform.Kubernetes(None, "duly")
    assert kubernetes.look("mail").names == ["young", "old"]
    assert kubernetes.steer("mail", ["old"])
    assert cluster.pods["old"]["metadata"]["annotations"] == {COST: "-1"}
    assert kubernetes.look("mail").names == ["old", "young"]
    kubernetes.scale("mail", 1)
    assert cluster.replicas == 1


def test_a_pool_does_not_shrink_during_a_rollout(cluster):
    cluster.pods["young"] = pod("young", "2", revision="b")
    kubernetes = platform.Kubernetes(None, "duly")
    kubernetes.look("mail")
    with pytest.raises(Busy, match="rolling out"):
        kubernetes.scale("mail", 1)
    assert cluster.replicas == 2


def test_a_deployment_with_an_hpa_is_left_alone(cluster):
    target = {"kind": "Deployment", "name": "duly-mail"}
    cluster.hpas.append({"metadata": {"name": "theirs"}, "spec": {"scaleTargetRef": target}})
    with pytest.raises(PlatformError, match="The HPA theirs already scales duly-mail"):
        platform.Kubernetes(None, "duly").look("mail")


KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "password=hunter2"}}
BACKING_OFF = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": KILLED}
EARLIER, UNREADY_SINCE, LATER = (f"2026-01-01T0{hour}:00:00Z" for hour in "123")


def restarted(at):
    return {"state": {"running": {"startedAt": at}}, "lastState": KILLED}


@pytest.mark.parametrize(
    ("kind", "container", "ready", "has_crashed"),
    [
        ("containerStatuses", BACKING_OFF, False, True),
        ("containerStatuses", {"state": KILLED}, False, True),
        ("containerStatuses", restarted(LATER), False, True),
        ("containerStatuses", restarted(LATER), True, False),
        ("containerStatuses", restarted(EARLIER), False, False),
        ("containerStatuses", {"state": {"running": {"startedAt": LATER}}}, False, False),
        ("containerStatuses", {"state": {"waiting": {"reason": "PodInitializing"}}}, False, False),
        ("initContainerStatuses", BACKING_OFF, False, True),
        ("initContainerStatuses", {"state": {"terminated": {"exitCode": 0}}}, False, False),
    ],
)
def test_a_pod_has_crashed_from_its_exit_until_it_is_ready(
    cluster, kind, container, ready, has_crashed
):
    condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": UNREADY_SINCE}
    cluster.pods["old"]["status"] = {
        kind: [{"name": "duly"} | container],
        "conditions": [condition],
    }
    fleet = platform.Kubernetes(None, "duly").look("mail")
    words = "Kubernetes: the container duly exited with 137 (OOMKilled). "
    words += "See `kubectl logs --previous old`."
    assert fleet.crashed == ({"old": words} if has_crashed else {})
    assert fleet.shortage == ""


@pytest.mark.parametrize(
    ("minutes", "other", "awaits_machine"),
    [(1, "ContainerCreating", True), (11, "ContainerCreating", False), (1, "ErrImagePull", False)],
)
def test_only_a_short_wait_for_a_node_is_part_of_a_boot(cluster, minutes, other, awaits_machine):
    since = f"{datetime.now(UTC) - timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    unplaced |= {"message": "0/3 nodes are available", "lastTransitionTime": since}
    cluster.pods["young"]["status"] = {"conditions": [unplaced]}
    waiting = {"state": {"waiting": {"reason": other}}}
    cluster.pods["old"]["status"] = {"containerStatuses": [waiting]}
    fleet = platform.Kubernetes(None, "duly").look("mail")
    assert (bool(fleet.shortage), fleet.awaits_machine) == (True, awaits_machine)
