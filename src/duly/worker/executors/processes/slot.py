"""A process slot's life: call the start hooks, run the jobs that its child sends, and exit.

It is either forked by the fork server, or run as a module, and then it imports the app itself.
"""

import atexit
import inspect
import math
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec
import psutil

from duly.client.core import Core
from duly.client.loading import load_app
from duly.features.batches.lanes import is_batch
from duly.model.errors import Error, SoftTimeout, Timeout
from duly.model.jobs import meta_of
from duly.model.units import spell
from duly.runtime import logs, loops
from duly.runtime.periodic import PeriodicTask
from duly.runtime.run import Awaited, running
from duly.worker import problems, process_setup, store_rpc
from duly.worker.executors import event_loop
from duly.worker.executors.base import Caller
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.processes import outcomes
from duly.worker.executors.processes.messages import (
    LOOK_AT_TABLE,
    Began,
    Ran,
    Ready,
    RunJob,
    SlotSettings,
    Update,
    decode,
)
from duly.worker.executors.start_up import StartUpContext, call_hook, run_start_hooks
from duly.worker.executors.task import Task, new_task, timeout_of
from duly.worker.messages import Channel
from duly.worker.other_processes import descendants_of, kill_each
from duly.worker.running_jobs import Place, RunningJobs

if TYPE_CHECKING:
    import asyncio

_UPDATE_DELAY = 0.1


class Overdue(BaseException):
    """Raised in a job that is still running after its `Timeout`, which `except OSError` catches."""


class Cancelled(BaseException):
    """Raised in a plain job at a forced cancel, so that it unwinds before its process is killed."""


