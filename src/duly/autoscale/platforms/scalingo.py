"""Containers, through Scalingo's API. It takes one change at a time, for the whole app."""

import os
import re
import time
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import urllib3
from msgspec import Meta, Struct

from duly.autoscale.platforms.formation import Formation, Instance
from duly.autoscale.platforms.http import Api, Refused, setting, token
from duly.autoscale.platforms.protocol import Busy, Capped, ChangeFailed, PlatformError
from duly.model.units import spell
from duly.runtime import timing

T = TypeVar("T")
_PER_MINUTE = 50  # Scalingo allows 60.
_BEARER_TTL = 50 * 60  # It expires after an hour.
_USUAL_CAP = 10
_BATCH_WINDOW = 0.2
_LONGEST_OPERATION = 600


class _Container(Struct):
    name: str
    amount: Annotated[int, Meta(ge=0, le=100_000)]


class _Containers(Struct):
    containers: list[_Container]


class _Process(Struct):
    type: str
    type_index: int
    state: str


class _Processes(Struct):
    containers: list[_Process]


class _Bearer(Struct):
    token: str


class _Operation(Struct):
    status: str
    error: str | None = None


class _Progress(Struct):
    operation: _Operation


class _Change(Struct):
    path: str
    kinds: set[str]
    began: float


class Scalingo(Formation):
    name, separator = "Scalingo", "-"

    def __init__(self) -> None:
        super().__init__()
        app = setting(self.name, "the app's name", "SCALINGO_APP", "APP")
        self._path = f"/v1/apps/{quote(app, safe='')}"
        self._token = token(self.name, "SCALINGO_API_TOKEN")
        region = os.environ.get("SCALINGO_REGION") or os.environ.get("REGION_NAME") or "osc-fr1"
        base = os.environ.get("SCALINGO_API_URL") or f"https://api.{quote(region, '')}.scalingo.com"
        self._api = Api(self.name, base, per_minute=round(_PER_MINUTE / timing.HEARTBEAT))
        auth_base = os.environ.get("SCALINGO_AUTH_URL") or "https://auth.scalingo.com"
        self._auth = Api(self.name, auth_base)
        self._api.advice = dict.fromkeys((403, 404), "Check SCALINGO_APP and SCALINGO_REGION.")
        self._auth.advice = dict.fromkeys((401, 403), "Check SCALINGO_API_TOKEN.")
        self._auth.hide(self._token)
        self._bearer, self._bearer_at = "", 0.0
        self._wanted: dict[str, int] = {}
        self._change: _Change | None = None  # The one that is under way.
        self._unreported: dict[str, str] = {}  # Failures, until each type's pool is told.
        self._failing: set[str] = set()  # Types whose latest change to end did so in an error.

    def _read(self) -> dict[str, int]:
        if change := self._change:
            operation = self._progress(change)
            if operation.status in ("pending", "running"):
                return self._counts  # Until it is over, the counts that were asked for stand.
            self._change = None
            if operation.status == "error":
                why = self._api.safe(operation.error or "it gave no reason.")
                self._unreported |= dict.fromkeys(change.kinds, f"Scalingo failed to scale: {why}")
                self._failing |= change.kinds
            else:
                self._failing -= change.kinds
        found = self._call("GET", f"{self._path}/containers", _Containers).containers
        return {container.name: container.amount for container in found}

    def _list(self) -> list[Instance]:
        return [
            Instance(it.type, f"{it.type}-{it.type_index}", it.state == "crashed")
            for it in self._call("GET", f"{self._path}/ps", _Processes).containers
        ]

    def _progress(self, change: _Change) -> _Operation:
        if time.monotonic() - change.began > _LONGEST_OPERATION:
            return _Operation("error", f"it has not finished in {spell(_LONGEST_OPERATION)}.")
        try:
            return self._call("GET", change.path, _Progress).operation
        except Refused as error:
            if error.status != 404:
                raise
            return _Operation("done")

    def _verify(self, kind: str) -> None:
        with self._lock:
            if kind in self._unreported:
                raise ChangeFailed(self._unreported.pop(kind))
            # Or each retry would pass for a success, which ends the back-off and the alert.
            if self._change and kind in self._change.kinds & self._failing:
                raise Busy("Scalingo is trying again.")

    def _set(self, kind: str, count: int) -> None:
        self._wanted[kind] = count
        time.sleep(_BATCH_WINDOW)  # Other pools that were decided in the same tick go with it.
        with self._lock:
            if kind not in (batch := self._wanted.copy()):
                return
            try:
                self._send(batch)
            except Capped:
                if len(batch) == 1:
                    raise
                self._send({kind: count})  # The limit may be another pool's.
            finally:
                self._wanted.pop(kind, None)

    def _send(self, batch: dict[str, int]) -> None:
        if self._change:
            raise Busy("Scalingo has not finished the change before.")
        body = {"containers": [_Container(*each) for each in batch.items()]}
        try:
            self._call("POST", f"{self._path}/scale", object, body)
        except Refused as error:
            if error.status == 422:
                raise _classify_422(error, max(batch.values())) from None
            if error.status != 400 or "no change" not in str(error):
                raise
        else:
            # Only its id is used, so that the token goes to no other host.
            if found := re.search(r"/operations/[\w-]+", self._api.headers.get("Location", "")):
                self._change = _Change(self._path + found[0], set(batch), time.monotonic())
        self._counts = self._counts | batch
        for kind in batch:
            self._wanted.pop(kind, None)

    def _call(self, method: str, path: str, kind: type[T], body: Any = None) -> T:
        is_new = not self._bearer or time.monotonic() - self._bearer_at > _BEARER_TTL
        if is_new:
            self._sign_in()
        try:
            return self._api.call(method, path, kind, {"Authorization": self._bearer}, body)
        except Refused as error:
            if error.status != 401 or is_new:
                raise
        self._bearer = ""
        return self._call(method, path, kind, body)

    def _sign_in(self) -> None:
        basic = urllib3.make_headers(basic_auth=f":{self._token}")["authorization"]
        headers = {"Authorization": basic}
        try:
            found = self._auth.call("POST", "/v1/tokens/exchange", _Bearer, headers)
        except Refused as error:
            # Not a `Refused`, which callers would take for the reply to their own call.
            raise PlatformError(str(error)) from None
        self._bearer, self._bearer_at = f"Bearer {found.token}", time.monotonic()


def _classify_422(error: Refused, count: int) -> PlatformError:
    """A 422's `errors` name either the app, which is busy, or a count that is too high."""
    errors = error.body.get("errors")
    if isinstance(errors, dict) and "app" in errors:
        return Busy(str(error))
    words = str(errors or error.body.get("error"))
    if not re.search(r"(?i)amount|limit|maximum|more than|quota", words):
        return error
    named = [int(n) for n in re.findall(r"\b\d{1,5}\b", words) if 0 < int(n) < count]
    return Capped(max(named, default=_USUAL_CAP), str(error))
