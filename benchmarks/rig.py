"""A scratch folder, a throw-away Redis, and the processes started in them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import redis


def wait_until(condition, what, timeout=300):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.05)
    return value


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


class Rig(ExitStack):
    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="duly-bench-")))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", self.folder
        self.environment = dict(os.environ)
        self.enter_context(self.running(program, *options))
        wait_until(lambda: "Ready to accept" in (self.folder / "log").read_text(), "Redis")
        self.redis_url = f"redis://127.0.0.1:{port}/0"
        return self

    def fresh(self, store, jobs=0):
        """Empties the stores, and points the contenders at one."""
        self.redis = redis.Redis.from_url(self.redis_url)
        self.redis.flushall()
        for path in [*self.folder.glob("jobs.db*"), *self.folder.glob("ledger")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        url = self.redis_url if store == "Redis" else f"sqlite:///{self.folder}/jobs.db"
        self.environment |= {
            "BENCH_URL": url,
            "BENCH_JOBS": str(jobs),
            "BENCH_LEDGER": str(self.folder / "ledger"),
        }

    def ledger(self):
        path = self.folder / "ledger"
        return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def call(self, contender, statement):
        source = f"from benchmarks.contenders.{contender} import *; {statement}"
        subprocess.run([sys.executable, "-c", source], env=self.environment, check=True)

    def duly_worker(self, *flags):
        app = "benchmarks.contenders.with_duly:app"
        return self.running(
            sys.executable, "-m", "duly", "worker", "--app", app, "-c", "16", *flags
        )

    @contextmanager
    def running(self, *command):
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in family(process):
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(signal.SIGKILL)
            process.wait()
