"""Entering each middleware in whichever way suits both it and the code that it wraps."""

import inspect
import sys
from collections.abc import Callable
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from duly.client.extensions import Immediate, Manager, Middleware, Outgoing
from duly.model.errors import InvalidJob

if TYPE_CHECKING:
    from duly.client.run import Run

Action = Literal["run", "enqueue"]
_NOTHING = nullcontext()
# Every function that one of these decorates has the same code.
_PLAIN, _ASYNC = (
    it(lambda: None).__code__ for it in list[Any]([contextmanager, asynccontextmanager])
)


def check_middleware(middleware: Middleware) -> None:
    if not isinstance(middleware, Middleware):
        raise InvalidJob(f"{middleware!r} must be an instance of a duly.Middleware subclass.")
    for name in ("enqueue", "aenqueue", "run", "arun"):
        if not (method := _own(middleware, name)):
            continue
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise _no_manager(middleware, name, is_async=True)
        if inspect.isgeneratorfunction(method):
            raise _no_manager(middleware, name, is_async=False)
        code, inner = getattr(method, "__code__", None), getattr(method, "__wrapped__", None)
        if code in (_PLAIN, _ASYNC) and inspect.iscoroutinefunction(inner):
            raise _no_manager(middleware, name, is_async=True)
        if code is _PLAIN and inspect.isasyncgenfunction(inner):
            raise _no_manager(middleware, name, is_async=True)
        if code is _ASYNC and inspect.isgeneratorfunction(inner):
            raise _no_manager(middleware, name, is_async=False)


def wraps_enqueues(middleware: Middleware) -> bool:
    return bool(_own(middleware, "enqueue") or _own(middleware, "aenqueue"))


def for_plain(
    middleware: Middleware, action: Action, subject: "Run | Outgoing"
) -> AbstractContextManager[object]:
    method = _own(middleware, action) or _own(middleware, f"a{action}")
    if not method:
        return _NOTHING
    if hasattr(manager := _make(middleware, method, subject), "__exit__"):
        return manager  # type: ignore[return-value]
    from duly.runtime.adapters import OnLoop

    return OnLoop(manager)


async def enter(
    stack: AsyncExitStack, middleware: Middleware, action: Action, subject: "Run | Outgoing"
) -> None:
    twin = _own(middleware, f"a{action}")
    if not (method := twin or _own(middleware, action)):
        return
    manager: Any
    may_block = not (twin or isinstance(middleware, Immediate)) and _has_django()
    if may_block and not inspect.isasyncgenfunction(inspect.unwrap(method)):
        from duly.runtime.adapters import OffLoop

        manager = OffLoop(partial(_make, middleware, method, subject), _on_djangos_thread)
    else:
        manager = _make(middleware, method, subject)
    if hasattr(manager, "__aexit__"):
        await stack.enter_async_context(manager)
    else:
        stack.enter_context(manager)


def _own(middleware: Middleware, name: str) -> Callable[[Any], Manager] | None:
    method: Callable[[Any], Manager] = getattr(middleware, name)
    is_inherited = getattr(method, "__func__", method) is getattr(Middleware, name)
    return None if is_inherited else method


def _make(middleware: Middleware, method: Callable[[Any], Manager], subject: object) -> Manager:
    manager = method(subject)
    if hasattr(manager, "__exit__") or hasattr(manager, "__aexit__"):
        return manager
    is_async = inspect.iscoroutine(manager) or inspect.isasyncgen(manager)
    if inspect.iscoroutine(manager):
        manager.close()
    raise _no_manager(middleware, getattr(method, "__name__", "run"), is_async)


def _no_manager(middleware: Middleware, name: str, is_async: bool) -> InvalidJob:
    return InvalidJob(
        f"{type(middleware).__name__}.{name} must return a context manager. Decorate it with "
        f"@contextlib.{'async' * is_async}contextmanager, and `yield` once where the "
        f"{'job runs' if name.endswith('run') else 'job is stored'}."
    )


def _has_django() -> bool:
    """Its ORM refuses to run on a loop, and there is no telling which middleware will use it."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings is not None and bool(settings.configured)


async def _on_djangos_thread(function: Callable[[], object]) -> object:
    """The async ORM uses the same one, so the middleware and the job share a connection."""
    from asgiref.sync import sync_to_async

    return await sync_to_async(function)()
