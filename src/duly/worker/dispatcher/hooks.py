"""Calling the app's hooks. Those about jobs run one at a time, off the dispatcher's thread."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from queue import Queue
from typing import get_args

from duly.client.core import Core
from duly.client.events import secrets_of, started
from duly.client.extensions import Event, JobMoment
from duly.model.definition import Definition
from duly.model.jobs import StoredJob
from duly.runtime import logs
from duly.runtime.periodic import PeriodicTask
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.event_loop import wait
from duly.worker.executors.start_up import StartUpContext, call_hook
from duly.worker.executors.task import Task

_MOST_BEHIND = 1000


class Hooks:
    def __init__(self, core: Core, start_up: StartUpContext) -> None:
        self.kinds = {kind for kind in get_args(JobMoment) if core.hooks.get(kind)}
        self._core = core
        self._start_up = start_up
        self._events: Queue[Event] = Queue()
        self._were_backed_up = False
        self._task = PeriodicTask("hooks", self._next_event, math.inf)
        if self.kinds:
            self._task.start(math.inf)

    def backlog(self) -> int:
        return self._events.unfinished_tasks

    def are_backed_up(self) -> bool:
        """Claims wait for them while this lasts, so that events can't fill the memory."""
        behind = self.backlog()
        if behind > _MOST_BEHIND and not self._were_backed_up:
            logs.warning("claims wait for hooks that are behind", hook=self._task.name)
        # It is said again only after they have nearly caught up.
        self._were_backed_up = behind > (
            _MOST_BEHIND / 10 if self._were_backed_up else _MOST_BEHIND
        )
        return behind > _MOST_BEHIND

    def watch(self, tasks: list[Task]) -> None:
        """Only its executor knows whether a task will be called, and with which items."""
        for task in tasks if "started" in self.kinds else ():
            task.control.on_start = partial(self._started, task.definition)

    def _started(self, definition: Definition, jobs: Sequence[StoredJob]) -> None:
        for event in started(definition, jobs):
            self.add(event)

    def settled(self, outcome: Outcome) -> None:
        for event in outcome.events(self._core):
            self.add(event)

    def add(self, event: Event) -> None:
        self._events.put(event)
        self._task.hurry()

    def join(self) -> None:
        self._events.join()

    def call(self, moment: str, *event: Event) -> None:
        secrets = partial(secrets_of, event[0]) if event else tuple[str, ...]
        context = self._start_up.copy()
        for hook in self._core.hooks.get(moment, ()):
            self._task.name = f"{moment} hook {getattr(hook, '__qualname__', type(hook).__name__)}"
            context.run(call_hook, moment, partial(_call, hook, *event), secrets)

    def _next_event(self) -> float:
        if self._events.empty():
            return math.inf
        event = self._events.get()
        try:
            self.call(event.kind, event)
            for clean_up in self._core.after_hooks:
                clean_up()
        finally:
            self._events.task_done()
        return 0


def _call(hook: Callable[..., object], *events: Event) -> None:
    if inspect.isawaitable(result := hook(*events)):
        for event in events:
            event._arguments.load()
        wait(result)
