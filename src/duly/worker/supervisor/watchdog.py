"""Enforcing the time-outs of one child's jobs, and naming those that block the others."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from duly.features.isolation import Blocker
from duly.runtime import logs, timing
from duly.worker import stacks
from duly.worker.running_jobs import Place, RunningJob, RunningJobs
from duly.worker.supervisor.contention import Contention, Suspect
from duly.worker.supervisor.late_slot import LateSlot, signal_slot
from duly.worker.supervisor.thread_states import ThreadStates

_LOOK_EVERY, _LOOK_SELDOM = 0.1, 1.0
_CPU_BUDGET = 0.02  # With many jobs to sample, it looks less often.
_ANSWER_TIME = 0.3  # A child that takes longer to dump its stacks has its GIL held.
_NAMED_EVERY = 3600.0
_MESSAGES = {
    "loop": "a job blocks the event loop",
    "gil": "a job holds the GIL",
    "cpu": "a job is CPU-bound, and slows the others in its process",
}


class Culprit(NamedTuple):
    """Code that would not stop, so that its child had to be killed."""

    name: str  # This and the id are empty if it is no job's.
    job_id: str
    line: str
    fault: str = "would not stop"
    is_to_be_moved: bool = True

    def __str__(self) -> str:
        who = f"{self.name} ({self.job_id})" if self.name else "a hook or callback"
        return f"{who} {self.fault}"


class Watchdog:
    def __init__(
        self,
        pid: int,
        table: RunningJobs,
        states: ThreadStates,
        stack_pipe: int,
        ask_for_stacks: Callable[[], None],
    ) -> None:
        self.look_at = 0.0
        self.culprits: list[Culprit] = []
        self._pid = pid
        self._table = table
        self._contention = Contention(pid, table, states)
        self._stack_pipe = stack_pipe
        self._ask_for_stacks = ask_for_stacks
        self._cancelled_at: dict[str, float] = {}
        self._late: dict[tuple[int, float], LateSlot] = {}  # By the run's slot and start.
        self._signalled: dict[int, float] = {}  # Each slot's last soft deadline that has passed.
        self._named_at: dict[tuple[str, str], float] = {}
        self._unnamed: list[Suspect] = []  # They wait for the stacks.
        self._asked_at = 0.0
        self._was_forced = False
        self._stall_stacks = ""

    def force_cancel(self, job_id: str) -> None:
        self._cancelled_at[job_id] = time.monotonic()

    def look(self) -> dict[str, Blocker]:
        """Returns the blockers that it has just named. If it sets `culprits`, kill the child."""
        now = time.monotonic()
        if now < self.look_at:
            return {}
        jobs = self._table.entries()
        # By the wall clock, one wait for a CPU would put the next look off for a second.
        cpu_before = time.thread_time()
        suspects = self._contention.sample(jobs)
        pause = (time.thread_time() - cpu_before) / _CPU_BUDGET
        self.look_at = now + min(max(pause, _LOOK_EVERY), _LOOK_SELDOM) if jobs else 0
        self._enforce_time_outs(jobs, now)
        self._limit_hung_loop(jobs, suspects, now)
        return self._name(suspects, now)

    def _enforce_time_outs(self, jobs: list[RunningJob], now: float) -> None:
        cancelled = self._cancelled_at.copy()
        for job_id in cancelled.keys() - {job.job_id for job in jobs}:
            del self._cancelled_at[job_id]
        overdue, late = [], {}
        for job in jobs:
            deadline = min(job.deadline, cancelled.get(job.job_id, math.inf))
            if job.place is not Place.PROCESS:
                overdue += [job] * (now > deadline + timing.STOP_WINDOW)
            elif now < deadline:
                soft = self._table.soft_deadline(job.slot)
                if now >= soft and self._signalled.get(job.slot) != soft:
                    self._signalled[job.slot] = soft
                    signal_slot(job.thread.native_id)
                self.look_at = min(self.look_at, deadline, soft if now < soft else math.inf)
            else:
                run = job.slot, job.started
                late[run] = self._late.get(run) or LateSlot(job, self._table.name_at(job.slot))
                self.look_at = min(self.look_at, late[run].advance(deadline, now))
        self._late = late
        if overdue and not self.culprits:
            self.culprits = self._culprits(overdue, now)

    def _culprits(self, overdue: list[RunningJob], now: float) -> list[Culprit]:
        dumped, step = self._last_stacks(), self._table.loop_step()
        is_blocked = step is not None and now - step.since > timing.STOP_WINDOW / 2
        found = []
        for job in overdue:
            culprit = Culprit(self._table.name_at(job.slot), job.job_id, "")
            if job.place is Place.THREAD or (step and step.slot == job.slot):
                culprit = culprit._replace(line=stacks.line_of(dumped, job.thread.ident))
            elif is_blocked:
                fault = "could not be stopped while the event loop was blocked"
                culprit = culprit._replace(fault=fault, is_to_be_moved=False)
            found.append(culprit)
        return found

    def _limit_hung_loop(self, jobs: list[RunningJob], suspects: list[Suspect], now: float) -> None:
        """No time-out would end code on the loop that is not a running job's."""
        step = self._table.loop_step()
        if self.culprits or not step or now - step.since < timing.LOOP_HUNG:
            return
        for it in suspects:
            if it.kind == "loop" and all(job.job_id != it.job_id for job in jobs):
                line = stacks.line_of(self._last_stacks(), it.thread.ident)
                fault = "hung the event loop"
                self.culprits = [Culprit(it.name, it.job_id, line, fault, bool(it.name))]

    def _last_stacks(self) -> str:
        stacks.read(self._stack_pipe)
        self._force_stacks()  # Safe enough, as the process is about to be killed.
        return stacks.read(self._stack_pipe, _ANSWER_TIME)

    def _name(self, suspects: list[Suspect], now: float) -> dict[str, Blocker]:
        named = {}
        if self._asked_at:
            if dumped := stacks.read(self._stack_pipe):
                self._asked_at, self._stall_stacks = 0, dumped
                waiting, self._unnamed = self._unnamed, []
                named = {it.name: self._log(it, dumped) for it in waiting}
            elif now - self._asked_at > _ANSWER_TIME and not self._was_forced:
                self._was_forced = True
                self._force_stacks()
        for suspect in suspects:
            key = suspect.name, suspect.kind
            if now - self._named_at.get(key, -math.inf) < _NAMED_EVERY:
                continue
            self._named_at[key] = now
            if suspect.kind == "gil" and self._stall_stacks:
                named[suspect.name] = self._log(suspect, self._stall_stacks)
            else:
                self._unnamed.append(suspect)
        # Who caused a stall may show only when it ends, which is too late to ask for its line.
        is_stalled = self._contention.is_stalled
        self._stall_stacks = self._stall_stacks if is_stalled else ""
        if not self._asked_at and (self._unnamed or (is_stalled and not self._stall_stacks)):
            stacks.read(self._stack_pipe)  # A late answer to an earlier question.
            self._asked_at, self._was_forced = now, False
            self._ask_for_stacks()
        return named

    def _log(self, suspect: Suspect, dumped: str) -> Blocker:
        kind = "gil" if suspect.kind == "cpu" and self._was_forced else suspect.kind
        line = stacks.line_of(dumped, suspect.thread.ident)
        if suspect.name:
            logs.warning(_MESSAGES[kind], job=suspect.name, id=suspect.job_id, line=line)
        else:
            logs.warning("a hook or callback blocks the event loop", line=line)
        return Blocker(kind, line)

    def _force_stacks(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, stacks.DUMP)
