"""Views that take seconds. Their pages are sent in parts, and they stop if the client leaves."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from anyio import from_thread
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

_FLUSH = "<!--flush-->"  # A template writes this before each wait.


class Gradual(Struct):
    """A view's data, some of which is worked out only as its template asks for it."""

    def whole(self, is_wanted: Callable[[], bool]) -> Struct:
        """For the API. It may give up once the answer is no longer wanted."""
        raise NotImplementedError


def whole(data: Struct, request: Request) -> Struct:
    """Call it on one of the server's worker threads."""
    return data.whole(lambda: _is_connected(request)) if isinstance(data, Gradual) else data


def page(fragments: Iterator[str], request: Request) -> Response:
    parts = takewhile(lambda _: _is_connected(request), _parts(fragments))
    # Without the header, nginx would hold the first parts back.
    return StreamingResponse(parts, headers={"X-Accel-Buffering": "no"}, media_type="text/html")


def _parts(fragments: Iterator[str]) -> Iterator[str]:
    waiting: list[str] = []
    for fragment in fragments:
        waiting.append(fragment)
        if _FLUSH in fragment:
            yield "".join(waiting)
            waiting.clear()
    yield "".join(waiting)


def _is_connected(request: Request) -> bool:
    return not from_thread.run(request.is_disconnected)
