"""Noticing that jobs which wait for other jobs' results have filled every slot."""

import threading
import time
from collections.abc import Callable, Collection

from duly.model.routes import split
from duly.runtime import logs, timing
from duly.runtime.run import Awaited, running
from duly.worker.executors.task import Task
from duly.worker.plan import Plan

Waits = dict[Task, Awaited]
_LONGEST_PAUSE = 10.0  # Between the waits of a job that calls `result(timeout=...)` in a loop.


class DeadlockDetector:
    def __init__(self, plan: Plan, may_wait_for_a_thread: Callable[[Task], bool]) -> None:
        self._plan = plan
        self._may_wait_for_a_thread = may_wait_for_a_thread
        self._other_threads: dict[int, Awaited] = {}  # The waits of those that have no current run.
        self._waiting: set[Task] = set()
        self._since = 0.0
        self._is_logged = False
        running.on_other_thread_waiting = self._note_other_thread

    def check(self, tasks: Collection[Task]) -> dict[str, list[str]]:
        """For each queue that has no slot here, the queues whose ready jobs its slots wait for."""
        now = time.monotonic()
        waits = self._waits(tasks, now - _LONGEST_PAUSE)
        stuck = self._stuck(tasks, waits) if waits else {}
        waiting = {task: it for each in stuck.values() for task, it in each.items()}
        if waiting.keys() != self._waiting:
            self._waiting, self._since, self._is_logged = set(waiting), now, False
        # Until then another worker may be about to start them, or a job may have given up waiting.
        if min([now, *(it.until for it in waiting.values())]) - self._since < timing.DEADLOCK:
            return {}
        found = {name: _awaited_queues(each) for name, each in stuck.items()}
        if found and not self._is_logged:
            self._is_logged = True
            self._log(waiting, is_own=any(it in found for each in found.values() for it in each))
        return found

    def _note_other_thread(self, awaited: Awaited | None) -> None:
        if awaited:
            self._other_threads[threading.get_ident()] = awaited
        else:
            self._other_threads.pop(threading.get_ident(), None)

    def _waits(self, tasks: Collection[Task], since: float) -> Waits:
        """Nothing says which job another thread works for, so each is matched with one that may."""
        waits, others = {}, [it for it in self._other_threads.copy().values() if it.until > since]
        others.sort(key=lambda it: (it.is_ready, it.until))
        for task in tasks:
            if (awaited := task.control.awaited) and awaited.until > since:
                waits[task] = awaited
            elif others and self._may_wait_for_a_thread(task):
                waits[task] = others.pop()
        return waits

    def _stuck(self, tasks: Collection[Task], waits: Waits) -> dict[str, Waits]:
        plan, stuck = self._plan, {}
        for name in plan.queue_names:
            own = [task for task in tasks if task.job.queue == name]
            for holders, most in ((tasks, plan.concurrency), (own, plan.caps.get(name))):
                if most and len(holders) >= most and all(it in waits for it in holders):
                    theirs = {task: waits[task] for task in holders}
                    if _awaited_queues(theirs):
                        stuck[name] = theirs
        return stuck

    def _log(self, waits: Waits, is_own: bool) -> None:
        jobs = sorted({task.run.job for task in waits})
        awaited = sorted({it.name for it in waits.values()})
        if is_own:
            message = "deadlock: every slot waits for the result of a job that needs a slot"
            fix = "Use a workflow instead of result(), or move the awaited job to another pool."
            logs.error(message, jobs=jobs, waiting_for=awaited, fix=fix)
        else:
            message = "every slot waits for the result of a job that has not started"
            logs.warning(message, jobs=jobs, waiting_for=awaited)


def _awaited_queues(waits: Waits) -> list[str]:
    return sorted({split(it.queue)[0] for it in waits.values() if it.is_ready})
