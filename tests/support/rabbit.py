"""A throw-away RabbitMQ on loopback, which shares nothing with one that the machine may run."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess

import httpx2
import psutil
import pytest

from tests.support.redis_shapes import quiet_port
from tests.support.servers import PASSWORD, find_program
from tests.support.waiting import wait_until

# The program on the PATH is Debian's wrapper, which switches to the system's user and folders.
_DEBIAN = "/usr/lib/rabbitmq/bin/rabbitmq-server"
USER = "tester"


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_family(process):
    children = psutil.Process(process.pid).children(True) if process.poll() is None else []
    process.kill()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()


class RabbitServer:
    def __init__(self, folder, *settings, management=False):
        """`settings` are more lines for rabbitmq.conf."""
        self._programs = find_program("epmd"), find_program(_DEBIAN)
        self._folder, self._settings, self._management = folder, settings, management
        self._process = None
        # Another test process may take a port between its choice and its use.
        for _ in range(3):
            self.port, self._api_port, self._epmd_port, self._node_port = (
                quiet_port() for _ in range(4)
            )
            if self.start():
                return
        pytest.fail(f"RabbitMQ did not start; see {folder}/rabbit.log")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def url(self, vhost="%2F"):
        return f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{vhost}"

    @property
    def api(self):
        return f"http://127.0.0.1:{self._api_port}"

    def manage(self, method, path, body=None):
        reply = httpx2.request(
            method,
            f"{self.api}/api/{path}",
            json=body,
            auth=(USER, PASSWORD),
            timeout=30,
            trust_env=False,
        )
        reply.raise_for_status()
        return reply.json() if reply.content else None

    def add_vhost(self, name):
        """Needs the management plugin. Gives the URL."""
        self.manage("PUT", f"vhosts/{name}", {})
        rights = dict.fromkeys(("configure", "write", "read"), ".*")
        self.manage("PUT", f"permissions/{name}/{USER}", rights)
        return self.url(name)

    def start(self):
        epmd, server = self._programs
        environment, log = self._configure(), self._folder / "rabbit.log"
        with log.open("w") as output:
            how = {"env": environment, "cwd": self._folder, "stdout": output, "stderr": output}
            self._epmd = subprocess.Popen([epmd], **how)
            self._process = self._epmd
            try:
                wait_until(lambda: _listens(self._epmd_port), "epmd to start")
                self._process = subprocess.Popen([server], stdin=subprocess.DEVNULL, **how)
                wait_until(
                    lambda: "startup complete" in log.read_text() or self._has_exited(),
                    "RabbitMQ to start",
                    150,
                )
            except BaseException:
                self.stop()
                raise
        if failed := self._has_exited():
            self.stop()
        return not failed

    def stop(self):
        for process in (self._process, self._epmd):
            kill_family(process)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _has_exited(self):
        return self._process.poll() is not None

    def _configure(self):
        folder = self._folder
        settings = [
            f"listeners.tcp.default = 127.0.0.1:{self.port}",
            f"default_user = {USER}",
            f"default_pass = {PASSWORD}",
            "collect_statistics_interval = 500",
            "disk_free_limit.absolute = 1MB",
            *self._settings,
        ]
        if self._management:
            settings += ["management.tcp.ip = 127.0.0.1", f"management.tcp.port = {self._api_port}"]
        (folder / "rabbitmq.conf").write_text("\n".join(settings) + "\n")
        (folder / "plugins").write_text("[rabbitmq_management]." if self._management else "[].")
        flags = [
            "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false",
            f"-setcookie {secrets.token_hex(16)}",
            "-kernel inet_dist_use_interface {127,0,0,1}",
        ]
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            # It reaches the short-lived node with which RabbitMQ would start a detached epmd too.
            "ERL_FLAGS": " ".join(flags),
            "RUNNING_UNDER_SYSTEMD": "true",  # So that the script becomes Erlang, not its parent.
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_SERVER_ERL_ARGS": "+P 65536",
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "logs"),
            "RABBITMQ_LOGS": "-",
        }
