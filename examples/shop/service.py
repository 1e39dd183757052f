"""A stand-in for the outside world: a payment provider and a sales archive, both flaky."""

import json
import random
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.charges = {}
        self.failures = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if not self.fails(chance=0.2):
            query = dict(parse_qsl(urlsplit(self.path).query))
            self.server.charges.setdefault(query["key"], query["amount"])
            self.answer(200, "charged")

    def do_GET(self):
        time.sleep(0.3)
        if not self.fails(chance=0.02):
            self.answer(200, [(day, random.randrange(10_000) / 100) for day in range(365)])

    def fails(self, chance):
        if failing := random.random() < chance:
            self.server.failures.append(self.path)
            self.answer(503, "try again")
        return failing

    def answer(self, status, body):
        with suppress(ConnectionError):  # The worker that asked may have been killed.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
