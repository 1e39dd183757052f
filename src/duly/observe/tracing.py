"""OpenTelemetry spans, by its conventions for messaging."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from duly.client.extensions import Immediate, Outgoing
from duly.client.run import Run
from duly.model.errors import needs_extra
from duly.model.retry import RetryIn, Snooze, is_only
from duly.model.steps import is_suspension

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider


class Tracing(Immediate):
    """A span for each enqueue, and one for each run that links to it."""

    def __init__(self, tracer_provider: "TracerProvider | None" = None) -> None:
        with needs_extra("otel", "duly.Tracing"):
            from opentelemetry import context, propagate, trace
        self._trace = trace
        self._tracer = trace.get_tracer("duly", tracer_provider=tracer_provider)
        self._context = context
        self._propagate = propagate  # It finds the global propagator at each call.

    @contextmanager
    def enqueue(self, outgoing: Outgoing, /) -> Iterator[None]:
        # It is never made current, or each job of a batch would be the child of the one before.
        span = self._tracer.start_span(
            f"send {outgoing.queue}",
            kind=self._trace.SpanKind.PRODUCER,
            attributes=_attributes("send", outgoing),
        )
        self._propagate.inject(outgoing.headers, self._trace.set_span_in_context(span))
        with self._finishing(span):
            yield

    @contextmanager
    def run(self, run: Run, /) -> Iterator[None]:
        trace = self._trace
        parent = trace.get_current_span()
        sent = self._propagate.extract(run.headers, trace.set_span_in_context(trace.INVALID_SPAN))
        sender = trace.get_current_span(sent).get_span_context()
        span = self._tracer.start_span(
            f"process {run.queue}",
            trace.set_span_in_context(parent, sent),  # The sender's baggage, but not its span.
            kind=trace.SpanKind.CONSUMER,
            attributes=_attributes("process", run) | {"duly.attempt": run.attempt},
            links=[trace.Link(sender)] if sender.is_valid else [],
        )
        token = self._context.attach(trace.set_span_in_context(span, sent))
        try:
            with self._finishing(span, may_retry=not run.is_last_attempt):
                yield
        finally:
            self._context.detach(token)

    @contextmanager
    def _finishing(self, span: "Span", may_retry: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Its message stays out, since it may quote a secret.
            if is_suspension(error):
                span.set_attribute("duly.suspended", True)
            elif not (is_only(error, Snooze) or (may_retry and is_only(error, RetryIn, Snooze))):
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(self._trace.StatusCode.ERROR)
            raise
        finally:
            span.end()


def _attributes(operation: str, job: Outgoing | Run) -> dict[str, str | int]:
    return {
        "messaging.system": "duly",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": job.queue,
        "messaging.message.id": job.id,
        "duly.job": job.job,
    }
