"""A scratch folder, throw-away servers, and the processes started in them."""

import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import redis

from duly.stores import open_store
from tests.support.databases import MysqlServer, PostgresServer

STORES = ("Redis", "SQLite", "PostgreSQL", "MySQL")
_DATABASES = {
    "PostgreSQL": lambda: PostgresServer("shared_buffers=512MB", "max_connections=300"),
    "MySQL": lambda: MysqlServer("innodb-buffer-pool-size=1G", "innodb-log-file-size=512M"),
}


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


def cpu_seconds(process):
    """With its descendants', those that have ended included."""
    total = 0
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


def _python(contender, statement):
    return [sys.executable, "-c", f"from benchmarks.contenders.{contender} import *; {statement}"]


def compare(heading, rounds, runs, unit="jobs/s"):
    """Interleaves the runs, and prints each one's median, and the first one's as a multiple."""
    figures = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            figures[name].append(run())
    first = statistics.median(next(iter(figures.values())))
    digits = ",.0f" if first > 100 else ".2f"
    print(f"  {heading}")
    for name, found in figures.items():
        median = statistics.median(found)
        spread = f"{min(found):{digits}} to {max(found):{digits}}"
        line = f"{name:28}{median:8{digits}} {unit} ({spread}), the first is {first / median:.2f}x"
        print(f"    {line}", flush=True)


class Rig(ExitStack):
    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="duly-bench-")))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", self.folder
        options += "--appendonly", "yes"  # Duly refuses less, so every contender pays for it.
        self.environment, self.databases = dict(os.environ), {}
        self._redis_server = self.enter_context(self.running(program, *options))
        wait_until(lambda: "Ready to accept" in (self.folder / "log").read_text(), "Redis")
        self.redis_url = f"redis://127.0.0.1:{port}/0"
        return self

    def fresh(self, store, jobs=0, work="no-op", within="5s"):
        """Empties the stores, and points the contenders at one."""
        self.jobs = jobs
        self.redis = redis.Redis.from_url(self.redis_url)
        self.redis.flushall()
        for path in [*self.folder.glob("jobs.db*"), *self.folder.glob("ledger")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.url = self.redis_url if store == "Redis" else f"sqlite:///{self.folder}/jobs.db"
        self.environment |= {
            "BENCH_URL": self._new_database(store) if store in _DATABASES else self.url,
            "BENCH_JOBS": str(jobs),
            "BENCH_WORK": work,
            "BENCH_WITHIN": within,
            "BENCH_LEDGER": str(self.folder / "ledger"),
        }

    def _new_database(self, store):
        if store not in self.databases:
            self.databases[store] = self.enter_context(_DATABASES[store]())
        server = self.databases[store]
        server.sql("DROP DATABASE IF EXISTS bench")
        server.sql("CREATE DATABASE bench")
        self.url = f"{server.url.rpartition('/')[0]}/bench"
        with closing(open_store(self.url, "default")) as empty:
            empty.migrate()
        return self.url

    def ledger(self):
        path = self.folder / "ledger"
        return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def call(self, contender, statement):
        self.run(*_python(contender, statement))

    def run(self, *command):
        subprocess.run(command, env=self.environment, check=True)

    def server_cpu(self, store):
        """Seconds so far, with those of its processes that have ended. SQLite has no server."""
        if store == "SQLite":
            return 0
        server = self._redis_server if store == "Redis" else self.databases[store]._process
        return cpu_seconds(server)

    def calling(self, contender, statement):
        return self.running(*_python(contender, statement))

    def duly_worker(self, *flags, concurrency=16):
        app = "benchmarks.contenders.with_duly:app"
        return self.running(
            sys.executable, "-m", "duly", "worker", "--app", app, "-c", str(concurrency), *flags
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
