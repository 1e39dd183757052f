"""Checking what an app declares, so that a mistake fails at import, and not in production."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypedDict, get_args

from msgspec.structs import replace

from duly.client.core import Core
from duly.client.job import Job
from duly.features.on_dead import handler_for
from duly.model.callables import enclosed, entry_point, is_decorated, layers, signature_of
from duly.model.controls import Concurrency, Debounce, Key, Limit, Rate, Unique, argument_names
from duly.model.cron import Cron
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments, InvalidJob, suggestion
from duly.model.policies import Policy
from duly.model.queues import (
    MAX_CONCURRENCY,
    Catalog,
    Isolation,
    Pool,
    Queue,
    Sizing,
    check_name,
    name_for,
    target_of,
)
from duly.model.retry import Retry
from duly.model.units import (
    Duration,
    optional_seconds,
    positive_seconds,
    size_in_bytes,
    spell,
    whole_number,
)

MOST_LIMITS = 10


class SizingOptions(TypedDict, total=False):
    concurrency: int
    min_workers: int
    max_workers: int
    scaling: Policy
    max_memory: str | int
    cpu: float
    size: str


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


def queue_for_job(catalog: Catalog, job: str, within: Duration | None, queue: str | None) -> str:
    if within is not None and queue is None:
        return _latency_queue(catalog, positive_seconds(within, "within", InvalidJob))
    if queue is not None and within is None:
        return _known_queue(catalog, queue)
    raise InvalidJob(
        f"{job} has {'neither' if within is None else 'both'} of within= and queue=. Give one: "
        "say how soon it must start, like within='5m', or name a queue from app.queue(...)."
    )


def add_queue(
    catalog: Catalog,
    name: str | None,
    within: Duration | None,
    isolation: Isolation | None,
    max_jobs: int | None,
    options: SizingOptions,
) -> str:
    target = optional_seconds(within, "within")
    if name is None and target is None:
        raise InvalidJob("app.queue() needs a name, or within= to configure that target's queue.")
    name = check_name(name_for(target or 0) if name is None else name, "queue")
    if (implied := target_of(name)) is not None:
        if name_for(target or implied) != name:
            raise InvalidJob(
                f"The name {name!r} is reserved for a target. "
                "Leave the name out and give only within=, or choose another."
            )
        target = implied
    url = catalog.queues[name].url if name in catalog.queues else ""
    if max_jobs is not None:
        whole_number(max_jobs, "max_jobs", least=1)
        if isolation != "process":
            raise InvalidJob(
                f"max_jobs= of {name!r} counts the jobs that one process slot runs. "
                "Give the queue isolation='process' too."
            )
    queue = Queue(name, target, _sizing(name, options), url, isolation_of(isolation), max_jobs)
    # A job's within= makes a bare queue, which may still be configured afterwards.
    if catalog.queues.get(name, queue) not in (queue, Queue(name, implied or math.nan, url=url)):
        raise InvalidJob(f"Queue {name!r} is declared twice, differently. Keep one app.queue(...).")
    catalog.queues[name] = queue
    _check_pools(catalog)
    return name


def add_pool(
    catalog: Catalog, name: str, queues: Mapping[str, float] | Sequence[str], options: SizingOptions
) -> None:
    if check_name(name, "pool") in catalog.shared:
        raise InvalidJob(f"Pool {name!r} is declared twice. Keep one app.pool(...).")
    if isinstance(queues, str) or not queues or len(set(queues)) < len(queues):
        raise InvalidJob(
            f"Pool {name!r} needs its queues, each once: a list for strict order, "
            "or a dict of weights like {'fast': 7, 'slow': 3}."
        )
    weights = tuple(queues.values()) if isinstance(queues, Mapping) else None
    if not all(isinstance(it, int | float) and 0 < it < math.inf for it in weights or ()):
        raise InvalidJob(f"The weights of pool {name!r} must be numbers above 0, not {weights}.")
    names = tuple(_known_queue(catalog, queue) for queue in queues)
    for other in catalog.shared.values():
        if shared := set(other.queues) & set(names):
            raise InvalidJob(
                f"Queue {min(shared)!r} is already in pool {other.name!r}. A queue has one pool."
            )
    catalog.shared[name] = Pool(name, names, weights, _sizing(name, options))
    _check_pools(catalog)


def _check_pools(catalog: Catalog) -> None:
    for pool in catalog.shared.values():
        if [other.name for other in catalog.pools()].count(pool.name) > 1:
            raise InvalidJob(
                f"Pool {pool.name!r} has the name of a queue outside it, and so of that queue's "
                "own pool. Rename one."
            )
        for queue in map(catalog.queue, pool.queues):
            if queue.sizing != Sizing(concurrency=queue.sizing.concurrency):
                raise InvalidJob(
                    f"Queue {queue.name!r} shares the workers of pool {pool.name!r}, so it can "
                    "set only its concurrency. Move its other settings to the pool."
                )


def _latency_queue(catalog: Catalog, target: float) -> str:
    name = name_for(target)
    return catalog.queues.setdefault(name, Queue(name, target_of(name))).name


def _known_queue(catalog: Catalog, name: str) -> str:
    if (target := target_of(check_name(name, "queue"))) is not None:
        return _latency_queue(catalog, target)
    if name not in catalog.queues:
        raise InvalidJob(
            f"There is no queue {name!r}. {suggestion(name, catalog.queues)} "
            f"To add it, call app.queue({name!r}) first."
        )
    return name


def _sizing(name: str, options: SizingOptions) -> Sizing:
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if unknown := given.keys() - (known := SizingOptions.__annotations__.keys()):
        raise InvalidJob(f"{name!r} can't take {min(unknown)}=. It takes {', '.join(known)}.")
    for key, least in (("concurrency", 1), ("min_workers", 0), ("max_workers", 1)):
        value = given.get(key, least)
        if type(value) is not int or not least <= value <= MAX_CONCURRENCY:
            raise InvalidJob(
                f"{key}={value!r} of {name!r} must be a whole number "
                f"from {least} to {MAX_CONCURRENCY:,}."
            )
    if given.get("min_workers", 0) > given.get("max_workers", math.inf):
        raise InvalidJob(
            f"{name!r} has min_workers above max_workers. Lower the one or raise the other."
        )
    if not isinstance(cpu := given.get("cpu", 1), int | float) or not 0 < cpu < math.inf:
        raise InvalidJob(f"cpu={cpu!r} of {name!r} must be a number of cores, like 0.5.")
    if not (isinstance(size := given.get("size", ""), str) and size.isprintable()):
        raise InvalidJob(f"size={size!r} of {name!r} must be a platform's name for a size.")
    if "scaling" in given and not isinstance(given["scaling"], Policy):
        raise InvalidJob(
            f"scaling={given['scaling']!r} of {name!r} must be a policy, like duly.Deadline()."
        )
    if "max_memory" in given:
        given["max_memory"] = size_in_bytes(given["max_memory"], "max_memory", InvalidJob)
    return Sizing(**given)


def isolation_of(isolation: Isolation | None) -> Isolation | None:
    if isolation is not None and isolation not in get_args(Isolation):
        raise InvalidJob(f"isolation={isolation!r:.60} must be 'process' or 'thread'.")
    return isolation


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
