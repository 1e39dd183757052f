"""Authentication, and protection against cross-site requests."""

import base64
import inspect
import os
import secrets
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from duly.client.core import Core
from duly.model.changes import Put
from duly.model.errors import Unavailable
from duly.model.keys import CSRF_TOKEN
from duly.stores.urls import is_loopback
from duly.web import METRICS_TOKEN, PASSWORD
from duly.web.access import AccessToken, SharedAccessToken, credentials, is_same

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_FORWARDED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class Auth:
    def __init__(
        self,
        core: Core,
        password: str | None,
        auth: Callable[[Any], object] | None = None,
        access_token: str | None = None,
    ) -> None:
        self._core = core
        self._password = password
        self._auth = auth
        self._metrics_token = os.environ.get(METRICS_TOKEN, "").strip()
        # Pages get this one until the store's has been read, so it stays good.
        self._own_csrf_token = self._last_csrf_token = secrets.token_urlsafe(32)
        self.access: AccessToken | None = None
        if not (auth or password):
            self.access = AccessToken(access_token) if access_token else SharedAccessToken(core)

    def may_scrape(self, request: Request, path: str) -> bool:
        """Whether it may read metrics without signing in."""
        if path == "/metrics" and self.access is not None and _is_local(request):
            return True
        expected = self._metrics_token
        return bool(expected) and is_same(credentials(request, "bearer"), expected)

    async def admit(self, request: Request) -> None:
        if self._auth:
            answer = await run_in_threadpool(self._auth, request)
            if (await answer if inspect.isawaitable(answer) else answer) is not True:
                raise HTTPException(403, "You are not allowed to see this. Sign in first.")
        elif self._password:
            if not is_same(_basic_password(request), self._password):
                challenge = {"WWW-Authenticate": 'Basic realm="Duly", charset="UTF-8"'}
                raise HTTPException(401, "Give the dashboard's password, with any name.", challenge)
        elif self.access and _is_from_loopback(request):
            await run_in_threadpool(self.access.admit, request)
        else:
            raise HTTPException(403, f"With no password, only localhost is served. Set {PASSWORD}.")

    def csrf_token(self) -> str:
        """It is kept in the store, so that every replica accepts the same one."""
        store = self._core.store
        if (token := store.record(CSRF_TOKEN)) is None:
            # A store that comes back empty gets the token that open pages already have.
            store.apply([Put(CSRF_TOKEN, self._last_csrf_token, expect=None)])
            token = store.record(CSRF_TOKEN)
        self._last_csrf_token = token or self._last_csrf_token
        return self._last_csrf_token

    def csrf_token_for_page(self) -> str:
        try:
            return self.csrf_token()
        except Unavailable:  # A store that takes no writes can still be looked at.
            return self._last_csrf_token

    def check_csrf(self, request: Request, token: str) -> None:
        # Prefer what the browser reports, since a proxy may have rewritten the Host header.
        if site := request.headers.get("sec-fetch-site"):
            is_ours = site == "same-origin"
        else:
            origin = request.headers.get("origin")
            is_ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
        if not is_ours:
            raise HTTPException(403, "A page from another site may not change anything here.")
        if not (is_same(token, self.csrf_token()) or is_same(token, self._own_csrf_token)):
            raise HTTPException(
                403, "The CSRF token is missing or wrong. Reload the page, or get it at /api/csrf."
            )


def _is_from_loopback(request: Request) -> bool:
    return bool(request.client and is_loopback(request.client.host))


def _is_local(request: Request) -> bool:
    """The Host header is checked too, against DNS rebinding."""
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    return (
        _is_from_loopback(request)
        and is_loopback(name if name and port.isdecimal() else host)
        and not any(header in request.headers for header in _FORWARDED)
        and request.scope.get("http_version") != "1.0"  # The only sign of a bare nginx proxy_pass.
    )


def _basic_password(request: Request) -> str:
    try:
        return base64.b64decode(credentials(request, "basic")).decode().partition(":")[2]
    except ValueError:
        return ""
