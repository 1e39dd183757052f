"""Reading a request, and answering with JSON."""

from collections import defaultdict
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from duly.admin.results import NotFound
from duly.model.errors import Error, InvalidArguments, InvalidJob, Unavailable
from duly.model.jobs import storable
from duly.web.access import base_path
from duly.web.views.common import Params

_LARGEST_BODY = 2**16


async def read_params(request: Request) -> Params:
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
    if where := request.query_params.getlist("where"):  # The one parameter that may be repeated.
        merged["where"] = "\n".join(where)
    return defaultdict(str, {key: _text(key, it) for key, it in merged.items()})


def _text(key: str, value: object) -> str:
    """A signal's value is data, so it is never cut."""
    text = "" if value is None else str(value)
    return storable(text, len(text) if key == "value" else 2000)


def path_of(request: Request) -> str:
    """Below the prefix that the dashboard is mounted under."""
    return str(request.scope["path"]).removeprefix(unquote(base_path(request))) or "/"


def is_api(request: Request) -> bool:
    return path_of(request).startswith("/api/")


def json_response(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")


def status_of(error: Error) -> int:
    if isinstance(error, NotFound):
        return 404
    is_usage = isinstance(error, InvalidArguments | InvalidJob)
    return 400 if is_usage else 503 if isinstance(error, Unavailable) else 409
