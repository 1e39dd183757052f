"""Routes. Each view and action is served twice: as a page, and under /api as JSON."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, Router

from duly.admin.queues import explained_status
from duly.admin.results import NotFound
from duly.autoscale.controller.recommender import Recommender
from duly.client.core import Core
from duly.model.errors import Error, InvalidArguments, InvalidJob, Unavailable, suggestion
from duly.model.jobs import storable
from duly.observe import metrics
from duly.runtime import periodic
from duly.web import access, templating
from duly.web.access import base_path
from duly.web.auth import HEADERS, Auth
from duly.web.views import ACTIONS, METRICS_VIEWS, VIEWS
from duly.web.views.common import Change, Params, View

Handler = Callable[[Request, Params], Response]
_STATIC = Path(__file__).parent / "static"
_LARGEST_BODY = 2**16
_NOTICE = "duly_notice"


class Site:
    def __init__(
        self,
        core: Core,
        auth: Auth,
        read_only: bool = False,
        on_scale: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_scale` is called whenever something asks how many workers a pool should have."""
        self._on_scale = on_scale
        self._core = core
        self._auth = auth
        self._recommender = Recommender(core)
        if core.system.has_jobs:
            views, label, hints = VIEWS, core.namespace, "hints_app.html"
        else:  # Duly can't list or change another system's jobs.
            views, label, hints = METRICS_VIEWS, core.system.name, "hints_watched.html"
            read_only = True
        self._read_only = read_only
        self._layout = {"paths": views, "label": label, "hints": hints, "read_only": read_only}
        scrapes = {"/metrics": self._metrics, "/api/scale/{pool:path}": self._desired_workers}
        gets: dict[str, Handler] = {
            "/": partial(self._page, *VIEWS["/overview"]),
            "/api/queues": lambda *_: _json({"queues": explained_status(core)}),
            "/api/csrf": lambda *_: _json({"token": auth.csrf_token()}),
            **{f"/static/{file.name}": partial(_file, file) for file in _STATIC.iterdir()},
            **{path: partial(self._page, *entry) for path, entry in views.items()},
            **{f"/api{path}": partial(self._data, view) for path, (_, view) in views.items()},
        }
        routes = [Route("/healthz", _alive)]
        routes += [Route(path, self._endpoint(each, True)) for path, each in scrapes.items()]
        routes += [Route(path, self._endpoint(handler)) for path, handler in gets.items()]
        routes += [
            Route(prefix + path, self._endpoint(partial(self._act, action)), methods=["POST"])
            for path, action in ACTIONS.items()
            for prefix in ("", "/api")
        ]
        rest = Route("/{rest:path}", self._endpoint(_missing), methods=["GET", "POST"])
        self.asgi = Router([*routes, rest], redirect_slashes=False)

    def _endpoint(
        self, handler: Handler, is_scrape: bool = False
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            auth, admitted = self._auth, False
            is_link = auth.access is not None and access.take_from_query(request)
            is_page = request.method == "GET" and not (is_scrape or _is_api(request))
            try:
                if not (is_scrape and auth.may_scrape(request, _path(request))):
                    await auth.admit(request)
                admitted = True
                if auth.access and is_link and is_page:
                    response = await run_in_threadpool(auth.access.sign_in, request)
                else:
                    response = await run_in_threadpool(handler, request, await _params(request))
            except (HTTPException, Error) as error:
                response = self._error_response(request, error, admitted)
            response.headers.update(HEADERS)
            if is_link:
                response.headers["Referrer-Policy"] = "no-referrer"
            return response

        return endpoint

    def _metrics(self, request: Request, params: Params) -> Response:
        text = metrics.scrape(self._core, self._recommender)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    def _desired_workers(self, request: Request, params: Params) -> Response:
        pool = params["pool"]
        self._on_scale()
        if (found := self._recommender.recommendations().get(pool)) is None:
            known = [each.name for each in self._core.catalog.pools()]
            if pool in known:
                raise Unavailable(f"The count for {pool} has not been worked out yet. Ask again.")
            raise HTTPException(404, f"There is no pool {pool!r}. {suggestion(pool, known)}")
        return _json({"pool": pool, "workers": found.workers, "reason": found.reason})

    def _data(self, view: View, request: Request, params: Params) -> Response:
        return _json(view(self._core, params))

    def _page(self, name: str, view: View, request: Request, params: Params) -> Response:
        data, token = msgspec.structs.asdict(view(self._core, params)), ""
        with suppress(Unavailable):  # A store that takes no writes can still be looked at.
            token = "" if self._read_only else self._auth.csrf_token()
        notice = unquote(request.cookies.get(_NOTICE, ""))
        response = self._render(request, name, data | {"token": token, "notice": notice}, params)
        if notice:
            response.delete_cookie(_NOTICE)
        return response

    def _act(self, action: Change, request: Request, params: Params) -> Response:
        if self._read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        self._auth.check_csrf(request, request.headers.get("x-csrf-token") or params["csrf"])
        result = action(self._core, params)
        if _is_api(request):
            return _json(result)
        back = params["back"].lstrip("/\\")
        response = RedirectResponse(f"{base_path(request)}/{back}", 303)
        response.set_cookie(_NOTICE, quote(result.message), 10, httponly=True, samesite="strict")
        return response

    def _error_response(
        self, request: Request, error: HTTPException | Error, admitted: bool
    ) -> Response:
        if not isinstance(error, HTTPException):
            error = HTTPException(_status_code(error), str(error))
        code, message = error.status_code, error.detail
        if _is_api(request):
            response = _json({"error": message})
        elif admitted:
            response = self._render(request, "error", {"code": code, "message": message}, {})
        else:
            response = Response(message, media_type="text/plain")
        response.status_code = code
        response.headers.update(error.headers or {})
        return response

    def _render(
        self, request: Request, name: str, data: dict[str, Any], params: Params
    ) -> Response:
        query = request.scope["query_string"].decode(errors="replace")
        here = quote(_path(request)) + (f"?{query}" if query else "")
        values = {"base": base_path(request), "here": here, "page": name, "params": params}
        return HTMLResponse(templating.render(name, self._layout | values | data))


async def _params(request: Request) -> Params:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_BODY:
            raise HTTPException(413, f"A request may have {_LARGEST_BODY:,} bytes.")
    try:
        if body and "json" in request.headers.get("content-type", ""):
            sent = msgspec.json.decode(body, type=dict[str, str | int | float | None])
        else:
            sent = dict(parse_qsl(body.decode(), keep_blank_values=True))
    except ValueError as error:
        raise InvalidArguments(f"The body must be a form or a flat JSON object: {error}") from None
    merged = {**request.query_params, **sent, **request.path_params}
    texts = {key: "" if it is None else storable(str(it), 2000) for key, it in merged.items()}
    return defaultdict(str, texts)


def _status_code(error: Error) -> int:
    if isinstance(error, NotFound):
        return 404
    is_usage = isinstance(error, InvalidArguments | InvalidJob)
    return 400 if is_usage else 503 if isinstance(error, Unavailable) else 409


def _path(request: Request) -> str:
    return str(request.scope["path"]).removeprefix(unquote(base_path(request))) or "/"


def _is_api(request: Request) -> bool:
    return _path(request).startswith("/api/")


def _json(data: object) -> Response:
    return Response(msgspec.json.encode(data), media_type="application/json")


def _file(path: Path, request: Request, params: Params) -> Response:
    return FileResponse(path)


def _missing(request: Request, params: Params) -> Response:
    verbs = {path.rpartition("/")[2] for path in ACTIONS}
    if request.method != "POST" and _path(request).rpartition("/")[2] in verbs:
        raise HTTPException(405, "A change needs POST, and a CSRF token.", {"Allow": "POST"})
    raise HTTPException(404, "There is no such page.")


async def _alive(request: Request) -> Response:
    """It doesn't check the store: a restart would not fix that, and would silence its alert."""
    if periodic.unhealthy():
        return Response(status_code=503)
    return _json({"status": "ok"})
