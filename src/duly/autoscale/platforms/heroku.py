"""Dynos, through Heroku's Platform API."""

import os
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct

from duly.autoscale.platforms.formation import Formation, Instance
from duly.autoscale.platforms.http import Api, Refused, setting, token
from duly.autoscale.platforms.protocol import Busy, Capped, PlatformError, SharedCap
from duly.runtime import timing

_PER_MINUTE = 60  # The account's calls come back at about 75 a minute.
_FEW_CALLS_LEFT = 500
_MOST_PAGES = 25  # Of 200 dynos each.


class _Process(Struct):
    type: str
    quantity: Annotated[int, Meta(ge=0, le=100_000)]


class _Dyno(Struct):
    type: str
    name: str
    state: str
    created_at: str = ""


class Heroku(Formation):
    name, separator = "Heroku", "."

    def __init__(self) -> None:
        super().__init__()
        app = setting(self.name, "the app's name", "HEROKU_APP_NAME")
        self._path = f"/apps/{quote(app, safe='')}"
        self._headers = {
            "Accept": "application/vnd.heroku+json; version=3",
            "Authorization": f"Bearer {token(self.name, 'HEROKU_API_KEY')}",
        }
        base = os.environ.get("HEROKU_API_URL") or "https://api.heroku.com"
        self._api = Api(self.name, base, per_minute=round(_PER_MINUTE / timing.HEARTBEAT))
        advice = "Check HEROKU_API_KEY and HEROKU_APP_NAME."
        self._api.advice = dict.fromkeys((401, 403, 404), advice)

    def _read(self) -> dict[str, int]:
        found = self._api.call("GET", f"{self._path}/formation", list[_Process], self._headers)
        return {it.type: it.quantity for it in found}

    def _list(self) -> list[Instance]:
        # Fir runs on Kubernetes, which tends to remove those that are not up, and then the newest.
        dynos = [it for it in self._dynos() if it.state != "down"]
        dynos.sort(key=lambda it: (it.state != "up", it.created_at, it.name), reverse=True)
        return [Instance(it.type, it.name, it.state == "crashed") for it in dynos]

    def _dynos(self) -> list[_Dyno]:
        dynos, headers = [], self._headers
        for _ in range(_MOST_PAGES):
            page, reply = self._api.exchange("GET", f"{self._path}/dynos", list[_Dyno], headers)
            dynos += page
            if not (following := reply.get("Next-Range")):
                return dynos
            headers = self._headers | {"Range": following}
        raise PlatformError(f"Heroku's list of dynos has over {_MOST_PAGES} pages.")

    def _set(self, kind: str, count: int) -> None:
        path = f"{self._path}/formation/{quote(kind)}"
        try:
            self._api.call("PATCH", path, _Process, self._headers, {"quantity": count})
        except Refused as error:
            limit = error.body.get("limit")
            if error.body.get("id") == "cannot_update_above_limit" and isinstance(limit, int):
                raise self._cap(kind, count, limit, error.body.get("message")) from None
            if error.status == 409:
                raise Busy(str(error)) from None
            raise
        with self._lock:
            self._counts = self._counts | {kind: count}

    def _cap(self, kind: str, count: int, limit: int, words: object) -> Capped:
        why = f"Heroku: {self._api.safe(words or f'it allows no more than {limit} dynos.')}"
        if limit < count:
            return Capped(max(0, limit), why)
        # A limit that this type is within must be one on the whole app.
        others = sum(n for other, n in self._counts.items() if other != kind)
        return SharedCap(max(0, limit - others), why)

    def _poll_interval(self) -> float:
        """Polls less when the rate limit runs low, since deploys and people share it."""
        left = self._api.headers.get("RateLimit-Remaining", "")
        is_low = left.isdecimal() and int(left[:9]) < _FEW_CALLS_LEFT
        return timing.PLATFORM_POLL * (8 if is_low else 1)
