"""Chooses the tasks that a lower count stops, by protecting all the others.

ECS would take them from its fullest zone, busy or not. Protection also holds up deployments, so it
lasts only until ECS has chosen.
"""

import math
import time
from collections.abc import Sequence

from duly.autoscale.platforms.ecs.cluster import PROTECTED_MINUTES, Cluster
from duly.autoscale.platforms.ecs.objects import Service, Task
from duly.runtime import timing

_RENEW_AFTER = PROTECTED_MINUTES * 60 / 5


class ScaleIn:
    def __init__(self, cluster: Cluster, count: int, tasks: Sequence[Task]) -> None:
        """`tasks` are in the order in which they should go."""
        excess = max(0, len(tasks) - count)
        self.leaving = {task.id for task in tasks[:excess]}
        self._staying = {task.id for task in tasks[excess:]}
        self._cluster = cluster
        self._count = count
        self._began_at = time.monotonic()
        self._protected_at: dict[str, float] = {}

    def begin(self, tasks: Sequence[Task]) -> None:
        # An earlier scale-in may have protected them, and not always in this process.
        self._cluster.unprotect(_running(tasks, self.leaving))
        self.protect(tasks)

    def protect(self, tasks: Sequence[Task]) -> None:
        """Calls ECS only for tasks that have started since, or whose protection needs renewing."""
        now, since = time.monotonic(), self._protected_at
        due = {it for it in self._staying if now - since.get(it, -math.inf) > _RENEW_AFTER}
        self._cluster.protect(ids := _running(tasks, due))
        since |= dict.fromkeys(ids, now)

    def is_over(self, service: Service, tasks: Sequence[Task]) -> bool:
        if service.is_deploying:  # Its new tasks would pass for ones that ECS has yet to stop.
            return not any(task.id in self.leaving for task in tasks)
        # A read may lag behind the change, and a call that timed out may still take effect.
        is_recent = time.monotonic() - self._began_at < timing.PLATFORM_HUNG
        return len(tasks) <= min(service.desired_count, self._count if is_recent else math.inf)

    def end(self, tasks: Sequence[Task]) -> None:
        self._cluster.unprotect(_running(tasks, self._staying))


def _running(tasks: Sequence[Task], ids: set[str]) -> list[str]:
    """A task that is still starting has no job to protect."""
    return [task.id for task in tasks if task.is_running and task.id in ids]
