"""Liveness and readiness over HTTP, from memory, so that a probe costs the store nothing."""

import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from duly.model.errors import Error, InvalidArguments
from duly.runtime import logs, periodic
from duly.runtime.listening import listen


def serve_probes(address: str, is_alive: Callable[[], bool], is_ready: Callable[[], bool]) -> None:
    """`address` is a port on loopback, or a host and a port."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    checks = {"/healthz": lambda: is_alive() and not periodic.unhealthy(), "/readyz": is_ready}
    if not (port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise InvalidArguments(f"--probe {address!r:.60} must be like 8766, or [::]:8766.")

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            check = checks.get(self.path.partition("?")[0])
            self.send_response(404 if check is None else 200 if check() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        daemon_threads = True

        def server_bind(self) -> None:
            self.socket.close()
            self.socket = listen(host, int(port))
            self.server_address = self.socket.getsockname()

        def handle_error(self, request: object, client_address: object) -> None:
            """A prober that hangs up is no fault of this process."""

    try:
        server = Server((host, int(port)), Handler)
    except (OSError, TypeError) as error:
        raise Error(f"Probes can't be served on {address}: {error}. Change --probe.") from None
    threading.Thread(
        target=server.serve_forever, args=(3600,), name="duly-probes", daemon=True
    ).start()
    logs.info("probes", port=server.server_address[1])
