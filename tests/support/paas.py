"""What the fakes of Heroku and Scalingo share: a loopback API, its faults, and real dynos."""

import contextlib
import json
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tests.support.project import Running

KILLED_AFTER = 30
HANG, DROP = "hang", "drop"


@dataclass
class Reply:
    status: int
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    method: str
    path: str
    headers: object
    data: bytes
    at: float = field(default_factory=time.monotonic)
    status: int | None = None

    @property
    def json(self):
        """None unless it is JSON, and says so."""
        with contextlib.suppress(ValueError):
            if self.headers["Content-Type"] == "application/json":
                return json.loads(self.data)
        return None


class Paas(ThreadingHTTPServer):
    """Process types whose Procfile line is None are counted, and run nothing."""

    app = "shop"
    removes = -1  # Which of a type's members goes first.

    def __init__(self, procfile, project=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        assert all(self.names.fullmatch(kind) for kind in procfile), procfile
        self.procfile, self.counts = procfile, dict.fromkeys(procfile, 0)
        self.calls, self.changes, self.dynos = [], [], {}
        self.crashed = set()  # By name, those that wait out a cool-off.
        self.members = {kind: [] for kind in procfile}  # The oldest first.
        self.fault = lambda call: None  # May give a Reply, HANG or DROP in place of the answer.
        self.lock, self._project, self._skipped = threading.RLock(), project, 0
        self._closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        with self.lock:
            self._closed.set()
        self.shutdown()
        self.server_close()

    def now(self):
        return time.monotonic() + self._skipped

    def advance(self, seconds):
        self._skipped += seconds

    def set(self, kind, count):
        """As its API does, and as a person at its dashboard would."""
        with self.lock:
            self.counts[kind], members = count, self.members[kind]
            self.changes.append((kind, count))
            runs = self.procfile[kind] and not self._closed.is_set()
            while len(members) < count:
                members.append(self.new_name(kind))
                if runs:
                    self._start(kind, members[-1])
            while len(members) > count:
                name = members.pop(self.removes)
                if runs:
                    self._stop(self.dynos[name])

    def new_name(self, kind):
        return f"{kind}{self.separator}{len(self.members[kind]) + 1}"

    def has_crashed(self, name):
        dyno = self.dynos.get(name)
        return name in self.crashed or bool(dyno and dyno.process.poll() is not None)

    def history(self, kind):
        return [count for each, count in self.changes if each == kind]

    def writes(self):
        return [call for call in self.calls if self.is_write(call)]

    def is_write(self, call):
        return call.method != "GET" and "/apps/" in call.path

    def alive(self):
        return sorted(
            name for name, dyno in self.dynos.copy().items() if dyno.process.poll() is None
        )

    def serve(self, call):
        self.calls.append(call)
        if (reply := self.fault(call)) == HANG:
            self._closed.wait(60)
        if reply in (HANG, DROP):
            return None
        with self.lock:
            reply = reply or self.answer(call)
        call.status = reply.status
        return reply

    def _start(self, kind, name):
        project = self._project
        log = project.folder / f"{name}-{len(self.changes)}.log"
        with log.open("a") as output:
            process = subprocess.Popen(
                ["sh", "-c", f"exec {self.procfile[kind]}"],
                cwd=project.folder,
                env=project.environment(**self.settings(), **self.identity(name)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.dynos[name] = Running(process, log)
        project.running.append(self.dynos[name])

    def _stop(self, dyno):
        def send(number):
            with contextlib.suppress(psutil.NoSuchProcess):
                if dyno.process.poll() is None:
                    dyno.signal(number, everyone=True)

        send(signal.SIGTERM)
        threading.Thread(
            target=lambda: self._closed.wait(KILLED_AFTER) or send(signal.SIGKILL), daemon=True
        ).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not (reply := self.server.serve(Call(self.command, self.path, self.headers, data))):
            self.close_connection = True
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass
