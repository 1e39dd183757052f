"""Sharing the polling among a queue's workers, so that a large fleet costs little while idle."""

import math
import random
from collections.abc import Collection

from duly.model.queues import Queue
from duly.runtime import timing
from duly.stores.protocol import LOOK_EVERY
from duly.stores.workers import Worker

# These bound the wait of a job whose other workers have gone, or become busy, since the count.
_SHARE_OF_TARGET, _SLOWEST_LOOK = 1 / 5, 1.0
_SMALL_FLEET, _SLOWEST_MAINTENANCE = 5, 60.0


def look_every(queues: Collection[Queue], workers: Collection[Worker]) -> float:
    """The time between one worker's looks for jobs.

    On average, the first of the idle workers finds a job as soon as a lone one would.
    """
    pause = _SLOWEST_LOOK
    for queue in queues:
        idle = sum(it.serves(queue.name) and not it.running for it in workers)
        pause = min(pause, LOOK_EVERY * idle / 2, (queue.within or math.inf) * _SHARE_OF_TARGET)
    return max(pause, LOOK_EVERY)


def maintain_every(queues: Collection[Queue], workers: Collection[Worker]) -> float:
    """The time between one worker's turns at maintenance that any of them can do."""
    peers = min((sum(it.serves(queue.name) for it in workers) for queue in queues), default=0)
    pause = min(timing.MAINTENANCE * peers / _SMALL_FLEET, _SLOWEST_MAINTENANCE)
    # Workers that were started together must not keep in step.
    return max(pause * random.uniform(0.75, 1), timing.MAINTENANCE)
