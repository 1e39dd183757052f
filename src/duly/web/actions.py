"""Carries out a change, and says what came of it."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from duly.admin.results import CutOff, InvalidField
from duly.client.core import Core
from duly.model.errors import Error, Unavailable
from duly.web import notices
from duly.web.access import base_path
from duly.web.auth import Auth
from duly.web.notices import Notice
from duly.web.requests import is_api, json_response, status_of
from duly.web.views.common import Change, Params

UNCHANGED = "The store is down, so nothing was changed."
_UNKNOWN = (
    "The store is down, or refused a write, and it is unknown whether the change was made. "
    "Check before you try again."
)


def perform(core: Core, auth: Auth, action: Change, request: Request, params: Params) -> Response:
    try:
        auth.check_csrf(request, request.headers.get("x-csrf-token") or params["csrf"])
    except Unavailable as error:
        raise Unavailable(f"{UNCHANGED} {error}") from None
    try:
        result = action(core, params)
    except CutOff:
        raise
    except Unavailable as error:
        # Even if this call certainly failed, an earlier one of the same action may have written.
        raise Unavailable(f"{_UNKNOWN} {error}", uncertain=True) from None
    except Error as error:
        if is_api(request) or not origin_of(params):
            raise
        field = error.field if isinstance(error, InvalidField) else ""
        notice = Notice(str(error), status_of(error), field, typed_in(request, params))
        return _redirect(request, origin_of(params), notice)
    if is_api(request):
        return json_response(result)
    return _redirect(request, params["back"], Notice(result.message))


def origin_of(params: Params) -> str:
    """The page that a form was on. After a success it goes to `back`, which may be another."""
    return params.get("origin") or params.get("back", "")


def typed_in(request: Request, params: Params) -> dict[str, str]:
    ours = {"csrf", "back", "origin", *request.path_params}
    return {name: value for name, value in params.items() if name not in ours}


def _redirect(request: Request, page: str, notice: Notice) -> Response:
    page = page.lstrip("/\\")
    response = RedirectResponse(f"{base_path(request)}/{page}", 303)
    notices.send(request, response, notice)
    return response
