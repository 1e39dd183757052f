"""Calling the app's hooks. Those about jobs run one at a time, off the dispatcher's thread."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from queue import Queue
from typing import Any

from duly.client.extensions import Event
from duly.model.jobs import StoredJob, meta_of
from duly.runtime import logs
from duly.runtime.periodic import PeriodicTask
from duly.worker.executors.event_loop import call
from duly.worker.executors.start_up import StartUpContext, call_hook

_MOST_BEHIND = 1000


class Hooks:
    def __init__(
        self, hooks: Mapping[str, list[Callable[..., Any]]], start_up: StartUpContext
    ) -> None:
        self.kinds = {kind for kind in ("done", "retry", "dead") if hooks.get(kind)}
        self._hooks = hooks
        self._start_up = start_up
        self._events: Queue[tuple[Event, StoredJob]] = Queue()
        self._were_backed_up = False
        self._task = PeriodicTask("hooks", self._next_event, math.inf)
        if self.kinds:
            self._task.start(math.inf)

    def are_backed_up(self) -> bool:
        """Claims wait for them while this lasts, so that events can't fill the memory."""
        behind = self._events.unfinished_tasks
        if behind > _MOST_BEHIND and not self._were_backed_up:
            logs.warning("claims wait for hooks that are behind", hook=self._task.name)
        # It is said again only after they have nearly caught up.
        self._were_backed_up = behind > (
            _MOST_BEHIND / 10 if self._were_backed_up else _MOST_BEHIND
        )
        return behind > _MOST_BEHIND

    def add(self, event: Event, job: StoredJob) -> None:
        self._events.put((event, job))
        self._task.hurry()

    def join(self) -> None:
        self._events.join()

    def call(self, moment: str, *event: Event, job: StoredJob | None = None) -> None:
        payload, headers = (job.payload, meta_of(job).headers) if job else (b"", {})
        context = self._start_up.copy()
        for hook in self._hooks.get(moment, ()):
            self._task.name = f"{moment} hook {getattr(hook, '__qualname__', type(hook).__name__)}"
            context.run(call_hook, moment, partial(call, hook, *event), payload, headers)

    def _next_event(self) -> float:
        if self._events.empty():
            return math.inf
        event, job = self._events.get()
        try:
            self.call(event.kind, event, job=job)
        finally:
            self._events.task_done()
        return 0
