"""Noticing that jobs which wait for other jobs' results have filled every slot."""

import time
from collections.abc import Collection

from duly.model.routes import split
from duly.runtime import logs, timing
from duly.worker.executors.task import Task
from duly.worker.plan import Plan


class DeadlockDetector:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._waiting: set[Task] = set()
        self._since = 0.0
        self._is_logged = False

    def check(self, tasks: Collection[Task]) -> dict[str, list[str]]:
        """For each queue that has no slot here, the queues whose ready jobs its slots wait for."""
        stuck = self._stuck(tasks) if any(task.control.awaited for task in tasks) else {}
        waiting, now = {task for each in stuck.values() for task in each}, time.monotonic()
        if waiting != self._waiting:
            self._waiting, self._since, self._is_logged = waiting, now, False
        if now - self._since < timing.DEADLOCK:  # Another worker may be about to start them.
            return {}
        found = {name: _awaited_queues(each) for name, each in stuck.items()}
        if found and not self._is_logged:
            self._is_logged = True
            self._log(waiting, is_own=any(it in found for each in found.values() for it in each))
        return found

    def _stuck(self, tasks: Collection[Task]) -> dict[str, Collection[Task]]:
        plan, stuck = self._plan, {}
        for name in plan.queue_names:
            own = [task for task in tasks if task.job.queue == name]
            for holders, most in ((tasks, plan.concurrency), (own, plan.caps.get(name))):
                is_full = most and len(holders) >= most
                if (
                    is_full
                    and all(it.control.awaited for it in holders)
                    and _awaited_queues(holders)
                ):
                    stuck[name] = holders
        return stuck

    def _log(self, waiting: Collection[Task], is_own: bool) -> None:
        jobs = sorted({task.run.job for task in waiting})
        awaited = sorted({it.name for task in waiting if (it := task.control.awaited)})
        if is_own:
            message = "deadlock: every slot waits for the result of a job that needs a slot"
            fix = "Use a workflow instead of result(), or move the awaited job to another pool."
            logs.error(message, jobs=jobs, waiting_for=awaited, fix=fix)
        else:
            message = "every slot waits for the result of a job that has not started"
            logs.warning(message, jobs=jobs, waiting_for=awaited)


def _awaited_queues(tasks: Collection[Task]) -> list[str]:
    awaited = [task.control.awaited for task in tasks]
    return sorted({split(it.queue)[0] for it in awaited if it and it.is_ready})
