"""Scaling Deployments, and choosing which of their pods go."""

import time
from collections.abc import Sequence
from urllib.parse import quote

from duly.autoscale.platforms.http import Refused
from duly.autoscale.platforms.kubernetes import objects
from duly.autoscale.platforms.kubernetes.cluster import Cluster
from duly.autoscale.platforms.kubernetes.objects import Deployment, Hpa, Listed, Pod
from duly.autoscale.platforms.naming import workers_name
from duly.autoscale.platforms.protocol import Busy, Fleet, Platform, PlatformError, placeholders
from duly.model.jobs import storable
from duly.runtime import timing

_APPS, _CORE, _AUTOSCALING = "apis/apps/v1", "api/v1", "apis/autoscaling/v2"


class Kubernetes(Platform):
    delays_restarts = True

    def __init__(self, namespace: str | None, prefix: str) -> None:
        self._cluster = Cluster(namespace)
        self._prefix = prefix
        self._seen: dict[str, tuple[int, list[Pod]]] = {}
        self._hpas: tuple[float, list[Hpa]] | None = None

    def look(self, pool: str) -> Fleet:
        name = workers_name(self._prefix, pool)
        try:
            deployment = self._cluster.get(_APPS, f"deployments/{name}", Deployment)
            self._refuse_if_hpa(name)
            scale = self._cluster.get(_APPS, f"deployments/{name}/scale", objects.Scale)
            query = f"pods?labelSelector={quote(scale.status.selector, safe='')}"
            found = self._cluster.get(_CORE, query, Listed[Pod]).items
        except Refused as error:
            if "system:anonymous" in str(error) or error.status == 401:
                error.args = (f"{error} Log in to the cluster again, as you would for kubectl.",)
            elif error.status in (403, 404):
                error.args = (f"{error} Apply what `duly deploy kubernetes` prints.",)
            raise
        pods, count = [pod for pod in found if pod.counts_for(name)], scale.spec.replicas
        pods.sort(key=lambda pod: pod.metadata.creation_timestamp, reverse=True)
        pods.sort(key=lambda pod: pod.rank)
        self._seen[pool] = count, pods
        kept = pods[max(0, len(pods) - count) :]  # The others are about to be deleted.
        blocked = [pod for pod in pods if pod.blocker]
        return Fleet(
            [*placeholders(count - len(kept)), *(pod.name for pod in kept)],
            booting={pod.name for pod in kept if not pod.is_ready},
            grace=deployment.spec.template.spec.termination_grace_period_seconds,
            shortage=_shortage(deployment, pods, count),
            awaits_machine=len(pods) >= count and all(pod.awaits_node for pod in blocked),
            crashed={pod.name: _crash(pod) for pod in kept if pod.crash},
        )

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        costs = {pod.name: pod.cost for pod in self._seen[pool][1]}
        chosen = [name for name in leaving if name in costs]
        least = min((cost for name, cost in costs.items() if name not in chosen), default=0)
        order = [*(costs[name] for name in chosen), min(least, 0)]
        if order == sorted(set(order)):
            return False
        for cost, name in enumerate(chosen, min(least, 0) - len(chosen)):
            try:
                change = {"metadata": {"annotations": {objects.COST: str(cost)}}}
                self._cluster.patch(_CORE, f"pods/{name}", change)
            except Refused as error:
                if error.status != 404:
                    raise
        time.sleep(timing.HEARTBEAT)  # The controller ranks pods from a cache.
        return True

    def scale(self, pool: str, count: int) -> None:
        name, (before, pods) = workers_name(self._prefix, pool), self._seen[pool]
        is_rolling = len(pods) > before or len({pod.revision for pod in pods}) > 1
        # At zero they all go. Only those beyond the count have not been told to finish first.
        undrained = pods[: max(0, len(pods) - before)]
        if count < before and is_rolling and (count or any(pod.is_ready for pod in undrained)):
            raise Busy(f"{name} is rolling out, so there is no telling which pod would be removed.")
        self._cluster.patch(_APPS, f"deployments/{name}/scale", {"spec": {"replicas": count}})

    def _refuse_if_hpa(self, name: str) -> None:
        if not self._hpas or time.monotonic() - self._hpas[0] > timing.PLATFORM_POLL:
            found = self._cluster.get(_AUTOSCALING, "horizontalpodautoscalers", Listed[Hpa])
            self._hpas = time.monotonic(), found.items
        for hpa in self._hpas[1]:
            if hpa.spec.scale_target_ref == objects.Reference("Deployment", name):
                raise PlatformError(
                    f"The HPA {hpa.metadata.name} already scales {name}, so Duly leaves it alone. "
                    "Delete the HPA, or feed it Duly's count: see `duly deploy keda`."
                )


def _crash(pod: Pod) -> str:
    crash = storable(pod.crash, 200)
    return f"Kubernetes: the container {crash}. See `kubectl logs --previous {pod.name}`."


def _shortage(deployment: Deployment, pods: list[Pod], count: int) -> str:
    refusal = deployment.status.condition("ReplicaFailure", "True") if len(pods) < count else None
    causes = [refusal.message if refusal else "", *(pod.blocker for pod in pods)]
    return next((f"Kubernetes: {storable(cause, 400)}" for cause in causes if cause), "")
