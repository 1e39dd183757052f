"""Which jobs go by their queue's broker. The others wait in the store, where workers look too."""

from duly.brokers import traits
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidArguments, InvalidJob
from duly.model.queues import Catalog
from duly.model.routes import PROCESS


def check_job(catalog: Catalog, job: Definition) -> None:
    if (url := catalog.queues[job.queue].url) and job.fair_by and not traits(url).ranks:
        raise InvalidJob(
            f"{job.name} has fair_by=, which {traits(url).name} can't honour for {job.queue}. "
            "Remove it, or keep the job on a queue in a store."
        )


def check_options(catalog: Catalog, job: Definition, options: Options) -> None:
    if not (url := catalog.queues[job.queue].url):
        return
    broker = traits(url)
    if options.priority and not broker.ranks:
        raise InvalidArguments(
            f"{job.name} can't take priority=, which {broker.name} can't honour for {job.queue}. "
            "Give urgent jobs a queue of their own."
        )
    waits = _needs_store(job, options) or options.to or options.connection is not None
    if options.group and broker.groups and waits:
        raise InvalidArguments(
            f"On the FIFO queue {job.queue}, a job with group= can't be delayed, unique, addressed "
            "or in a transaction, or have an idempotency key. It would wait in the store, and its "
            "group could pass it. On a queue that is not FIFO, groups keep their order with these."
        )


def goes_by_broker(url: str, job: Definition, options: Options) -> bool:
    broker = traits(url)
    if _needs_store(job, options) or (options.to and not broker.routes):
        return False
    # A process's own queue would be a classic one, which can lose what it has confirmed.
    if options.to.startswith(PROCESS):
        return False
    return broker.groups if options.group else not job.limits


def _needs_store(job: Definition, options: Options) -> bool:
    has_key = options.idempotency_key or job.unique or job.debounce
    return bool(options.delay or options.at or has_key or job.batch)
