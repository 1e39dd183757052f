"""Wraps a Django task as a job's function, with its context, signals and JSON rules."""

import inspect
import json
import os
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import sync_to_async

from duly.client.run import current
from duly.interop.django import results
from duly.interop.django.results import HEADER, TaskInfo, result_of, set_frozen
from duly.interop.django.tasks_api import base, normalize_json, signals
from duly.model.callables import signature_of
from duly.model.codec.tags import readable
from duly.model.jobs import State
from duly.model.retry import Retry, Snooze, is_only
from duly.stores.records import dump
from duly.worker.executors.lazy_results import unrun


def plain_json(value: Any) -> Any:
    """As other back ends return it: a tuple as a list, a key or a `TextChoices` as a string."""
    return json.loads(json.dumps(normalize_json(value)))


def function_for(task: Any, retry: Retry, sender: type) -> Callable[..., Any]:
    own = signature_of(task.func, follow_wrapped=False)  # A decorator may supply arguments.
    # Django ignores annotations, so a task's may be wrong, or not importable.
    parameters = [each.replace(annotation=each.empty) for each in own.parameters.values()]
    if task.takes_context and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    signature = inspect.Signature(parameters)

    def plain(*args: Any, **kwargs: Any) -> Any:
        attempt = Attempt(task, signature, retry, sender)
        try:
            value = attempt.call(args, kwargs)
        except Exception as error:
            attempt.failed(error)
            raise
        return attempt.succeeded(value)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        # Off the loop, since a signal's receivers may use the ORM.
        attempt = await sync_to_async(Attempt)(task, signature, retry, sender)
        try:
            value = await attempt.call(args, kwargs)
        except Exception as error:
            await sync_to_async(attempt.failed)(error)
            raise
        return await sync_to_async(attempt.succeeded)(value)

    function = awaited if inspect.iscoroutinefunction(task.func) else plain
    vars(function)["__signature__"] = signature
    return function


class Attempt:
    def __init__(self, task: Any, signature: inspect.Signature, retry: Retry, sender: type) -> None:
        self._run = run = current()
        self._retry = retry
        self._sender = sender
        info, now = TaskInfo.read(run.headers), time.time()
        info.started, info.attempted = info.started or now, now
        info.worker = f"{socket.gethostname()}:{os.getpid()}"
        run._meta.headers[HEADER] = dump(info)  # Stored with the outcome.
        self._task = task = results.as_enqueued(task, info)
        arguments = results.as_passed(signature, json.loads(readable(run._payload)), info)
        self._result = result_of(task, run.id, State.RUNNING, info, arguments, run._meta)
        # Robustly, or a receiver's mistake would be charged to the task, and could repeat it.
        signals.task_started.send_robust(sender, task_result=self._result)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = [base.TaskContext(task_result=self._result)] if self._task.takes_context else []
        return self._task.func(*context, *args, **kwargs)

    def succeeded(self, value: Any) -> Any:
        if reason := unrun(value):  # The worker makes the job dead, so it must not signal success.
            self._fail("duly.JobFailed", reason)
            return value
        # The work is done. As for any job, the worker logs a result that it can't keep.
        with suppress(TypeError, ValueError):
            value = plain_json(value)
        self._finish("SUCCESSFUL", _return_value=value)
        return value

    def failed(self, error: Exception) -> None:
        if is_only(error, Snooze) or self._retry._delay(self._run.attempt, error) is not None:
            return
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        self._fail(path, "".join(traceback.format_exception(error)))

    def _fail(self, path: str, lines: str) -> None:
        self._result.errors.append(base.TaskError(exception_class_path=path, traceback=lines))
        self._finish("FAILED")

    def _finish(self, status: str, **more: object) -> None:
        ended = results.to_datetime(time.time())
        set_frozen(self._result, status=base.TaskResultStatus[status], finished_at=ended, **more)
        signals.task_finished.send_robust(self._sender, task_result=self._result)
