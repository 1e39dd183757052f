"""Background jobs that start on time. These are the public names; everything else is private."""

from duly.client.app import App
from duly.client.batch import Batch
from duly.client.enqueue import Call
from duly.client.extensions import Alert, Event, Middleware, Outgoing
from duly.client.handle import Handle
from duly.client.job import Job
from duly.client.run import Run, current
from duly.client.workflow import Failed, Workflow, WorkflowHandle
from duly.features.on_dead import DeadJob
from duly.interop.systems import Celery, Sidekiq
from duly.model.controls import Concurrency, Debounce, Rate, Unique
from duly.model.cron import Cron, Every
from duly.model.errors import (
    Error,
    InvalidArguments,
    InvalidJob,
    JobEnded,
    JobFailed,
    SoftTimeout,
    Timeout,
    Unavailable,
)
from duly.model.jobs import Progress, State
from duly.model.policies import Deadline, Depth, Fixed, Latency
from duly.model.retry import Abort, Retry, RetryIn, Snooze
from duly.model.steps import InvalidStep
from duly.observe.alerts.channels import PagerDuty, Slack, Webhook
from duly.observe.sentry import Sentry
from duly.observe.tracing import Tracing
from duly.runtime.log_context import log_context
from duly.web import dashboard

__all__ = [
    "Abort",
    "Alert",
    "App",
    "Batch",
    "Call",
    "Celery",
    "Concurrency",
    "Cron",
    "DeadJob",
    "Deadline",
    "Debounce",
    "Depth",
    "Error",
    "Event",
    "Every",
    "Failed",
    "Fixed",
    "Handle",
    "InvalidArguments",
    "InvalidJob",
    "InvalidStep",
    "Job",
    "JobEnded",
    "JobFailed",
    "Latency",
    "Middleware",
    "Outgoing",
    "PagerDuty",
    "Progress",
    "Rate",
    "Retry",
    "RetryIn",
    "Run",
    "Sentry",
    "Sidekiq",
    "Slack",
    "Snooze",
    "SoftTimeout",
    "State",
    "Timeout",
    "Tracing",
    "Unavailable",
    "Unique",
    "Webhook",
    "Workflow",
    "WorkflowHandle",
    "current",
    "dashboard",
    "log_context",
]
