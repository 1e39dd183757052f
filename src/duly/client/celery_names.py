"""Errors for the methods of Celery's tasks and results, which a port tends to leave behind."""

_ENQUEUE = "Use enqueue(...)"
_PREPARE = "Use prepare(...), and add that to an app.workflow() or give it to app.enqueue_many"
_STATE = "Use state()"

OF_A_JOB = {
    "delay": _ENQUEUE,
    "delay_on_commit": _ENQUEUE,
    "apply_async": "Use with_options(...).enqueue(...)",
    "apply_async_on_commit": "Use with_options(...).enqueue(...)",
    "s": _PREPARE,
    "si": _PREPARE,
    "signature": _PREPARE,
    "apply": "Call it as a function, or in a test use jobs.run(job.prepare(...))",
    "retry": "Raise duly.RetryIn(delay) in the job",
    "request": "Use duly.current() in the job",
    "update_state": "Use duly.current().progress(...) in the job",
}
OF_A_HANDLE = {
    "get": "Use result()",
    "ready": _STATE,
    "successful": _STATE,
    "failed": _STATE,
    "status": _STATE,
    "info": "Use progress()",
    "revoke": "Use cancel()",
    "task_id": "Use id",
}


def missing(owner: object, name: str, advice: dict[str, str]) -> AttributeError:
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    if name in advice:
        return AttributeError(f"{message}, which is Celery's. {advice[name]}.")
    return AttributeError(message, name=name, obj=owner)
