"""The Kubernetes objects, with KEDA in the place of Duly's autoscaler."""

from duly.autoscale.platforms.deploy.kubernetes import Manifest, Object
from duly.autoscale.platforms.deploy.spec import as_yaml
from duly.model.queues import Pool

_KEDA = "keda.sh/v1alpha1"
_VERSION = (
    "It needs KEDA 2.19 or later: before that, `fallback` can't start a pool that is at zero."
)
_USUAL_MOST = 100  # KEDA's own default. The count that it reads is within the pool's bounds.
_ENDLESS = 86400.0  # For a job with no time-out.


def keda(manifest: Manifest, grace: float | None) -> str:
    app = manifest.app
    dashboard = app.name("dashboard")
    token = {"parameter": "token", "name": dashboard, "key": "metrics-token"}
    secret = {"secretTargetRef": [token]}
    authentication = manifest.object(_KEDA, "TriggerAuthentication", dashboard, spec=secret)
    objects = [manifest.migration(), *manifest.dashboard(needs_token=True), authentication]
    for name, pool in app.groups().items():
        # An HPA removes busy pods as readily as idle ones, so only the grace protects a job.
        jobs = (job for job in app.core.definitions.values() if job.queue in pool.queues)
        longest = max([app.grace, *(job.timeout or _ENDLESS for job in jobs)])
        objects.append(manifest.workers(name, pool, longest if grace is None else grace))
        objects.append(_scaled_object(manifest, name, pool))
    return manifest.heading("keda", "a password and a metrics-token", _VERSION) + as_yaml(*objects)


def _scaled_object(manifest: Manifest, name: str, pool: Pool) -> Object:
    dashboard = manifest.app.name("dashboard")
    most = max(_USUAL_MOST, pool.sizing.max_workers or 0, pool.sizing.min_workers or 0)
    # Duly's count already allows for boots and cooldowns, so the HPA is to follow it at once.
    at_once = {
        "stabilizationWindowSeconds": 0,
        "policies": [{"type": "Pods", "value": most, "periodSeconds": 15}],
    }
    behavior = {"scaleUp": at_once, "scaleDown": at_once}
    trigger = {
        "type": "metrics-api",
        "metricType": "AverageValue",
        "metadata": {
            "url": f"http://{dashboard}.{manifest.namespace}.svc/api/scale/{pool.name}",
            "valueLocation": "workers",
            "targetValue": "1",
            "authMode": "bearer",
        },
        "authenticationRef": {"name": dashboard},
    }
    spec = {
        "scaleTargetRef": {"name": name},
        "pollingInterval": 5,
        "cooldownPeriod": 10,
        "minReplicaCount": 0,
        "maxReplicaCount": most,
        "fallback": {"failureThreshold": 3, "replicas": 1, "behavior": "currentReplicasIfHigher"},
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        "triggers": [trigger],
    }
    return manifest.object(_KEDA, "ScaledObject", name, spec=spec)
