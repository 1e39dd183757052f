"""Entering an async context manager from plain code, and a blocking one from async code.

Either way it runs in a context of its own. Context variables are copied across as it is entered
and left, so that it and the code inside see what the other has set, and its tokens can be reset.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context, ContextVar, Token, copy_context
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from duly.runtime.loops import Waiter

if TYPE_CHECKING:
    import asyncio

OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_UNSET = object()


class _Copier:
    """Makes the current context like another."""

    def __init__(self) -> None:
        self._added: dict[ContextVar[Any], Token[Any]] = {}

    def copy(self, source: Context) -> None:
        for variable in [it for it in self._added if it not in source]:
            variable.reset(self._added.pop(variable))
        for variable, value in source.items():
            if (old := variable.get(_UNSET)) is not value:
                token = variable.set(value)
                if old is _UNSET:
                    self._added[variable] = token


class OnLoop(AbstractContextManager[None]):
    """One task enters and leaves it, as task groups and cancel scopes require."""

    _task: "asyncio.Task[BaseException | None]"
    _ended: "asyncio.Future[tuple[BaseException | None, Context]]"

    def __init__(self, manager: AbstractAsyncContextManager[object]) -> None:
        self._manager = manager
        self._waiter, self._copier, self._context = Waiter(), _Copier(), copy_context()
        self._is_entered = False

    def __enter__(self) -> None:
        error = self._wait(self._enter())
        if not self._is_entered and error is not None:
            raise error
        self._copier.copy(self._context)

    def __exit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        raised = self._wait(self._leave(error, copy_context()))
        self._copier.copy(self._context)
        if raised is not None and raised is not error:
            raise raised
        if error is not None:
            error.__traceback__ = traceback  # Without the frames that it has just been through.
        return raised is None

    def _wait(self, step: Awaitable[BaseException | None]) -> BaseException | None:
        try:
            return self._waiter.wait(step)
        except BaseException:  # A signal's handler raised, as for a time-out.
            self._waiter.wait(self._cancel())
            raise

    async def _enter(self) -> BaseException | None:
        import asyncio

        loop = self._waiter.loop
        entered, self._ended = loop.create_future(), loop.create_future()
        self._task = loop.create_task(self._hold(entered), context=self._context)
        await asyncio.wait([entered, self._task], return_when=asyncio.FIRST_COMPLETED)
        return None if self._is_entered else self._task.result()

    async def _leave(self, error: BaseException | None, context: Context) -> BaseException | None:
        if not self._ended.done():  # It was cancelled, if the manager has a time limit of its own.
            self._ended.set_result((error, context))
        return await self._task

    async def _cancel(self) -> None:
        import asyncio

        if hasattr(self, "_task") and self._task.cancel():
            await asyncio.wait([self._task])

    async def _hold(self, entered: "asyncio.Future[None]") -> BaseException | None:
        """Returns the exception, since a task can't raise some, like SystemExit, in good order."""
        try:
            async with self._manager:
                self._is_entered = True
                entered.set_result(None)
                error, context = await self._ended
                _Copier().copy(context)
                if error is not None:
                    raise error
        except BaseException as raised:
            return raised
        return None


class OffLoop(AbstractAsyncContextManager[None]):
    """`make` is called on the thread too. If it gives an async manager, that runs on the loop."""

    def __init__(self, make: Callable[[], Any], on_thread: OnThread) -> None:
        self._make, self._on_thread = make, on_thread
        self._copier, self._context = _Copier(), copy_context()
        self._manager: Any = None

    async def __aenter__(self) -> None:
        try:
            await self._call(self._enter)
        except BaseException as error:
            if hasattr(self._manager, "__exit__"):  # It was cancelled, but has been entered.
                await self.__aexit__(type(error), error, error.__traceback__)
            raise
        if not hasattr(self._manager, "__exit__"):
            await self._manager.__aenter__()

    async def __aexit__(self, *raised: Any) -> bool:
        if not hasattr(self._manager, "__exit__"):
            return bool(await self._manager.__aexit__(*raised))
        self._context.run(_Copier().copy, copy_context())
        return bool(await self._call(partial(self._manager.__exit__, *raised)))

    def _enter(self) -> None:
        if hasattr(manager := self._make(), "__exit__"):
            manager.__enter__()
        self._manager = manager

    async def _call(self, function: Callable[[], object]) -> object:
        """A thread can't be cancelled, so a cancel takes effect when the call has ended."""
        import asyncio

        def caught() -> tuple[object, BaseException | None]:
            try:
                return self._context.run(function), None
            except BaseException as error:
                return None, error

        call, cancel = asyncio.ensure_future(self._on_thread(caught)), None
        while not call.done():
            try:
                await asyncio.wait([call])
            except asyncio.CancelledError as cancelled:
                cancel = cancelled
        result, error = call.result()
        self._copier.copy(self._context)
        if error is not None or cancel is not None:
            raise error if error is not None else cancel  # type: ignore[misc]
        return result
