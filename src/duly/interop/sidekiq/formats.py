"""What Sidekiq keeps in Redis, as far as watching it goes."""

from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Job(Struct):
    queue: str = "default"
    enqueued_at: float | None = None
    created_at: float | None = None


class Run(Struct):
    queue: str
    run_at: float


class Capsule(Struct):
    weights: dict[str, float] = {}


class Info(Struct):
    hostname: str
    pid: int = 0
    concurrency: int = 0
    queues: list[str] = []
    capsules: dict[str, Capsule] | None = None  # Sidekiq 8 deprecates `queues` for these.

    def served(self) -> list[str]:
        capsules = (self.capsules or {}).values()
        return [*dict.fromkeys([*self.queues, *(q for each in capsules for q in each.weights)])]


def read(text: bytes | None, kind: type[T]) -> T | None:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text or b"", type=kind)
    return None


def due_of(text: bytes) -> float | None:
    job = read(text, Job) or Job()
    moment = job.enqueued_at or job.created_at
    # Sidekiq 8 counts milliseconds. Other clients write whole seconds, so size tells, not type.
    return moment / 1000 if moment and moment > 1e11 else moment
