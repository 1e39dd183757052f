"""Who may look, and who may change things."""

import base64
import inspect
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from duly.api.core import Core
from duly.stores.changes import Put
from duly.stores.urls import is_loopback
from duly.web import METRICS_TOKEN

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_TOKEN = "web-token"
_FORWARDED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class Guard:
    def __init__(
        self,
        core: Core,
        password: str | None,
        auth: Callable[[Any], object] | None = None,
        read_only: bool = False,
    ) -> None:
        self._core = core
        self._password = password
        self._auth = auth
        self._metrics_token = os.environ.get(METRICS_TOKEN, "").strip()
        self.read_only = read_only or bool(core.foreign)

    def has_metrics_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        expected = self._metrics_token
        return bool(expected) and scheme.lower() == "bearer" and _same(token.strip(), expected)

    async def admit(self, request: Request) -> None:
        if self._auth:
            answer = await run_in_threadpool(self._auth, request)
            if (await answer if inspect.isawaitable(answer) else answer) is not True:
                raise HTTPException(403, "You are not allowed to see this. Sign in first.")
        elif self._password:
            if not _same(_basic_password(request), self._password):
                challenge = {"WWW-Authenticate": 'Basic realm="Duly", charset="UTF-8"'}
                raise HTTPException(401, "Give the dashboard's password, with any name.", challenge)
        elif not _is_local(request):
            raise HTTPException(
                403, "With no password, only localhost is served. Set DULY_WEB_PASSWORD."
            )

    def token(self) -> str:
        """It is kept in the store, so that every replica of the dashboard takes the same one."""
        store = self._core.store
        if (token := store.record(_TOKEN)) is None:
            store.apply([Put(_TOKEN, secrets.token_urlsafe(32), expect=None)])
        return token or str(store.record(_TOKEN))

    def allow_change(self, request: Request, token: str) -> None:
        if self.read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        # The browser's own word comes first, since a proxy may have rewritten the host.
        if site := request.headers.get("sec-fetch-site"):
            is_ours = site == "same-origin"
        else:
            origin = request.headers.get("origin")
            is_ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
        if not is_ours:
            raise HTTPException(403, "A page from another site may not change anything here.")
        if not _same(token, self.token()):
            raise HTTPException(
                403, "The CSRF token is missing or wrong. Reload the page, or get it at /api/csrf."
            )


def _is_local(request: Request) -> bool:
    """The host's name counts too, or a hostile site could point its own at this machine."""
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    return (
        bool(request.client and is_loopback(request.client.host))
        and is_loopback(name if name and port.isdecimal() else host)
        and not any(header in request.headers for header in _FORWARDED)
    )


def _basic_password(request: Request) -> str:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(encoded).decode().partition(":")[2]
    return ""


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode(errors="replace"))
