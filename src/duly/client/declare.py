"""Checking the jobs that an app declares, so that a mistake fails at import, not in production."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypedDict

from msgspec.structs import replace

from duly.client.core import Core
from duly.client.job import Job
from duly.features.on_dead import handler_for
from duly.model.callables import enclosed, entry_point, is_decorated, layers, signature_of
from duly.model.controls import Concurrency, Debounce, Key, Limit, Rate, Unique, argument_names
from duly.model.cron import Cron
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments, InvalidJob
from duly.model.queues import Isolation
from duly.model.retry import Retry
from duly.model.units import Duration, optional_seconds, spell

MOST_LIMITS = 10


class CommonOptions(TypedDict, total=False):
    within: Duration | None
    queue: str | None
    name: str | None
    aliases: Sequence[str]
    timeout: Duration | None
    soft_timeout: Duration | None
    keep: Duration | None
    retry: Retry
    expires: Duration | None
    isolation: Isolation | None
    on_dead: "Job[..., Any, Any] | None"


class JobOptions(CommonOptions, total=False):
    cron: Cron | str | None
    unique: Unique | Key | bool
    debounce: Debounce | None
    limits: Rate | Concurrency | Sequence[Rate | Concurrency]
    fair_by: Key


def default_name(function: Callable[..., Any]) -> str:
    if not hasattr(function, "__name__"):
        raise InvalidJob(
            f"A {type(function).__name__} object has no name for its job to take. "
            "Give it one, like app.job(within='5m', name='shop.export')(...)."
        )
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        # The name that a worker, which imports this module, will know the job by.
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        spec = scope.get("__spec__")
        module = spec.name if spec else PurePath(scope.get("__file__", "main")).stem
    return f"{module}.{function.__name__}"


def check_function(function: Any, injected: Sequence[str]) -> None:
    label = getattr(function, "__qualname__", None) or f"A {type(function).__name__} object"
    if isinstance(function, classmethod):
        raise _is_a_method(label)
    if not callable(function) or isinstance(function, type):
        raise InvalidJob(f"{function!r} is not a function. Put @app.job(...) above a def.")
    first = entry_point(function)
    if inspect.isgeneratorfunction(first) or inspect.isasyncgenfunction(first):
        raise InvalidJob(
            f"{label} is a generator, so calling it would run none of its code. "
            "Remove the yield, or wrap it in a function that consumes it."
        )
    try:
        parameters = signature_of(function).parameters
    except (TypeError, ValueError) as error:
        raise InvalidJob(
            f"The parameters of {label} can't be read: {error}. Call it from a def of your own."
        ) from None
    owner = label.rpartition(".")[0]
    is_in_class = owner and not owner.endswith("<locals>")
    for name, it in [*parameters.items()][:1] if is_in_class else ():
        if name in ("self", "cls") and name not in injected and it.annotation is it.empty:
            raise _is_a_method(label)
    for name in injected:
        _check_injected(function, label, parameters, name)


def _is_a_method(label: str) -> InvalidJob:
    return InvalidJob(
        f"{label} is a method, and a worker has no self or cls to call it with. Make it a "
        "@staticmethod or a function that takes an id, or declare the bound method after the "
        f"class, like app.job(within='5m')(mailer.{label.rpartition('.')[2]})."
    )


def _check_injected(
    function: Any, label: str, parameters: Mapping[str, inspect.Parameter], name: str
) -> None:
    if name in parameters:
        if parameters[name].default is inspect.Parameter.empty and not is_decorated(function):
            raise InvalidJob(
                f"Nothing supplies {name!r} to {label}, though injected= names it. "
                "Put the decorator that does between @app.job(...) and the def."
            )
        return
    # A decorator without `wraps` hides the function's parameters, and one may also drop the name.
    inner = [it for layer in layers(function) for it in (layer, *enclosed(layer))]
    codes = [it.__code__ for it in inner if inspect.isfunction(it)]
    is_open = any(it.kind in (it.VAR_KEYWORD, it.VAR_POSITIONAL) for it in parameters.values())
    if not is_open and not any(name in code.co_varnames for code in codes):
        raise InvalidJob(
            f"{label} has no parameter {name!r}, which injected= names. "
            f"It has {', '.join(parameters) or 'none'}."
        )


def cron_of(cron: Cron | str) -> Cron:
    return cron if isinstance(cron, Cron) else Cron(cron)


def with_soft_timeout(job: Definition, soft_timeout: Duration | None) -> Definition:
    """It needs a process slot, since only a main thread can be interrupted."""
    if (soft := optional_seconds(soft_timeout, "soft_timeout")) is None:
        return job
    if any(map(inspect.iscoroutinefunction, layers(job.function))) or job.is_async:
        raise InvalidJob(
            f"{job.name} is async, so it can't take soft_timeout=. "
            "Put its work in `async with asyncio.timeout(...)`, and catch TimeoutError."
        )
    if job.isolation == "thread":
        raise InvalidJob(
            f"{job.name} has soft_timeout=, which can't interrupt a thread. "
            "Leave out isolation='thread', so that it gets a process slot."
        )
    if job.timeout and soft >= job.timeout:
        raise InvalidJob(
            f"{job.name} has a soft_timeout of {spell(soft)}, so its timeout of "
            f"{spell(job.timeout)} leaves it no time to clean up. Give it a longer timeout=."
        )
    return replace(job, soft_timeout=soft, isolation="process")


def with_on_dead(core: Core, job: Definition, handler: object) -> Definition:
    if handler is None:
        return job
    if not isinstance(handler, Job) or handler._core is not core:
        raise InvalidJob(
            f"on_dead={handler!r:.60} of {job.name} must be another of this app's jobs. "
            "Put @app.job(...) above that function, and pass the function itself."
        )
    return replace(job, on_dead=handler_for(job, handler._definition))


def unique_of(unique: object) -> Unique | None:
    if isinstance(unique, bool | None):
        return Unique() if unique else None
    if isinstance(unique, Unique):
        return unique
    if not (names := argument_names(unique, "unique")):
        raise InvalidJob(
            f"unique={unique!r} names no argument, so all calls would be equal. "
            "If you mean that, write duly.Unique(key=()). If not, write True or False."
        )
    return Unique(names)


def debounce_of(debounce: object) -> Debounce | None:
    if not isinstance(debounce, Debounce | None):
        raise InvalidJob(
            f"debounce={debounce!r:.60} must be a duly.Debounce, "
            "like duly.Debounce('3s', key='product')."
        )
    return debounce


def limits_of(limits: object) -> tuple[Limit, ...]:
    found = tuple(limits) if isinstance(limits, list | tuple) else (limits,)
    if len(found) > MOST_LIMITS or not all(isinstance(limit, Limit) for limit in found):
        raise InvalidJob(
            f"limits={limits!r:.60} must list up to {MOST_LIMITS} limits, "
            "like [duly.Rate(100, per='1m'), duly.Concurrency(5)]."
        )
    return found


def check_rules(job: Definition, others: Iterable[Definition]) -> None:
    """Its schedule, keys and limits, against its function and the app's other jobs."""
    named = {
        "unique": (job.unique and job.unique.key) or (),
        "debounce": (job.debounce and job.debounce.key) or (),
        "fair_by": job.fair_by,
        "a limit's key": [name for limit in job.limits for name in limit.key],
    }
    for what, names in named.items():
        if unknown := set(names) - set(known := job.signature.parameters):
            raise InvalidJob(
                f"{job.name} has no argument {min(unknown)!r}, which {what} names. "
                f"It has {', '.join(known) or 'none'}."
            )
    if job.debounce and job.unique:
        raise InvalidJob(
            f"{job.name} has both unique=, which keeps the first call's arguments, and debounce=, "
            "which keeps the last's. Either makes one job of equal calls, so keep only one."
        )
    if job.debounce:
        job.debounce._check_expiry(job.name, job.expires, InvalidJob)
    if len({limit._identity(job.name) for limit in job.limits}) < len(job.limits):
        raise InvalidJob(f"{job.name} has two limits on the same thing. Keep the tighter one.")
    shared = {limit.name: _terms(limit) for limit in job.limits if limit.name}
    for other in others if shared else ():
        for limit in other.limits:
            if limit.name in shared and shared[limit.name] != _terms(limit):
                raise InvalidJob(
                    f"{job.name} and {other.name} both have a limit named {limit.name!r}, but "
                    "with a different count, period or number of keys. Make it once, for both."
                )
    if job.cron:
        from duly.features.cron.schedules import payload_of

        try:
            payload_of(job, job.cron)
        except InvalidArguments as error:
            reason = str(error).partition(" was not enqueued: ")[2]
            raise InvalidJob(
                f"The cron of {job.name} can't call it: {reason} "
                "Give its arguments like duly.Cron(line, args=(1, 2))."
            ) from None


def check_schedule(jobs: Mapping[str, Definition], name: str, cron: Cron, options: Options) -> None:
    if name in jobs and jobs[name].cron:
        raise InvalidJob(f"The code has a schedule named {name!r}. Choose another name.")
    kept = "priority", "expires", "queue", "headers", "timeout", "soft_timeout"
    if cron.args or options != Options(**{it: getattr(options, it) for it in kept}):
        raise InvalidArguments(
            "A schedule takes its arguments from job.prepare(...), not from args=, and of the "
            "options only within=, queue=, headers=, timeout=, soft_timeout=, priority= and a "
            "duration for expires=."
        )


def _terms(limit: Limit) -> tuple[int, float, int]:
    return limit.count, limit.per, len(limit.key)


def history_of(history: Duration | None) -> float | None:
    try:
        return optional_seconds(history, "history")
    except InvalidJob as error:
        raise InvalidJob(f"{error} To keep no history, say history=None.") from None
