import asyncio
from contextvars import Context

import pytest

from duly.model.jobs import meta_of
from duly.runtime.run import current_run


class Runner:
    """Runs a desk's jobs as an executor would, with a current run."""

    def __init__(self, desk):
        self.desk = desk

    def execute(self, task):
        def call():
            current_run.set(task.run)
            result = task.definition.function(*task.arguments[0], **task.arguments[1])
            return asyncio.run(result) if task.definition.is_async else result

        try:
            task.returned(Context().run(call))
        except BaseException as error:
            task.unwound(error)

    def settle(self, *tasks):
        for task in tasks:
            self.desk.cycle.finish(task, self.desk.clock())
        outcomes = self.desk.settle()
        while self.desk.cycle.buffer.unsent:
            outcomes += self.desk.settle()
        return [outcome.kind for outcome in outcomes]

    def once(self, after=0, slots=100):
        """Runs the jobs that can start now, and returns the kinds of their outcomes."""
        tasks = self.desk.claim(slots, after) or self.desk.claim(slots)
        for task in tasks:
            self.execute(task)
        return self.settle(*tasks)

    def drain(self, after=0, slots=100):
        kinds = self.once(after, slots)
        while more := self.once(0, slots):
            kinds += more
        return kinds

    def crash_in(self):
        """Runs the next job, and dies before its outcome is stored."""
        [task] = self.desk.claim(1)
        self.execute(task)
        self.desk.crash()

    def error_of(self, handle):
        return meta_of(self.desk.store.job(handle.id)).error


@pytest.fixture
def runner(desk):
    return Runner(desk)


@pytest.fixture
def calls():
    return []
