"""Checking the queues and pools that an app declares, and entering them in its catalog."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, get_args

from duly.model.errors import InvalidJob, suggestion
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
from duly.model.units import (
    Duration,
    optional_seconds,
    positive_seconds,
    size_in_bytes,
    whole_number,
)


class SizingOptions(TypedDict, total=False):
    concurrency: int
    min_workers: int
    max_workers: int
    scaling: Policy
    max_memory: str | int
    cpu: float
    size: str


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
