"""Renders a view, or an error, in the frame that all pages share."""

from collections import defaultdict
from typing import Any
from urllib.parse import quote
from zoneinfo import ZoneInfo

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from duly.client.core import Core
from duly.web import actions, notices, streaming, templating, times
from duly.web.access import base_path
from duly.web.auth import Auth
from duly.web.requests import path_of
from duly.web.views.common import Params, View

# The page's script sends this with each refresh. It names the browser's time zone.
_REFRESH_HEADER = "x-duly-zone"
_ZONE_COOKIE = "duly_zone"
_ZONE_KEPT = 365 * 86400


class Pages:
    def __init__(self, core: Core, auth: Auth, layout: dict[str, Any]) -> None:
        self._core = core
        self._auth = auth
        self._layout = layout

    def show(self, name: str, view: View, request: Request, params: Params) -> Response:
        read_at = self._core.metrics.now()  # First, so that no figure is older than it says.
        params = defaultdict(str, params, zone=_zone(request).key)
        data = view(self._core, params)
        token = "" if self._layout["read_only"] else self._auth.csrf_token_for_page()
        values = {"now": read_at} | asdict(data) | {"token": token, "read_at": read_at}
        return self._render(request, name, values, params, isinstance(data, streaming.Gradual))

    def show_error(self, request: Request, code: int, message: str, params: Params) -> Response:
        values: dict[str, Any] = {"code": code, "message": message}
        if request.method == "POST":
            values |= {
                "origin": "/" + quote(actions.origin_of(params).lstrip("/\\"), "/?&=%+"),
                "sent": actions.typed_in(request, params),
            }
        response = self._render(request, "error", values, params)
        response.status_code = code
        return response

    def _render(
        self,
        request: Request,
        name: str,
        data: dict[str, Any],
        params: Params,
        streams: bool = False,
    ) -> Response:
        query = request.scope["query_string"].decode(errors="replace")
        is_refresh, zone = _REFRESH_HEADER in request.headers, _zone(request)
        # Another tab's refresh must not take it.
        notice = None if is_refresh else notices.received(request)
        frame = {
            "base": base_path(request),
            "here": quote(path_of(request)) + (f"?{query}" if query else ""),
            "page": name,
            "params": params,
            "page_zone": zone,
            "notice": notice,
            "typed": notice.typed if notice else {},
        }
        values = self._layout | frame | data
        if streams:
            response = streaming.page(templating.generate(name, values), request)
        else:
            response = HTMLResponse(templating.render(name, values))
        if notice:
            response.status_code = notice.status
            notices.clear(request, response)
        if is_refresh and request.cookies.get(_ZONE_COOKIE) != zone.key:
            path = base_path(request) or "/"
            response.set_cookie(_ZONE_COOKIE, zone.key, _ZONE_KEPT, path=path, httponly=True)
        return response


def _zone(request: Request) -> ZoneInfo:
    name = request.headers.get(_REFRESH_HEADER) or request.cookies.get(_ZONE_COOKIE)
    return times.zone_named((name or "UTC")[:64])
