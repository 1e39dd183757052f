"""Heroku's formation API on loopback, which refuses what the real one is documented to."""

import re
import uuid

from tests.support.paas import Paas, Reply

_CALLS, _REFILL = 4500, 75 / 60


class FakeHeroku(Paas):
    name, separator, name_variable = "heroku", ".", "DYNO"
    names = re.compile(r"[-\w]{1,128}")
    token, token_variable, app_variable = "HRKU-0f5c1e7a9b", "HEROKU_API_KEY", "HEROKU_APP_NAME"
    cap = app_cap = 100
    is_busy = False
    page = 200
    calls_left, _filled_at = _CALLS, None

    def settings(self):
        return {
            "HEROKU_API_URL": self.url,
            "HEROKU_API_KEY": self.token,
            "HEROKU_APP_NAME": self.app,
        }

    def identity(self, name):
        return {"DYNO": name}

    def answer(self, call):
        if call.headers["Accept"] != "application/vnd.heroku+json; version=3":
            return _error(406, "not_acceptable", "Ask for version 3.")
        if call.headers["Authorization"] != f"Bearer {self.token}":
            return _error(401, "unauthorized", "Invalid credentials provided.")
        refill = (self.now() - (self._filled_at or self.now())) * _REFILL
        self.calls_left, self._filled_at = min(_CALLS, self.calls_left + refill), self.now()
        if self.calls_left < 1:
            reply = _error(429, "rate_limit", "Your account reached the API rate limit.")
        else:
            self.calls_left -= 1
            reply = self._route(call)
        reply.headers["RateLimit-Remaining"] = int(self.calls_left)
        return reply

    def _route(self, call):
        base = f"/apps/{self.app}/formation"
        kind = call.path.removeprefix(f"{base}/")
        if (call.method, call.path) == ("GET", base):
            return Reply(200, [self._process(kind) for kind in self.counts])
        if (call.method, call.path) == ("GET", f"/apps/{self.app}/dynos"):
            return self._dynos(call.headers["Range"])
        if call.method == "PATCH" and kind in self.counts:
            return self._scale(kind, call.json or {})
        return _error(404, "not_found", "Couldn't find that app.")

    def _dynos(self, asked):
        dynos = [
            {
                "name": name,
                "type": kind,
                "state": "crashed" if self.has_crashed(name) else "up",
                "created_at": f"2026-01-01T00:{place // 60:02}:{place % 60:02}Z",
            }
            for kind, names in self.members.items()
            for place, name in enumerate(names)
        ]
        after = re.fullmatch(r"name \](.+)\.\.; max=\d+", asked)[1] if asked else ""
        rest = sorted((it for it in dynos if it["name"] > after), key=lambda it: it["name"])
        if len(rest) <= self.page:
            return Reply(200, rest)
        following = f"name ]{rest[self.page - 1]['name']}..; max={self.page}"
        return Reply(206, rest[: self.page], {"Next-Range": following})

    def _scale(self, kind, body):
        count = body.get("quantity")
        if set(body) != {"quantity"} or type(count) is not int or count < 0:
            return _error(422, "invalid_params", "Quantity must be a whole number.")
        if self.is_busy:
            return _error(409, "conflict", "Another change is under way.")
        total = sum((self.counts | {kind: count}).values())
        for asked, limit, scope in (count, self.cap, "process type"), (total, self.app_cap, "app"):
            if asked > limit:
                words = f"Cannot update to more than {limit} dynos per {scope}."
                return _error(422, "cannot_update_above_limit", words, limit=limit)
        self.set(kind, count)
        return Reply(200, self._process(kind))

    def _process(self, kind):
        return {"type": kind, "quantity": self.counts[kind], "dyno_size": {"name": "standard-1X"}}


class FakeFir(FakeHeroku):
    """Heroku doesn't say which of Fir's dynos goes first, so a test may set `removes`."""

    def new_name(self, kind):
        return f"{kind}-23z34x56y-{uuid.uuid4().hex[:5]}"


def _error(status, name, message, **more):
    return Reply(status, {"id": name, "message": message, **more})
