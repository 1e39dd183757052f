"""Containers, through Scalingo's API. It takes one change at a time, for the whole app."""

import os
import re
import time
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import urllib3
from msgspec import Meta, Struct

from duly.platforms.formation import Formation
from duly.platforms.http import Api, Refused, setting
from duly.scaling.platform import Busy, Capped, PlatformError
from duly.worker import timing

T = TypeVar("T")
_PER_MINUTE = 50  # Of 60.
_BEARER_LASTS = 50 * 60  # Of an hour.
_USUAL_CAP = 10
_GATHERING = 0.2
_LONGEST_OPERATION = 600


class _Container(Struct):
    name: str
    amount: Annotated[int, Meta(ge=0, le=100_000)]


class _Containers(Struct):
    containers: list[_Container]


class _Bearer(Struct):
    token: str


class _Operation(Struct):
    status: str
    error: str | None = None


class _Progress(Struct):
    operation: _Operation


class Scalingo(Formation):
    name, separator = "Scalingo", "-"

    def __init__(self) -> None:
        super().__init__()
        app = setting(self.name, "the app's name", "SCALINGO_APP", "APP")
        self._path = f"/v1/apps/{quote(app, safe='')}"
        self._token = setting(self.name, "a token that may scale the app", "SCALINGO_API_TOKEN")
        region = os.environ.get("SCALINGO_REGION") or os.environ.get("REGION_NAME") or "osc-fr1"
        base = os.environ.get("SCALINGO_API_URL") or f"https://api.{quote(region, '')}.scalingo.com"
        self._api = Api(self.name, base, per_minute=round(_PER_MINUTE / timing.HEARTBEAT))
        self._auth = Api(
            self.name, os.environ.get("SCALINGO_AUTH_URL") or "https://auth.scalingo.com"
        )
        self._auth.hide(self._token)
        self._bearer, self._bearer_at = "", 0.0
        self._wanted: dict[str, int] = {}
        self._operation, self._operation_at = "", 0.0  # The change that is under way.

    def _read(self) -> dict[str, int]:
        if self._is_scaling():  # Until it is over, the counts that were asked for stand.
            return self._counts
        found = self._call("GET", f"{self._path}/containers", _Containers).containers
        return {container.name: container.amount for container in found}

    def _is_scaling(self) -> bool:
        if not self._operation or time.monotonic() - self._operation_at > _LONGEST_OPERATION:
            return False
        try:
            found = self._call("GET", self._operation, _Progress).operation
        except Refused as error:
            if error.status != 404:
                raise
            found = _Operation("done")
        if found.status in ("pending", "running"):
            return True
        self._operation = ""
        if found.status == "error":
            raise PlatformError(f"Scalingo failed to scale: {self._api.safe(found.error)}")
        return False

    def _set(self, kind: str, count: int) -> None:
        self._wanted[kind] = count
        time.sleep(_GATHERING)  # Other pools that were decided in the same tick go with it.
        with self._lock:
            if kind not in (batch := self._wanted.copy()):
                return
            try:
                self._send(batch)
            except Capped:
                if len(batch) == 1:
                    raise
                self._send({kind: count})  # It may have been another pool's fault.
            finally:
                self._wanted.pop(kind, None)

    def _send(self, batch: dict[str, int]) -> None:
        if self._operation and time.monotonic() - self._operation_at < _LONGEST_OPERATION:
            raise Busy("Scalingo has not finished the change before.")
        body = {"containers": [_Container(*each) for each in batch.items()]}
        try:
            self._call("POST", f"{self._path}/scale", object, body)
        except Refused as error:
            if error.status == 422:
                raise _meaning(error, max(batch.values())) from None
            if error.status != 400 or "no change" not in str(error):
                raise
        else:
            # Only its path is used, so that the token goes to no other host.
            path = urllib3.util.parse_url(self._api.headers.get("Location", "")).path
            self._operation, self._operation_at = path or "", time.monotonic()
        self._counts = self._counts | batch
        for kind in batch:
            self._wanted.pop(kind, None)

    def _call(self, method: str, path: str, kind: type[T], body: Any = None) -> T:
        is_new = not self._bearer or time.monotonic() - self._bearer_at > _BEARER_LASTS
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
        try:
            found = self._auth.call(
                "POST", "/v1/tokens/exchange", _Bearer, {"Authorization": basic}
            )
        except Refused as error:
            raise PlatformError(f"{error} Check SCALINGO_API_TOKEN.") from None
        self._bearer, self._bearer_at = f"Bearer {found.token}", time.monotonic()


def _meaning(error: Refused, count: int) -> PlatformError:
    """Of a 422, whose `errors` name either the app, which is busy, or what was asked for."""
    errors = error.body.get("errors")
    if isinstance(errors, dict) and "app" in errors:
        return Busy(str(error))
    named = [int(n) for n in re.findall(r"\b\d{1,5}\b", str(errors)) if 0 < int(n) < count]
    return Capped(max(named, default=_USUAL_CAP), str(error))
