"""Passing a schedule's jobs through an app's middleware and hooks, as any enqueue is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from duly.client import events
from duly.client.arguments import StoredArguments
from duly.client.core import Core
from duly.client.enqueue import around_outgoing
from duly.client.extensions import Outgoing
from duly.client.middleware import wraps_enqueues
from duly.features.cron.enqueuing import Enqueuing
from duly.features.cron.schedules import Schedule, arguments_of
from duly.features.entries import Entry
from duly.model.changes import Insert


class AppEnqueuing(Enqueuing):
    def __init__(self, core: Core, *, has_caller: bool = False) -> None:
        """Without a caller it is on Duly's own thread, which no hook may hold up."""
        self._core = core
        self._has_caller = has_caller

    def has_middleware(self) -> bool:
        return any(map(wraps_enqueues, self._core.middleware))

    @contextmanager
    def around(self, schedule: Schedule, entries: Sequence[Entry]) -> Iterator[None]:
        if not self.has_middleware():
            yield
            return
        args, kwargs = arguments_of(schedule.cron)
        if schedule.record is not None:
            job = self._core.definitions.get(schedule.job)
            kwargs = StoredArguments(job, schedule.payload).load()
        inserts, headers = [entry.insert for entry in entries], schedule.options.headers
        jobs = [Outgoing(it.id, it.name, it.queue, args, kwargs, dict(headers)) for it in inserts]
        try:
            with around_outgoing(self._core, jobs, entries):
                yield
        finally:  # Or a database connection that broke would refuse every later tick.
            for clean_up in () if self._has_caller else self._core.after_hooks:
                clean_up()

    def stored(self, inserts: Sequence[Insert]) -> None:
        tell = events.fire if self._has_caller else events.post
        tell(self._core, events.enqueued(self._core, inserts))
