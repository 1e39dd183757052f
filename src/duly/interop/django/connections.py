"""Closes Django's stale connections around a job, as Django does around a request."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync
from django.db import connections

from duly.client.app import App
from duly.client.extensions import Immediate
from duly.client.run import Run
from duly.interop.django import manual_commits
from duly.interop.django.sandbox import under_test
from duly.model.errors import SoftTimeout, Timeout
from duly.runtime import logs, loops, off_loop


def install(app: App) -> None:
    app.use(CleanConnections())
    off_loop.clean_ups.add(connections.close_all)
    app._core.after_hooks.append(_close_old)
    app._core.wait_for_hook = _wait_for_hook


def _wait_for_hook(hook: Awaitable[None]) -> None:
    """This may be the ORM's one thread, so it must make the hook's queries while it waits."""

    async def awaited() -> None:
        await hook

    if off_loop.running_loop():
        loops.Waiter().wait(hook)
    else:
        async_to_sync(awaited)()


class CleanConnections(Immediate):
    @contextmanager
    def run(self, run: Run, /) -> Iterator[None]:
        if under_test():  # The connections are the test's, which may be reading from a cursor.
            with _own_thread():
                yield
            return
        _close_old()
        _watch_for_time_outs()
        try:
            with _own_thread():
                yield
        finally:
            _close_old()


def _close_old() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:  # A test's, which runs the job in its own thread.
            continue
        if manual_commits.is_pending(connection):
            connection.close()  # Which logs it. The next job's rollback would drop them unseen.
        else:
            connection.close_if_unusable_or_obsolete()


def _watch_for_time_outs() -> None:
    """Only a process slot raises a time-out inside a job, and it does so on the main thread."""
    if threading.current_thread() is threading.main_thread():
        for connection in connections.all():
            # SQLite's queries always end first. Django's `execute_wrapper` would remove the last
            # wrapper, which may by then be one that the app added on connecting.
            wrappers = connection.execute_wrappers
            if connection.vendor != "sqlite" and _abandon_on_time_out not in wrappers:
                wrappers.insert(0, _abandon_on_time_out)


def _abandon_on_time_out(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    """The clean-up would find its connection busy, and its rows locked by a query that runs on."""
    try:
        return execute(sql, params, many, context)
    except (SoftTimeout, Timeout):
        connection = context["connection"]
        try:
            if cancel := getattr(connection.connection, "cancel", None):  # MySQL's have none.
                cancel()
        except connection.Database.Error as error:
            logs.warning("a timed-out query could not be cancelled", error=type(error).__name__)
        connection.close()
        raise


@contextmanager
def _own_thread() -> Iterator[None]:
    """For the async ORM, as under ASGI. Otherwise all jobs share one connection, for ever.

    The thread starts only if the job uses it. `async with ThreadSensitiveContext()` does the
    same, but leaves the connections open, and waits for a cancelled job's query.
    """
    shared = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
    context = ThreadSensitiveContext()
    executors = SyncToAsync.context_to_thread_executor
    SyncToAsync.thread_sensitive_context.set(context)  # Each run has its own context variables.
    with ExitStack() as stack:
        if shared:  # So that an async job sees the rows of the test that drains it.
            executors[context] = ThreadPoolExecutor(1, initializer=_adopt, initargs=(shared,))
        for connection in shared:
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
        try:
            yield
        finally:
            if executor := executors.pop(context, None):
                executor.submit(_close_all_but, shared)
                executor.shutdown(wait=False)  # A cancelled job's query must not block the loop.


def _adopt(shared: list[Any]) -> None:
    for connection in shared:
        connections[connection.alias] = connection


def _close_all_but(shared: list[Any]) -> None:
    for connection in connections.all(initialized_only=True):
        if connection not in shared:
            connection.close()
