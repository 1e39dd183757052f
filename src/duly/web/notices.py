"""What an action did, carried in a cookie to the next page of a browser that has no script."""

import base64

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from duly.web.access import base_path

_COOKIE = "duly_notice"
_LIFETIME = 10
_LARGEST = 2800  # Bytes. Encoded, that fits the 4,096 that a browser keeps.


class Notice(Struct, omit_defaults=True):
    message: str
    status: int = 200
    field: str = ""  # The one that the error is about.
    typed: dict[str, str] = {}  # The fields of a form that was refused.


def send(request: Request, response: Response, notice: Notice) -> None:
    while len(encoded := msgspec.json.encode(notice)) > _LARGEST:
        longest = max(notice.typed, key=lambda name: len(name + notice.typed[name]), default=None)
        if longest is None:
            notice.message = notice.message[: len(notice.message) // 2] + "…"
        else:
            del notice.typed[longest]
    value = base64.urlsafe_b64encode(encoded).decode()
    path = base_path(request) or "/"
    response.set_cookie(_COOKIE, value, _LIFETIME, path=path, httponly=True, samesite="strict")


def received(request: Request) -> Notice | None:
    try:
        text = base64.urlsafe_b64decode(request.cookies[_COOKIE])
        notice = msgspec.json.decode(text, type=Notice)
    except (KeyError, ValueError):  # There is none, or another release wrote it.
        return None
    return notice if notice.status == 200 or 400 <= notice.status < 500 else None


def clear(request: Request, response: Response) -> None:
    response.delete_cookie(_COOKIE, base_path(request) or "/")