class Slot:
    def __init__(self, core: Core, settings: SlotSettings, channel: Channel) -> None:
        self._core = core
        self._channel = channel
        self._table = RunningJobs(settings.table_file, settings.plan.concurrency)
        self._caller = Caller(core.middleware, self._table, Place.PROCESS)
        self._task: Task | None = None
        self._was_interrupted = False  # Its last job was, by a time-out or a forced cancel.
        self._soft_deadline = math.inf
        self._was_softly_interrupted = False
        self._subprocesses: list[psutil.Process] = []  # Those that it had when it was interrupted.
        self._pid = os.getpid()
        store_rpc.job_source(
            core.store, settings.owner, settings.plan.has_brokers, settings.rpc_socket
        )

    def serve(self) -> bool:
        """Says whether to wait for the threads that jobs left. After a time-out they may hang."""
        with loops.lent(lambda: self._loop):
            return self._serve()

    def _serve(self) -> bool:
        running.on_other_thread_waiting = self._note_waiting
        running.is_draining = self._table.is_draining
        # The child learns of this process's death from the socket, so no fork may keep it open.
        os.register_at_fork(after_in_child=self._channel.close)
        process_setup.survive_signals()
        try:
            start_up = run_start_hooks(self._core.hooks["worker_start"], self._wait)
        except Error as error:
            self._channel.send(Ready(str(error)))
            return True
        start_up.copy().run(problems.start, self._core, is_process_slot=True)
        self._channel.send(Ready())
        for request in self._channel:
            if not isinstance(request, RunJob):
                break
            self._channel.send(ran := self._run(request, start_up))
            if ran.raised:  # The next job may crash this process.
                problems.flush(self._core)
        context = start_up.copy()
        for hook in self._core.hooks["worker_stop"]:
            context.run(call_hook, "worker_stop", partial(self._call, hook))
        problems.flush(self._core)  # A fork has no exit functions.
        return not (self._was_interrupted or self._was_softly_interrupted)

    def _run(self, request: RunJob, start_up: StartUpContext) -> Ran:
        job = request.job
        if not (definition := self._core.definitions.get(job.name)):
            mismatch = "the code on disk has changed, and no longer has this job"
            return Ran(0, 0, decode_error=("mismatch", mismatch))
        kind = BatchTask if definition.batch and is_batch(job) else new_task
        task = kind(self._core, job, meta_of(job), definition)
        task.slot, task.control.on_change = request.slot, self._send_update_soon
        if "started" in request.hooks:
            task.control.on_start = lambda jobs: self._channel.send(Began(jobs))
        if signal.getsignal(LOOK_AT_TABLE) != self._look_at_table:  # A job may have taken it.
            signal.signal(LOOK_AT_TABLE, self._look_at_table)
        self._was_interrupted = self._was_softly_interrupted = False
        self._soft_deadline = time.monotonic() + (task.definition.soft_timeout or math.inf)
        self._table.set_soft_deadline(task.slot, self._soft_deadline)
        try:
            self._task = task
            task.control.stop = self._table.must_stop(task.slot)
            self._call_job(task, start_up.copy())
            self._task = None
        except (Timeout, SoftTimeout, Overdue, Cancelled) as error:  # Just as the job ended.
            task.error, self._task = error, None
            self._caller.report(task)
        self._task = None
        if os.getpid() != self._pid:  # The job forked, and this is its copy.
            os._exit(0)
        signal.setitimer(signal.ITIMER_REAL, 0)  # Or its alarm would go off in the next job.
        kill_each(self._subprocesses)
        ran = outcomes.pack(task, request.hooks)
        ran.was_interrupted = self._was_interrupted or self._was_softly_interrupted
        return ran

    def _call_job(self, task: Task, context: Context) -> None:
        if task.definition.is_async:
            self._wait(self._caller.arun(task), context)
        else:
            context.run(self._caller.run, task, self._call)

    def _look_at_table(self, *_: object) -> None:
        if not (task := self._task):
            return
        control = task.control
        control.stop = self._table.must_stop(task.slot)
        has_timed_out = not control.stop and control.time_left() <= 0
        is_forced = control.stop and self._table.is_forced(task.slot)
        if not (has_timed_out or is_forced):
            self._check_soft_timeout(task)
        if not (control.stop or has_timed_out):
            return
        is_repeated = self._was_interrupted
        if has_timed_out and not (task.finished or is_repeated):
            self._was_interrupted = True
            self._note_subprocesses()
        if task.coroutine and not task.coroutine.done():
            import asyncio

            # Cancelling reaches it only at an `await`, and one that is in a step may be blocked.
            if not (has_timed_out and asyncio.current_task(self._loop)):
                self._loop.call_soon_threadsafe(event_loop.cancel, task)
                return
        if has_timed_out and not task.finished:
            control.saw_stop = True
            raise Overdue if is_repeated else timeout_of(task.definition)
        # Only once, since both its child and the supervisor signal it.
        if is_forced and not (task.finished or is_repeated):
            self._was_interrupted = control.saw_stop = True
            self._note_subprocesses()
            raise Cancelled("The job was cancelled by force.")

    def _check_soft_timeout(self, task: Task) -> None:
        if time.monotonic() < self._soft_deadline or task.finished or self._was_softly_interrupted:
            return
        self._was_softly_interrupted = True
        self._note_subprocesses()
        limit = spell(task.definition.soft_timeout or 0)
        raise SoftTimeout(f"The job ran for over its soft_timeout of {limit}.")

    def _note_subprocesses(self) -> None:
        """As it unwinds, `subprocess.run` kills its program, whose own could then not be found."""
        self._subprocesses += descendants_of(self._pid)

    def _note_waiting(self, awaited: Awaited | None) -> None:
        if task := self._task:
            task.control.note_waiting(awaited)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result if result is None or not inspect.isawaitable(result) else self._wait(result)

    def _wait(self, awaitable: Awaitable[Any], context: Context | None = None) -> Any:
        coroutine = self._loop.create_task(event_loop.awaited(awaitable), context=context)
        if self._task:
            self._task.coroutine = coroutine
        return self._loop.run_until_complete(coroutine)

    @cached_property
    def _loop(self) -> "asyncio.AbstractEventLoop":
        """It lasts as long as the process, since what a start hook opens may be bound to it."""
        import asyncio

        return asyncio.new_event_loop()

    @cached_property
    def _updates(self) -> PeriodicTask:
        """Its thread starts only if a job needs it, as some libraries want a process with none."""
        return PeriodicTask("progress", self._send_update, math.inf).start(math.inf)

    def _send_update_soon(self) -> None:
        self._updates.hurry(_UPDATE_DELAY)

    def _send_update(self) -> None:
        if task := self._task:
            control = task.control
            self._channel.send(
                Update(task.job.id, control.progress, control.awaited, control.deferred)
            )


def main() -> None:
    settings = msgspec.json.decode(sys.argv[1], type=SlotSettings)
    channel_socket, lifeline = map(int, sys.argv[2:])
    for descriptor in (channel_socket, lifeline, settings.table_file, settings.rpc_socket):
        os.set_inheritable(descriptor, False)
    process_setup.die_with_parent(lifeline)
    process_setup.survive_signals()
    process_setup.prepare_for_jobs()
    channel = Channel(channel_socket, decode)
    try:
        core = load_app(settings.app)
    except Error as error:
        channel.send(Ready(str(error)))
        return
    logs.set_up(settings.log_level)
    if not Slot(core, settings, channel).serve():
        atexit._run_exitfuncs()
        os._exit(0)


if __name__ == "__main__":
    main()
