"""A real Kubernetes control plane on loopback, and a namespace of it for each test."""

import ssl
import subprocess
import threading
from contextlib import ExitStack

import httpx2
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.servers import find_program, free_port
from tests.support.waiting import wait_until

_ADMIN = "admin-token"
_CONTROLLERS = "deployment,replicaset,job,serviceaccount,resourcequota"
_GROUPS = {
    "deployments": "apps/v1",
    "jobs": "batch/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "roles": "rbac.authorization.k8s.io/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
}


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._programs = {
            name: find_program(name)
            for name in ("etcd", "kube-apiserver", "kube-controller-manager")
        }

    def start(self):
        # Another test process may take one of the ports in the seconds before its use.
        for _ in range(3):
            if self._start_api_server():
                break
            self.close()
        else:
            logs = (path.read_text()[-1000:] for path in self._folder.glob("*.log"))
            raise AssertionError("\n".join(["The control plane did not start.", *logs]))
        self._run(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig(self._folder / "admin.yaml", _ADMIN, "default"),
            controllers=_CONTROLLERS,
            secure_port=0,
            leader_elect="false",
        )
        return self

    def _start_api_server(self):
        folder, self.port = self._folder, free_port()
        self.url, self.authority = f"https://127.0.0.1:{self.port}", folder / "ca.crt"
        self._write_keys()
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        database = self._run(
            "etcd",
            data_dir=folder / f"etcd-{self.port}",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = self._run(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self.port,
            cert_dir=folder,
            tls_cert_file=folder / "server.pem",
            tls_private_key_file=folder / "server.pem",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            service_cluster_ip_range="10.96.0.0/24",
        )
        self._clients = threading.local()

        def has_exited():
            return database.poll() is not None or server.poll() is not None

        wait_until(lambda: has_exited() or self._is_ready(), f"the API server; see {folder}", 120)
        return not has_exited()

    @property
    def admin(self):
        """One for each thread, so that the kubelet's never closes a connection of the test's."""
        if not hasattr(self._clients, "admin"):
            self._clients.admin = self.enter_context(self.client(_ADMIN))
        return self._clients.admin

    def client(self, token):
        return httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            trust_env=False,
            timeout=30,
        )

    def kubeconfig(self, path, token, namespace):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "it", "user": "it", "namespace": namespace}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": context}],
        }
        path.write_text(yaml.safe_dump(settings))
        return str(path)

    def _write_keys(self):
        authority, folder = trustme.CA(), self._folder
        authority.cert_pem.write_to_path(self.authority)
        server = authority.issue_cert("127.0.0.1")
        server.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "accounts.key").write_bytes(key)
        (folder / "tokens.csv").write_text(f"{_ADMIN},admin,1,system:masters\n")

    def _run(self, name, **flags):
        command = [
            self._programs[name],
            *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items()),
        ]
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _is_ready(self):
        try:
            return self.admin.get("/readyz", timeout=5).is_success
        except httpx2.TransportError:
            return False


class Namespace:
    def __init__(self, plane, name):
        self.plane, self.name = plane, name
        # So that a manifest which asks for more than a worker needs is refused.
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        body = {"metadata": {"name": name, "labels": labels}}
        plane.admin.post("/api/v1/namespaces", json=body).raise_for_status()

    def path(self, rest):
        group = _GROUPS.get(rest.partition("/")[0])
        return f"/{f'apis/{group}' if group else 'api/v1'}/namespaces/{self.name}/{rest}"

    def call(self, method, rest, body=None, *, content_type="application/json", **query):
        reply = self.plane.admin.request(
            method, self.path(rest), json=body, params=query, headers={"Content-Type": content_type}
        )
        assert reply.is_success, reply.text
        assert "Warning" not in reply.headers, reply.headers["Warning"]
        return reply.json()

    def get(self, rest):
        return self.call("GET", rest)

    def apply(self, *objects):
        """As `kubectl apply --server-side --validate=strict` does."""
        for it in objects:
            self.call(
                "PATCH",
                f"{it['kind'].lower()}s/{it['metadata']['name']}",
                it,
                content_type="application/apply-patch+yaml",
                fieldManager="tests",
                fieldValidation="Strict",
            )

    def create(self, kind, name, version="v1", **body):
        self.apply({"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body})

    def replicas(self, deployment):
        return self.get(f"deployments/{deployment}/scale")["spec"].get("replicas", 0)

    def scale(self, deployment, count):
        change, merge = {"spec": {"replicas": count}}, "application/merge-patch+json"
        self.call("PATCH", f"deployments/{deployment}/scale", change, content_type=merge)

    def pods(self, deployment):
        pods = self.call("GET", "pods", labelSelector=f"app.kubernetes.io/name={deployment}")
        return [pod["metadata"]["name"] for pod in pods["items"]]

    def token(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"][
            "token"
        ]
