"""One run's scope. Every event that is captured in it is tagged and masked, whoever captures it."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import sentry_sdk
from sentry_sdk.scope import use_isolation_scope, use_scope
from sentry_sdk.utils import event_from_exception

from duly.client.error_tracker import Problem
from duly.client.run import Run
from duly.model.retry import RetryIn, Snooze, is_only
from duly.model.secrets.saved import known_secrets
from duly.model.steps import is_suspension
from duly.observe.sentry.masking import IS_VERSION_2, Event, mask, shown_arguments
from duly.runtime.log_masking import secrets_with_hook

Scopes = tuple[sentry_sdk.Scope, sentry_sdk.Scope]  # The isolation scope, and the current one.
_MECHANISM = {"type": "duly", "handled": False}


def fork(scopes: Scopes | None = None) -> Scopes:
    isolation, current = scopes or (
        sentry_sdk.get_isolation_scope(),
        sentry_sdk.get_current_scope(),
    )
    forks = isolation.fork(), current.fork()
    for scope in forks:
        scope.clear_breadcrumbs()
    return forks


@contextmanager
def using(scopes: Scopes) -> Iterator[None]:
    with use_isolation_scope(scopes[0]), use_scope(scopes[1]):
        yield


class JobScope:
    def __init__(
        self,
        base: Scopes | None,
        job: Run | Problem,
        payload: bytes,
        delay: Callable[[BaseException], float | None] = lambda _: None,
    ) -> None:
        """`delay` says when the job would be retried, if an exception were to end this run."""
        self._scopes = isolation, current = fork(base)
        self._events = _JobEvents(job, payload, delay)
        isolation.add_event_processor(self._events.process)  # type: ignore[arg-type]
        for scope in isolation, current:
            scope.set_new_propagation_context()  # Or all of a process's jobs would be one trace.

    def entered(self) -> AbstractContextManager[None]:
        return using(self._scopes)

    def report(self, problem: Problem) -> None:
        error = problem.exception
        with self.entered():
            event, hint = self._event_for(problem)
            if problem.cause == "error" and error is not None:
                if self._events.has_sent(error):  # The job logged it, say, and raised it again.
                    return
                # The SDK marks what it has sent, but another job may fail of the same object.
                vars(error).pop("_handled_by_sentry", None)
            else:
                event["fingerprint"] = ["duly", problem.job, problem.cause]
            event["tags"] = _verdict(problem.cause, problem.will_retry)
            sentry_sdk.capture_event(event, hint)  # type: ignore[arg-type]

    def _event_for(self, problem: Problem) -> tuple[Event, dict[str, Any]]:
        if problem.exception is not None:
            return _from_exception(problem.exception, _MECHANISM)
        title = f"{problem.job}: {problem.cause}"
        no_stack: Event = {"threads": {"values": []}}  # This thread's says nothing about the job.
        return {"level": "error", "message": f"{title}\n{problem.summary}"} | no_stack, {}


class _JobEvents:
    def __init__(
        self, job: Run | Problem, payload: bytes, delay: Callable[[BaseException], float | None]
    ) -> None:
        self._tags = {
            "duly.job": job.job,
            "duly.id": job.id,
            "duly.queue": job.queue,
            "duly.attempt": str(job.attempt),
        }
        self._payload, self._headers, self._delay = payload, job.headers, delay
        # Weak, since the tracker keeps this scope for as long as the control lives.
        control = job.run if isinstance(job, Problem) else job._control
        self._control = control and weakref.ref(control)
        self._sent = deque[BaseException](maxlen=20)

    def has_sent(self, error: BaseException) -> bool:
        if any(it is error for it in self._sent):
            return True
        return isinstance(error, BaseExceptionGroup) and all(map(self.has_sent, error.exceptions))

    def process(self, event: Event, hint: dict[str, Any]) -> Event | None:
        tags = event.setdefault("tags", {})
        if (error := _exception_of(event, hint)) is not None:
            if "duly.cause" not in tags:
                will_retry = self._delay(error) is not None
                if self.has_sent(error) or _is_no_error(error, will_retry):
                    return None
                tags |= _verdict("error", will_retry)
            self._sent.append(error)
        learnt = control.learnt if self._control and (control := self._control()) else None
        secrets = secrets_with_hook(known_secrets(self._payload, self._headers, learnt))
        event.setdefault("contexts", {})["job"] = {
            "arguments": shown_arguments(self._payload, secrets),
            "headers": dict(self._headers),
        }
        mask(event, secrets)
        event["tags"] = event.get("tags", {}) | self._tags
        event["transaction"] = event.get("transaction") or self._tags["duly.job"]
        return event


def _verdict(cause: str, will_retry: bool) -> dict[str, str]:
    return {"duly.cause": cause, "duly.will_retry": str(will_retry).lower()}


def _is_no_error(error: BaseException, will_retry: bool) -> bool:
    if is_only(error, Snooze) or is_suspension(error):
        return True
    return is_only(error, RetryIn, Snooze) and will_retry


def _exception_of(event: Event, hint: dict[str, Any]) -> BaseException | None:
    if info := hint.get("exc_info"):
        return cast(BaseException | None, info[1])
    # A log record loses its exception if that quotes a secret. It is still being handled, though.
    record, error = hint.get("log_record"), sys.exception()
    if record and error is not None and type(error).__name__ in (record.exc_text or ""):
        event["exception"] = _from_exception(error, {"type": "logging"})[0]["exception"]
        return error
    return None


def _from_exception(error: BaseException, mechanism: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {"client_options": sentry_sdk.get_client().options} if IS_VERSION_2 else {}
    return event_from_exception(error, mechanism=mechanism, **options)
