"""The back end for Django's Tasks API. Each task is a job, named by its module path."""

import inspect
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone
from msgspec.structs import replace

from duly.client.extensions import Immediate, Outgoing
from duly.client.job import Enqueuer, Job
from duly.client.origins import enqueued_by
from duly.client.queues import queue_for_job
from duly.interop.django import app
from duly.interop.django.results import HEADER, TaskInfo, result_of, stored_result
from duly.interop.django.task_runner import function_for, plain_json
from duly.interop.django.tasks_api import (
    BaseTaskBackend,
    InvalidTask,
    TaskResultDoesNotExist,
    signals,
)
from duly.model.definition import Options
from duly.model.errors import InvalidJob
from duly.model.jobs import Metadata, Origin, State, storable
from duly.model.retry import Retry
from duly.runtime.operations import Operation
from duly.stores.records import dump

_OPTIONS = ("within", "keep", "retry", "timeout")
# Django makes a back end for each thread, so what they know is kept here.
_declared: dict[str, tuple[Any, Job[..., Any, Any]]] = {}
_info: ContextVar[TaskInfo | None] = ContextVar("duly.django.task", default=None)


class _AddTaskInfo(Immediate):
    @contextmanager
    def enqueue(self, outgoing: Outgoing, /) -> Iterator[None]:
        if outgoing.job in _declared and (info := _info.get()):
            outgoing.headers[HEADER] = dump(info)
        yield


app.use(_AddTaskInfo())


class Backend(BaseTaskBackend):  # type: ignore[misc]
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, {"QUEUES": [], **params})
        self._setting = f"TASKS[{alias!r}]['OPTIONS']"
        targets = self.options.get("within", {})
        if "on_dead" in self.options:
            raise ImproperlyConfigured(
                f"{self._setting} takes no 'on_dead'. Declare that task as a job instead, "
                "with @app.job(on_dead=...)."
            )
        if self.options.keys() - set(_OPTIONS) or not isinstance(targets, Mapping):
            raise ImproperlyConfigured(
                f"{self._setting} takes {', '.join(_OPTIONS)}. 'within' says how soon each "
                "queue's tasks must start, like {'within': {'default': '5m'}}."
            )
        if apps.apps_ready and not apps.is_installed("duly.interop.django"):
            raise ImproperlyConfigured(
                "No worker could find your tasks. Add 'duly.interop.django' to INSTALLED_APPS."
            )
        self._for_jobs = {"keep": "1d", "retry": Retry(), **self.options}
        self._for_jobs.pop("within", None)
        try:
            self._queues = {name: _declare(within) for name, within in targets.items()}
        except InvalidJob as error:
            raise ImproperlyConfigured(f"{self._setting} can't be used. {error}") from None

    def validate_task(self, task: Any) -> None:
        """Django calls this as it makes each task, which is how a worker learns of them all."""
        super().validate_task(task)
        self._job_for(task)

    def _job_for(self, task: Any) -> Job[..., Any, Any]:
        name, queue = task.module_path, self._queue_of(task)
        if name in _declared and _declared[name][0].func is not task.func:  # It was reloaded.
            del _declared[name], app._core.definitions[name]
        if name not in _declared:
            function = function_for(task, self._for_jobs["retry"], type(self))
            _declared[name] = task, app.job(queue=queue, name=name, **self._for_jobs)(function)
        return _declared[name][1]

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = plain_json(args), plain_json(kwargs)
        with self._enqueuer(task, args) as (job, info):
            handle = job.enqueue(*args, **kwargs)
        result = result_of(task, handle.id, State.READY, info, (args, kwargs), Metadata())
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = plain_json(args), plain_json(kwargs)
        with self._enqueuer(task, args) as (job, info):
            handle = await job.aenqueue(*args, **kwargs)
        result = result_of(task, handle.id, State.READY, info, (args, kwargs), Metadata())
        await sync_to_async(signals.task_enqueued.send)(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        return app._core.run(self._result(result_id))

    async def aget_result(self, result_id: str) -> Any:
        return await app._core.arun(self._result(result_id))

    @contextmanager
    def _enqueuer(
        self, task: Any, args: Sequence[Any]
    ) -> Iterator[tuple[Enqueuer[..., Any], TaskInfo]]:
        self.validate_task(task)
        definition = replace(self._job_for(task)._definition, queue=self._queue_of(task))
        at = task.run_after
        if at and timezone.is_naive(at):
            at = timezone.make_aware(at, timezone.get_default_timezone())
        # Django's run to 100 and Duly's to 10. Rounded outwards, so that 1 still beats 0.
        priority = int(math.copysign(math.ceil(abs(task.priority) / 10), task.priority))
        job: Enqueuer[..., Any] = Enqueuer(app._core, definition, Options())
        using = {key: getattr(task, key) for key in ("priority", "queue_name", "backend")}
        info = TaskInfo(time.time(), len(args), plain_json(using), task.run_after)
        token = _info.set(info)
        try:
            with enqueued_by(Origin("django")):
                yield job.with_options(at=at, priority=priority), info
        finally:
            _info.reset(token)

    def _result(self, result_id: str) -> Operation[Any]:
        stored = yield from app._core.find(storable(str(result_id), 100))
        if stored is None or stored.name not in _declared:
            raise TaskResultDoesNotExist(
                f"There is no task {result_id!r:.100}. A result is there from the commit of its "
                f"transaction, and stays for the 'keep' in {self._setting}."
            )
        task, job = _declared[stored.name]
        return stored_result(task, inspect.signature(job._definition.function), stored)

    def _queue_of(self, task: Any) -> str:
        name = str(task.queue_name)
        if name in self._queues:
            return self._queues[name]
        if name in app._core.catalog.queues:
            return name
        raise InvalidTask(
            f"The queue {name!r} of {task.module_path} has no target. Say how soon its tasks "
            f"must start: put 'within': {{{name!r}: '5m'}} in {self._setting}."
        )


def _declare(within: Any) -> str:
    name = queue_for_job(app._core.catalog, "A queue", within, None)
    app._core.place(name, None)
    return name
