"""Stands in for the scheduler and the kubelet: it runs each pod's command as a real process."""

import base64
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx2

from tests.support.project import Running

# A process can't be given a mount of its own, so the client is told where its account is.
_ACCOUNT = """
import os
if account := os.environ.get("ACCOUNT_FOLDER"):
    from kubernetes.config import incluster_config
    incluster_config.SERVICE_TOKEN_FILENAME = account + "/token"
    incluster_config.SERVICE_CERT_FILENAME = account + "/ca.crt"
"""


class Kubelet(threading.Thread):
    def __init__(self, space, project):
        super().__init__(daemon=True)
        self.running, self.tokens = {}, []
        self.holds = lambda pod: False  # A pod that is held stays pending.
        self._space, self._project = space, project
        self._ending, self._reported, self._failure = {}, {}, None
        self._over = threading.Event()
        self._prober = httpx2.Client(trust_env=False)

    def __enter__(self):
        with (self._project.folder / "site" / "sitecustomize.py").open("a") as file:
            file.write(_ACCOUNT)
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()
        self._prober.close()
        if self._failure:
            raise self._failure

    def run(self):
        try:
            while not self._over.wait(0.15):
                for pod in self._space.get("pods")["items"]:
                    self._attend(pod["metadata"]["name"], pod)
        except Exception as error:
            self._failure = error

    def of(self, deployment):
        return [it for name, it in [*self.running.items()] if name.startswith(f"{deployment}-")]

    def _attend(self, name, pod):
        if "deletionTimestamp" in pod["metadata"]:
            self._end(name, pod["metadata"]["deletionGracePeriodSeconds"])
        elif name in self.running:
            self._report(name, pod["spec"]["containers"][0])
        elif not self.holds(pod):
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            if self._send("POST", f"pods/{name}/binding", binding):
                self.running[name] = self._launch(name, pod["spec"])

    def _launch(self, name, spec):
        (container,) = spec["containers"]
        variables = self._variables(name, container)
        if spec.get("automountServiceAccountToken", True):
            variables |= self._account(name, spec["serviceAccountName"])
        words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container["command"]]
        # Pods have addresses of their own, where these share loopback.
        words = [re.sub(r"8765|8766", "0", w).replace("[::]", "127.0.0.1") for w in words]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        log = self._project.folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                words,
                cwd=self._project.folder,
                env=self._project.environment(PATH=path, DULY_APP=None, KUBECONFIG=None)
                | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._project.running.append(running := Running(process, log))
        return running

    def _variables(self, name, container):
        found = {}
        for source in container.get("envFrom", ()):
            found |= self._secret(source["secretRef"]["name"])
        for variable in container.get("env", ()):
            source = variable["valueFrom"]
            if "fieldRef" in source:
                found[variable["name"]] = {"metadata.name": name}[source["fieldRef"]["fieldPath"]]
                continue
            key, secret = source["secretKeyRef"], self._secret(source["secretKeyRef"]["name"])
            if key["key"] in secret or not key.get("optional"):
                found[variable["name"]] = secret[key["key"]]
        return found

    def _secret(self, name):
        data = self._space.get(f"secrets/{name}").get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _account(self, name, account):
        (folder := self._project.folder / name).mkdir()
        self.tokens.append(self._space.token(account))
        (folder / "token").write_text(self.tokens[-1])
        (folder / "namespace").write_text(self._space.name)
        (folder / "ca.crt").write_text(self._space.plane.authority.read_text())
        return {
            "ACCOUNT_FOLDER": str(folder),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._space.plane.port),
        }

    def _report(self, name, container):
        running = self.running[name]
        phase = {None: "Running", 0: "Succeeded"}.get(running.process.poll(), "Failed")
        is_ready = phase == "Running" and self._passes(running, container.get("readinessProbe"))
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        if status != self._reported.get(name):
            self._reported[name] = status
            self._send("PATCH", f"pods/{name}/status", {"status": status})

    def _passes(self, running, probe):
        if not probe:
            return True
        bases = [f"http://127.0.0.1:{line['port']}" for line in running.lines("probes")]
        bases += [line["url"].rstrip("/") for line in running.lines("dashboard")]
        with contextlib.suppress(httpx2.TransportError):
            return bool(bases) and self._prober.get(bases[0] + probe["httpGet"]["path"]).is_success
        return False

    def _end(self, name, grace):
        running = self.running.get(name)
        if not running or running.process.poll() is not None:
            self._send("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0})
        elif name not in self._ending:
            self._ending[name] = time.monotonic() + grace
            running.signal(signal.SIGTERM)
        elif time.monotonic() > self._ending[name]:
            running.signal(signal.SIGKILL, everyone=True)

    def _send(self, method, rest, body):
        """Says whether the pod was still there."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._space.plane.admin.request(
            method, self._space.path(rest), json=body, headers={"Content-Type": kind}
        )
        assert reply.is_success or reply.status_code in (404, 409), reply.text
        return reply.is_success
