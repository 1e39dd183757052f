"""Kubernetes objects: a Deployment for each pool, and what they need around them."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

from duly.autoscale.platforms.deploy import spec
from duly.autoscale.platforms.deploy.spec import PROBE_PORT, WEB_PORT, AppSpec, as_yaml, heading
from duly.model.queues import Pool

Object = dict[str, Any]
_PROBES = "--probe", f"{spec.EVERY_ADDRESS}:{PROBE_PORT}"
_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_CPU, _MEMORY = 0.25, 256  # Where the app doesn't say.


@dataclass(frozen=True)
class Manifest:
    app: AppSpec
    image: str
    namespace: str | None

    def text(self) -> str:
        objects = [self.migration(), *self._autoscaler(), *self.dashboard()]
        objects += [self.workers(*group, self.app.grace) for group in self.app.groups().items()]
        return self.heading("kubernetes", "a password") + as_yaml(*objects)

    def heading(self, form: str, keys: str, *notes: str) -> str:
        name = self.app.name
        return heading(
            form,
            f"It needs two Secrets: {name('')}, with DULY_URL and the app's other variables,",
            f"and {name('dashboard')}, with {keys}.",
            "Leave `replicas` out of the pools, or each apply would undo their scaling.",
            *notes,
        )

    def object(self, version: str, kind: str, name: str, **body: Any) -> Object:
        metadata = {"name": name, "namespace": self.namespace, "labels": self._labels(name)}
        return {"apiVersion": version, "kind": kind, "metadata": _given(metadata), **body}

    def migration(self) -> Object:
        """A Job can't be changed, so it is named after what it runs.

        It has no TTL: Argo CD and Flux would create it again each time that it was deleted.
        """
        name, container = self.app.name("migrate"), self._container(self.app.command("migrate"))
        template = self._template(name, container, restartPolicy="OnFailure")
        release = hashlib.sha256(as_yaml(template).encode()).hexdigest()[:8]
        job = self.object("batch/v1", "Job", name, spec={"template": template})
        job["metadata"]["name"] += f"-{release}"  # Its labels stay, to select every release's by.
        return job

    def dashboard(self, *, needs_token: bool = False) -> list[Object]:
        name = self.app.name("dashboard")
        command = self.app.dashboard("--host", spec.EVERY_ADDRESS, "--port", WEB_PORT)
        secrets: dict[str, Object] = {
            "DULY_WEB_PASSWORD": {"key": "password"},
            "DULY_METRICS_TOKEN": {"key": "metrics-token", "optional": not needs_token},
        }
        container = self._container(command) | {
            "env": [
                {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, **key}}}
                for variable, key in secrets.items()
            ],
            "ports": [{"name": "http", "containerPort": WEB_PORT}],
            **_probes(WEB_PORT, ready_at="/healthz"),
        }
        ports = [{"name": "http", "port": 80, "targetPort": "http"}]
        return [
            self._deployment(name, self._template(name, container), replicas=1),
            self.object("v1", "Service", name, spec={"selector": _selector(name), "ports": ports}),
        ]

    def workers(self, name: str, pool: Pool, grace: float) -> Object:
        command = [*self.app.worker(pool, grace), "--name", "$(POD_NAME)", *_PROBES]
        own_name = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
        container = self._container(command, pool) | {"env": [own_name], **_probes()}
        stop_time = spec.stop_time(grace)
        template = self._template(name, container, terminationGracePeriodSeconds=stop_time)
        return self._deployment(name, template)

    def _autoscaler(self) -> list[Object]:
        app = self.app
        name, pools = app.name("autoscaler"), list(app.groups())
        flags = "--platform", "kubernetes", "--prefix", app.prefix, *_PROBES
        container = self._container(app.command("autoscale", *flags)) | _probes()
        template = self._template(
            name, container, serviceAccountName=name, automountServiceAccountToken=True
        )
        rules = [
            _rule("apps", "deployments", ["get"], pools),
            _rule("apps", "deployments/scale", ["get", "patch"], pools),
            _rule("", "pods", ["list", "patch"]),
            _rule("autoscaling", "horizontalpodautoscalers", ["list"]),
        ]
        rbac = "rbac.authorization.k8s.io"
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }
        return [
            self.object("v1", "ServiceAccount", name),
            self.object(f"{rbac}/v1", "Role", name, rules=rules),
            self.object(f"{rbac}/v1", "RoleBinding", name, **binding),
            self._deployment(name, template, replicas=1),
        ]

    def _deployment(self, name: str, template: Object, replicas: int | None = None) -> Object:
        selector = {"matchLabels": _selector(name)}
        deployment = {"replicas": replicas, "selector": selector, "template": template}
        return self.object("apps/v1", "Deployment", name, spec=_given(deployment))

    def _template(self, name: str, container: Object, **pod: Any) -> Object:
        usual = {
            "automountServiceAccountToken": False,
            # As process 1, a worker would miss a TERM that came while Python was starting.
            "shareProcessNamespace": True,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        }
        pod = usual | pod | {"containers": [container]}
        return {"metadata": {"labels": self._labels(name)}, "spec": pod}

    def _container(self, command: list[str], pool: Pool | None = None) -> Object:
        cpu = (pool and pool.sizing.cpu) or _CPU
        memory, peak = (spec.usual_memory(pool), spec.peak_memory(pool)) if pool else (None, None)
        resources = {
            "requests": {"cpu": f"{math.ceil(cpu * 1000)}m", "memory": f"{memory or _MEMORY}Mi"},
            # A limit that was guessed would kill jobs.
            "limits": peak and {"memory": f"{peak}Mi"},
        }
        return {
            "name": "duly",
            "image": self.image,
            "command": command,
            "envFrom": [{"secretRef": {"name": self.app.name("")}}],
            "resources": _given(resources),
            "securityContext": _UNPRIVILEGED,
        }

    def _labels(self, name: str) -> Object:
        return _selector(name) | {"app.kubernetes.io/part-of": self.app.name("")}


def _selector(name: str) -> Object:
    return {"app.kubernetes.io/name": name}


def _rule(group: str, resource: str, verbs: list[str], names: list[str] | None = None) -> Object:
    return _given(
        {"apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": verbs}
    )


def _probes(port: int = PROBE_PORT, ready_at: str = "/readyz") -> Object:
    alive, ready = ({"httpGet": {"path": path, "port": port}} for path in ("/healthz", ready_at))
    return {
        "startupProbe": alive | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": alive | {"periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
        "readinessProbe": ready | {"periodSeconds": 2, "timeoutSeconds": 2},
    }


def _given(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value is not None}
