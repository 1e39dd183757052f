"""Scalingo's API on loopback, which refuses what the real one is documented to."""

import base64
import re
import threading
import uuid

from tests.support.paas import Paas, Reply

_PER_MINUTE, _BEARER_LASTS = 60, 3600


class FakeScalingo(Paas):
    name, separator, name_variable = "scalingo", "-", "CONTAINER"
    names = re.compile(r"[A-Za-z0-9]{1,24}")
    token, token_variable, app_variable = "tk-us-7d1b0c44e2", "SCALINGO_API_TOKEN", "SCALINGO_APP"
    cap = 10
    is_busy = False
    minute = 60  # Shorter for an autoscaler whose own intervals are.
    takes = 0.3  # How long an operation lasts. With None, until `finish`.
    failure = None  # The error that operations end in.

    def __init__(self, *arguments):
        self.bearers, self.operations, self._under_way, self._recent = {}, {}, None, []
        super().__init__(*arguments)

    def settings(self):
        return {
            "SCALINGO_API_URL": self.url,
            "SCALINGO_AUTH_URL": f"{self.url}/auth",
            "SCALINGO_API_TOKEN": self.token,
            "SCALINGO_APP": self.app,
        }

    def identity(self, name):
        return {"CONTAINER": name, "APP": self.app, "SCALINGO_APPLICATION_ID": "ap-1"}

    def finish(self):
        with self.lock:
            (operation, changes), self._under_way = self._under_way, None
            for kind, count in {} if self.failure else changes.items():
                self.set(kind, count)
            operation |= {"status": "error" if self.failure else "done", "error": self.failure}

    def answer(self, call):
        if (call.method, call.path) == ("POST", "/auth/v1/tokens/exchange"):
            return self._exchange(call.headers["Authorization"])
        scheme, _, bearer = (call.headers["Authorization"] or "").partition(" ")
        if scheme != "Bearer" or self.now() >= self.bearers.get(bearer, 0):
            return Reply(401, {"error": "unauthorized"})
        self._recent = [at for at in self._recent if at > self.now() - self.minute]
        if len(self._recent) >= _PER_MINUTE:
            return Reply(429, {"error": "too many requests"})
        self._recent.append(self.now())
        match call.method, call.path.removeprefix(f"/v1/apps/{self.app}/").split("/"):
            case "GET", ["containers"]:
                found = [{"name": k, "amount": n, "size": "M"} for k, n in self.counts.items()]
                return Reply(200, {"containers": found})
            case "GET", ["ps"]:
                return Reply(200, {"containers": [*self._containers()]})
            case "GET", ["operations", name] if name in self.operations:
                return Reply(200, {"operation": self.operations[name]})
            case "POST", ["scale"]:
                return self._scale((call.json or {}).get("containers"))
        return Reply(404, {"resource": "app", "error": "not found"})

    def _containers(self):
        for kind, names in self.members.items():
            for index, name in enumerate(names, 1):
                state = "crashed" if self.has_crashed(name) else "running"
                yield {"type": kind, "type_index": index, "state": state}

    def _exchange(self, basic):
        if basic != "Basic " + base64.b64encode(f":{self.token}".encode()).decode():
            return Reply(401, {"error": "unauthorized"})
        self.bearers[bearer := f"eyJ{uuid.uuid4().hex}"] = self.now() + _BEARER_LASTS
        return Reply(200, {"token": bearer})

    def _scale(self, containers):
        asked = {each.get("name"): each.get("amount") for each in containers or ()}
        if not asked or any(type(count) is not int or count < 0 for count in asked.values()):
            return Reply(400, {"error": "bad request"})
        if not asked.keys() <= self.counts.keys():
            return Reply(404, {"resource": "container", "error": "not found"})
        if self.is_busy or self._under_way:
            return Reply(422, {"errors": {"app": ["is booting" if self.is_busy else "is scaling"]}})
        if max(asked.values()) > self.cap:
            return Reply(422, {"errors": {"amount": [f"must be at most {self.cap}"]}})
        if not (changes := {kind: n for kind, n in asked.items() if n != self.counts[kind]}):
            return Reply(400, {"error": "no change in containers formation"})
        name = uuid.uuid4().hex
        self.operations[name] = {"id": name, "type": "scale", "status": "pending", "error": None}
        self._under_way = self.operations[name], changes
        if self.takes is not None:
            threading.Timer(self.takes, self.finish).start()
        location = f"{self.url}/v1/apps/{self.app}/operations/{name}"
        return Reply(202, {"containers": containers}, {"Location": location})
