"""The processes under test. Each node reaches the servers through proxies of its own."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from duly.stores import open_store
from tests.chaos.backends import BACKENDS
from tests.chaos.constants import LEASE, SCALED, SOAK_KEPT
from tests.chaos.ledger import Ledger
from tests.support.project import is_gone
from tests.support.proxy import Proxy

ROOT = Path(__file__).parents[2]
DULY = sys.executable, "-m", "duly"
WORKER = *DULY, "worker", "-q", "within_5_seconds"
AUTOSCALER = *DULY, "autoscale", "--platform", "local", "--only", SCALED, "--tick", "1s"
# Faults are over sooner if leases are shorter, and so more of them fit in a run.
SHORT_TIMING = {"LEASE": LEASE, "HEARTBEAT": LEASE / 10, "MAINTENANCE": 1}
_SHORTEN_TIMING = f"from duly.runtime import timing; vars(timing).update({SHORT_TIMING})"
SHORTEN_RETENTION = f"from tests.chaos import retention; retention.shorten({SOAK_KEPT})"


class Node:
    def __init__(self, fleet, name, command):
        """`command` is given how many times the node has been started."""
        self.name, self._fleet, self._command = name, fleet, command
        self.links = [Proxy(service.port) for service in fleet.services] if fleet.faulty else []
        self.log = fleet.folder / f"{name}.log"
        self.process, self._starts = None, 0
        self.revive()

    def revive(self):
        """As a platform would."""
        if self.process and self.process.poll() is None:
            return
        self._starts += 1
        environment = self._fleet.environment(self.name, self.links)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command(self._starts),
                env=environment,
                cwd=self._fleet.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def family(self):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            self._fleet.seen.update(found := [parent, *parent.children(recursive=True)])
            return found
        return []


class Fleet(ExitStack):
    def __init__(self, backend, folder, faulty=True, build=None, settings=None):
        """`build` is a folder that holds another `duly` to run. `settings` are the servers'."""
        super().__init__()
        self._settings = settings or defaultdict(dict)
        self._backend, self.folder, self.faulty, self._build = backend, folder, faulty, build
        self.ledger = Ledger(folder / "ledger")
        self.nodes, self.seen = [], set()

    def __enter__(self):
        with ExitStack() as stack:
            self.ledger.path.touch()
            self.services = BACKENDS[self._backend](stack, self.folder, self._settings)
            start_up = _SHORTEN_TIMING if self.faulty else SHORTEN_RETENTION
            (self.folder / "sitecustomize.py").write_text(start_up)
            self.cli("migrate")
            self.store = open_store(self.environment("")["DULY_URL"], "default")
            stack.callback(self.store.close)
            stack.callback(self._end_everything)
            self.push(stack.pop_all())
        return self

    def environment(self, node, links=()):
        found = {k: v for k, v in os.environ.items() if not k.startswith(("DULY_", "AWS_"))}
        found |= {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [self._build, self.folder, ROOT]))),
            "DULY_APP": "tests.chaos.workload:app",
            "DULY_URL": f"sqlite:///{self.folder}/duly.db",
            "CHAOS_LEDGER": str(self.ledger.path),
            "CHAOS_NODE": node,
            "CHAOS_HISTORY": "1d" if self.faulty else f"{SOAK_KEPT}s",
        }
        for service, end in zip(self.services, links or self.services, strict=True):
            found |= service.through(end.port)
        return found

    def cli(self, *arguments):
        how = {"env": self.environment("operator"), "cwd": self.folder, "text": True}
        done = subprocess.run([*DULY, *arguments], capture_output=True, timeout=120, **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments else None

    def add(self, role, count, command):
        nodes = [Node(self, f"{role}-{number}", command) for number in range(count)]
        self.nodes += nodes
        return nodes

    def add_producer(self, seed, rate, *flags):
        program = sys.executable, "-m", "tests.chaos.workload"
        return self.add("producer", 1, lambda n: [*program, f"{seed}.{n}", str(rate), *flags])[0]

    def strays(self):
        return [
            process for process in self.seen if process.is_running() and not is_gone(process.pid)
        ]

    def _end_everything(self):
        for node in self.nodes:
            node.family()
        for process in self.seen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in self.nodes:
            node.process.wait()
            for link in node.links:
                link.close()
