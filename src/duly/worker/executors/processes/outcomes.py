"""Carrying what happened to a task from its process slot back to the dispatcher's copy."""

import pickle
from collections.abc import Collection
from typing import Any

from duly.model.codec import SerializationError
from duly.model.errors import Corrupt, JobFailed
from duly.model.jobs import storable
from duly.runtime import log_capture, logs
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.processes.messages import Ran
from duly.worker.executors.task import Task

_LONGEST = 100_000  # The dispatcher masks and then cuts these further.


def pack(task: Task, hooks: Collection[str]) -> Ran:
    ran = Ran(task.started, task.finished, task.control.saw_stop)
    ran.limit_lane, ran.unrun_reason = task.limit_lane, task.unrun_reason
    ran.encoded_result, ran.plain_result = task.encoded_result, task.plain_result
    task.end_steps()
    ran.deferred, ran.report = task.control.deferred, task.report
    if task.control.learnt:
        ran.learnt = [*task.control.learnt()]
    if isinstance(task, BatchTask):
        ran.contents = task.contents
    if error := task.decode_error:
        text = storable(str(error), _LONGEST)
        ran.decode_error = ("corrupt" if isinstance(error, Corrupt) else "mismatch", text)
    if task.encode_error:
        ran.encode_error = storable(str(task.encode_error), _LONGEST)
    if task.has_failed or task.unrun_reason or task.encode_error:
        ran.log_lines = log_capture.lines_of(task.run)
    if task.has_failed:
        ran.raised = task.raised
        if "retry" in hooks or "dead" in hooks:
            ran.pickled = _pickle_exception(task.exception, task.run.job)
    elif "done" in hooks and task.result is not None:
        ran.pickled = _pickle(task.result, task.run.job)
    return ran


def unpack(ran: Ran, task: Task) -> None:
    task.started, task.finished, task.control.saw_stop = ran.started, ran.finished, ran.saw_stop
    task.limit_lane, task.unrun_reason = ran.limit_lane, ran.unrun_reason
    task.encoded_result, task.plain_result = ran.encoded_result, ran.plain_result
    task.log_lines = ran.log_lines
    task.control.deferred, task.report = ran.deferred, ran.report
    if ran.learnt:
        task.control.learnt = ran.learnt.copy
    if ran.contents and isinstance(task, BatchTask):
        task.contents = ran.contents
    if ran.decode_error:
        kind, text = ran.decode_error
        task.decode_error = Corrupt(text) if kind == "corrupt" else SerializationError(text)
    if ran.encode_error is not None:
        task.encode_error = SerializationError(ran.encode_error)
    value = _unpickle(ran.pickled, task.run.job) if ran.pickled else None
    if ran.raised:
        task.error = task.exception = JobFailed(ran.raised.summary) if value is None else value
        task.raised = ran.raised
        if ran.pickled:  # A traceback can't be pickled.
            task.error.add_note(f"In its process slot:\n{ran.raised.traceback}")
    else:
        task.result = value


class _WithoutInit:
    """Pickles an exception whose constructor doesn't take its own `args`, as many don't."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def _pickle_exception(error: BaseException, job: str) -> bytes:
    try:
        if str(pickle.loads(data := pickle.dumps(error))) == str(error):
            return data
    except Exception:
        pass  # The other way reports its failure.
    return _pickle(_WithoutInit(error), job)


def _pickle(value: object, job: str) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception as error:  # The app's own types may raise anything.
        _warn(error, job)
        return b""


def _unpickle(data: bytes, job: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        _warn(error, job)
        return None


def _warn(error: Exception, job: str) -> None:
    message = "hooks won't get this job's result or exception: it can't be pickled"
    logs.warning(message, job=job, error=type(error).__name__)
