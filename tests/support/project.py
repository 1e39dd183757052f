"""A user's project in a folder, and real `duly` processes run in it."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from duly.admin.queues import status
from duly.model.jobs import meta_of
from tests.support.leftovers import leftovers
from tests.support.waiting import wait_until

LEASE = 3.0
# The full intervals are measured in benchmarks/recovery.py.
TIMING = {
    "LEASE": LEASE,
    "HEARTBEAT": 0.2,
    "MAINTENANCE": 0.3,
    "HOUSEKEEPING": 0.3,  # The last release's name for it.
    "STATISTICS": 0.2,
    "SLOW_IMPORT": 60,
    "ALERT_CHECK": 0.3,
    "ALERT_CALM": 1,
    "PLATFORM_POLL": 0.4,
    "ADVICE": 0.5,
}
# Some tests run the last release too, which keeps it elsewhere.
IMPORT_TIMING = """try:
    from duly.runtime import timing
except ImportError:
    from duly.worker import timing"""
SHOP = (Path(__file__).parent / "shop.py").read_text()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def json_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


class Running:
    def __init__(self, process, log):
        self.process, self.log, self.pid = process, log, process.pid

    def lines(self, message=None):
        return [line for line in json_lines(self.log) if message in (None, line["message"])]

    def wait_for(self, message):
        return wait_until(lambda: self.lines(message), f"{message!r} in {self.log}")[0]

    def children(self):
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def signal(self, number, everyone=False):
        for pid in [self.pid, *(self.children() if everyone else ())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self):
        return self.process.wait(60)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Project:
    def __init__(self, folder, url, namespace):
        self.folder, self.url, self.namespace = folder, url, namespace
        self.running = []
        (folder / "site").mkdir()
        self.set_timing()
        self.connect_to(url)
        self.deploy()

    def connect_to(self, url):
        """Changes the store for processes started, and code deployed, from now on."""
        settings = {"url": url, "namespace": self.namespace}
        (self.folder / "settings.json").write_text(json.dumps(settings))

    def set_timing(self, **changes):
        lines = [f"timing.{name} = {value}" for name, value in (TIMING | changes).items()]
        source = "\n".join([IMPORT_TIMING, *lines])
        (self.folder / "site" / "sitecustomize.py").write_text(source)

    def deploy(self, extra=""):
        """Writes the app with these lines added, and imports it here too."""
        path = self.folder / "shop.py"
        path.write_text(SHOP + textwrap.dedent(extra))
        # Python would take a file of the same size, written in the same second, for the old one.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        spec = importlib.util.spec_from_file_location("shop", path)
        self.shop = importlib.util.module_from_spec(spec)
        exec(compile(path.read_text(), path, "exec"), vars(self.shop))
        self.app = self.shop.app
        self.store = self.app._core.store
        return self.shop

    def environment(self, **extra):
        clean = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("DULY_") or key.startswith("DULY_QUEUE_")
        }
        ours = {
            "DULY_APP": "shop:app",
            "DULY_WEB_PORT": "0",
            "PYTHONPATH": str(self.folder / "site"),
        }
        merged = clean | ours | extra
        return {key: value for key, value in merged.items() if value is not None}

    def start(self, *arguments, **environment):
        log = self.folder / f"process-{len(self.running)}.log"
        with log.open("a") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "duly", *map(str, arguments)],
                cwd=self.folder,
                env=self.environment(**environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.running.append(Running(process, log))
        return self.running[-1]

    def worker(self, *arguments):
        worker = self.start("worker", *arguments)
        worker.wait_for("worker started")
        return worker

    def web(self, *arguments, **environment):
        """Its address. Unless the caller chose a password, that includes one, which httpx sends."""
        process = self.start("web", *arguments, **{"DULY_WEB_PASSWORD": "ajar"} | environment)
        url = process.wait_for("dashboard")["url"]
        return url if "DULY_WEB_PASSWORD" in environment else url.replace("//", "//test:ajar@")

    def cli(self, *arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "duly", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment(**environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=150,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *arguments, **environment):
        return json.loads(self.cli(*arguments, "--json", **environment).stdout)

    def refusal(self, *arguments, status=2, **environment):
        done = self.cli(*arguments, status=status, **environment)
        assert not done.stdout
        assert "Traceback" not in done.stderr
        return done.stderr

    def queue(self, name="within_5_seconds"):
        return next(row for row in status(self.app._core) if row.name == name)

    def open_gate(self, gate="main"):
        (self.folder / f"gate-{gate}").touch()

    def events(self, event, key=None):
        entries = json_lines(self.folder / "ledger")
        return [e for e in entries if e["event"] == event and key in (None, e["key"])]

    def keys(self, event):
        return [entry["key"] for entry in self.events(event)]

    def wait_for(self, event, key=None, count=1, timeout=60):
        what = f"{count} {event!r} of {key or 'any job'}"
        wait_until(lambda: len(self.events(event, key)) >= count, what, timeout)
        return self.events(event, key)

    def wait_state(self, handle, state):
        wait_until(lambda: handle.state() == state, f"{handle} to be {state}")

    def wait_clean(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not leftovers(self.store), "nothing to be left")
        assert leftovers(self.store) == []

    def workers(self, count, *arguments):
        if count > 5:  # A crowd on hurried timers takes more CPU, idle, than a small machine has.
            self.set_timing(LEASE=5, HEARTBEAT=0.8, MAINTENANCE=2, STATISTICS=1, ALERT_CHECK=1)
        started = [self.start("worker", *arguments) for _ in range(count)]
        for worker in started:
            worker.wait_for("worker started")
        return started

    def meta(self, handle):
        return meta_of(self.store.job(handle.id))

    def charges(self, handle):
        meta = self.meta(handle)
        return meta.attempts, meta.crashes

    def close(self):
        for running in self.running:
            if running.process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    running.signal(signal.SIGKILL, everyone=True)
                running.process.wait()
            # Shown only if the test failed.
            print(f"--- {running.process.args[3:]}\n{running.log.read_text()[-6000:]}")
        self.store.close()
        for running in self.running:
            assert "\nTraceback" not in "\n" + running.log.read_text(), "Duly itself raised."
