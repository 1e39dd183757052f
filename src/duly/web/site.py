"""Routes. Each view and action is served twice: as a page, and under /api as JSON."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import asdict
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route, Router

from duly.admin.queues import explained_status
from duly.admin.results import InvalidField
from duly.autoscale.controller.recommender import Recommender
from duly.client.core import Core
from duly.model.errors import Error, Unavailable, suggestion
from duly.observe import metrics
from duly.observe.alerts.current import current_alerts
from duly.runtime import periodic
from duly.web import access, actions, streaming
from duly.web.auth import HEADERS, Auth
from duly.web.pages import Pages
from duly.web.requests import is_api, json_response, path_of, read_params, status_of
from duly.web.views import ACTIONS, METRICS_VIEWS, VIEWS
from duly.web.views.common import Change, Params, View

Handler = Callable[[Request, Params], Response]
_STATIC = Path(__file__).parent / "static"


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
        layout = {"paths": views, "label": label, "hints": hints, "read_only": read_only}
        self._pages = Pages(core, auth, layout)
        scrapes = {"/metrics": self._metrics, "/api/scale/{pool:path}": self._desired_workers}
        gets: dict[str, Handler] = {
            "/": partial(self._pages.show, *VIEWS["/overview"]),
            "/api/queues": self._status,
            "/api/ping": self._ping,
            "/api/csrf": lambda *_: json_response({"token": auth.csrf_token()}),
            **{f"/static/{file.name}": partial(_file, file) for file in _STATIC.iterdir()},
            **{path: partial(self._pages.show, *entry) for path, entry in views.items()},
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
            params: Params = {}
            is_link = auth.access is not None and access.take_from_query(request)
            is_page = request.method == "GET" and not (is_scrape or is_api(request))
            try:
                if not (is_scrape and auth.may_scrape(request, path_of(request))):
                    await auth.admit(request)
                admitted = True
                if auth.access and is_link and is_page:
                    response = await run_in_threadpool(auth.access.sign_in, request)
                else:
                    params = await read_params(request)
                    response = await run_in_threadpool(handler, request, params)
            except (HTTPException, Error) as error:
                response = self._error_response(request, params, error, admitted)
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
        return json_response({"pool": pool, "workers": found.workers, "reason": found.reason})

    def _data(self, view: View, request: Request, params: Params) -> Response:
        return json_response(streaming.whole(view(self._core, params), request))

    def _status(self, request: Request, params: Params) -> Response:
        queues = explained_status(self._core)
        return json_response({"queues": queues} | asdict(current_alerts(self._core)))

    def _ping(self, request: Request, params: Params) -> Response:
        """Tells an open page that the store answers, and the time that its age is measured by."""
        return json_response({"now": self._core.metrics.now()})

    def _act(self, action: Change, request: Request, params: Params) -> Response:
        if self._read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        return actions.perform(self._core, self._auth, action, request, params)

    def _error_response(
        self, request: Request, params: Params, error: HTTPException | Error, admitted: bool
    ) -> Response:
        about = {"field": error.field} if isinstance(error, InvalidField) else {}
        if not isinstance(error, HTTPException):
            error = HTTPException(status_of(error), str(error))
        code, message, headers = error.status_code, error.detail, dict(error.headers or {})
        if code == 503 and not admitted:  # The store keeps the token that would let them in.
            if request.method == "POST":
                message = f"{actions.UNCHANGED} {message}"
            else:
                headers["Refresh"] = "5"  # This answer has no script to try again.
        if is_api(request):
            response = json_response({"error": message} | about, code)
        elif admitted:
            response = self._pages.show_error(request, code, message, params)
        else:
            response = Response(message, code, media_type="text/plain")
        response.headers.update(headers)
        return response


def _file(path: Path, request: Request, params: Params) -> Response:
    return FileResponse(path)


def _missing(request: Request, params: Params) -> Response:
    verbs = {path.rpartition("/")[2] for path in ACTIONS}
    if request.method != "POST" and path_of(request).rpartition("/")[2] in verbs:
        raise HTTPException(405, "A change needs POST, and a CSRF token.", {"Allow": "POST"})
    raise HTTPException(404, "There is no such page.")


async def _alive(request: Request) -> Response:
    """It doesn't check the store: a restart would not fix that, and would silence its alert."""
    if periodic.unhealthy():
        return Response(status_code=503)
    return json_response({"status": "ok"})
