"""History in words, which a handle, the command line and the dashboard all use."""

from duly.model.history import Record
from duly.model.ids import is_broker_id
from duly.model.jobs import Origin
from duly.model.units import spell

_ORIGINS = {
    "job": "the job {name}",
    "parent": "its parent, the job {name}",
    "schedule": "the schedule {name}",
    "run now": "a person, who ran the schedule {name} early",
    "workflow": "a workflow",
    "command": "a person, with `duly enqueue`",
    "death": "the death of {name}",
    "django": "Django's task API",
    "celery": "a Celery message for {name}",
    "sidekiq": "a Sidekiq message for {name}",
}


def enqueuer(origin: Origin | None) -> str:
    """What follows "Enqueued by"."""
    if origin is None:
        return "the application"
    return _ORIGINS.get(origin.kind, "{kind} {name}").format(kind=origin.kind, name=origin.name)


def why_no_result(record: Record) -> str:
    """For a done job of which only the record is left."""
    extras = record.extras
    if extras.result_error:
        return f"its result was not kept: {extras.result_error}"
    if extras.origin and extras.origin.kind == "workflow":
        return "its result has lapsed, with the rest of its workflow"
    if extras.origin and extras.origin.kind == "parent":
        return "its result was for its parent, and is no longer kept"
    if extras.kept:
        return f"its result has lapsed: keep= kept it for {spell(extras.kept / 1000)}"
    return "its result was not kept, since the job has no keep=. Set one, like keep='1h'"


def why_unknown(job_id: str) -> str:
    """For an id that neither the store nor its history has."""
    on_broker = "it is still on its broker, " if is_broker_id(job_id) else ""
    return f"{on_broker}it never existed, or it ended and history does not have it"
