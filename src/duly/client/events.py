"""Making events, and calling their hooks from wherever a job is enqueued or cancelled."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from duly.client.arguments import StoredArguments
from duly.client.core import Core
from duly.client.extensions import Event
from duly.model.callables import entry_point
from duly.model.changes import Insert
from duly.model.definition import Definition, as_enqueued
from duly.model.errors import Timeout
from duly.model.jobs import StoredJob, read_meta
from duly.model.routes import split
from duly.model.secrets import scrub
from duly.model.secrets.saved import Learnt, known_secrets
from duly.runtime import logs, off_loop
from duly.runtime.log_masking import about_job
from duly.runtime.run import current_run

Hook = Callable[[Event], object]


def event_of(
    definition: Definition | None,
    kind: str,
    job: Insert | StoredJob,
    attempt: int = 0,
    result: Any = None,
    error: str | None = None,
    exception: BaseException | None = None,
    learnt: Learnt | None = None,
) -> Event:
    headers = read_meta(job.meta).headers
    name, queue = definition.name if definition else job.name, split(job.queue)[0]
    if error and kind == "cancelled":  # A failure was masked before it was stored.
        error = scrub(error, known_secrets(job.payload, headers, learnt))
    arguments = StoredArguments(definition, job.payload)
    arguments.learnt = learnt
    return Event(kind, job.id, name, queue, attempt, result, error, exception, headers, arguments)


def secrets_of(event: Event) -> Sequence[str]:
    return known_secrets(event._arguments.payload, event.headers, event._arguments.learnt)


def definition_of(core: Core, job: Insert | StoredJob) -> Definition | None:
    declared = core.definitions.get(job.name)
    return declared and as_enqueued(core.definitions, declared, read_meta(job.meta))


def enqueued(core: Core, stored: Iterable[Insert]) -> list[Event]:
    """The events for jobs that have just been stored. There are none if no hook wants them."""
    if not core.hooks.get("enqueued"):
        return []
    return [event_of(definition_of(core, it), "enqueued", it) for it in stored]


def started(definition: Definition, jobs: Iterable[StoredJob]) -> list[Event]:
    return [event_of(definition, "started", it, read_meta(it.meta).attempts + 1) for it in jobs]


def post(core: Core, events: Sequence[Event]) -> None:
    """For Duly's own threads. A worker's thread for hooks calls them, and else this one does."""
    for event in events:
        if core.post_event:
            core.post_event(event)
        else:
            fire(core, [event])
            for clean_up in core.after_hooks:
                clean_up()


def fire(core: Core, events: Sequence[Event]) -> None:
    """Calls their hooks in the caller's thread. A failure is only logged."""
    for event in events:
        for hook in core.hooks.get(event.kind, ()):
            _call(core, hook, event)


async def afire(core: Core, events: Sequence[Event]) -> None:
    """Async hooks run on the caller's loop, and plain ones on a thread. All are of one kind."""

    def call_all(hook: Hook) -> list[tuple[Event, Awaitable[object]]]:
        return [(it, pending) for it in events if (pending := _begin(hook, it)) is not None]

    for hook in core.hooks.get(events[0].kind, ()) if events else ():
        if inspect.iscoroutinefunction(entry_point(hook)):
            for event in events:
                await _finish(event, _begin(hook, event))
        else:  # A plain decorator may hide an async function.
            for event, pending in await off_loop.acall(partial(call_all, hook)):
                await _finish(event, pending)


def _call(core: Core, hook: Hook, event: Event) -> None:
    if (pending := off_loop.call(partial(_begin, hook), event)) is not None:
        with _logging_failure(event):
            core.wait_for_hook(_finish(event, pending))


def _begin(hook: Hook, event: Event) -> Awaitable[object] | None:
    """Returns what is left to await."""
    with _logging_failure(event):
        if inspect.isawaitable(result := hook(event)):
            return result
    return None


async def _finish(event: Event, pending: Awaitable[object] | None) -> None:
    if pending is not None:
        with _logging_failure(event):
            if event._arguments.may_block:
                await off_loop.acall(event._arguments.load)
            await pending


@contextmanager
def _logging_failure(event: Event) -> Iterator[None]:
    try:
        with about_job(partial(secrets_of, event)):
            yield
    except BaseException as error:
        if _is_for_the_caller(error):
            raise
        summary, lines = logs.describe(error, secrets_of(event))
        about = {"hook": event.kind, "job": event.job, "id": event.id}
        logs.error("hook failed", **about, error=summary, traceback=lines)


def _is_for_the_caller(error: BaseException) -> bool:
    """Whether it is an interruption that merely came during the hook."""
    if isinstance(error, Timeout) and (run := current_run.get(None)):
        return run._control.saw_stop
    if off_loop.running_loop():
        import asyncio

        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()):
            return task.cancelling() > 0
    return not isinstance(error, Exception | SystemExit)
