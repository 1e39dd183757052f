"""Sampling a child's jobs, to see which of them keep the others from running.

Time that a job spends waiting for the GIL is added to its time-out. A job that blocks the event
loop, holds the GIL in one call, or mostly computes, is named.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from duly.worker.running_jobs import NO_SLOT, Place, RunningJob, RunningJobs, Thread
from duly.worker.supervisor.thread_states import ThreadState, ThreadStates

_LONG_BLOCK = 0.5
_LONGEST_GAP = 2.0  # After a longer one, as when the machine was suspended, little is known.
# A job's name is CPU-bound once its runs have computed for this long, and seldom been blocked.
_CPU_SECONDS, _CPU_SHARE = 1.0, 0.8


class Suspect(NamedTuple):
    name: str  # This and the id are empty for code on the loop that is no job's.
    job_id: str
    thread: Thread
    kind: Literal["loop", "gil", "cpu"]


class _Sample(NamedTuple):
    state: ThreadState
    cpu: float  # Since the last sample.
    was_blocked: bool  # At the last sample.
    jobs: list[RunningJob]  # Those on this thread.


class _Usage(Struct):
    cpu: float = 0
    blocked: float = 0


class Contention:
    def __init__(self, pid: int, table: RunningJobs, states: ThreadStates) -> None:
        self.is_stalled = False  # Threads have long waited for the GIL, and nothing computes.
        self._pid = pid
        self._table = table
        self._states = states
        self._at = self._waiting_seen_at = 0.0
        self._last: dict[int, ThreadState] = {}
        self._usage: dict[str, _Usage] = defaultdict(_Usage)
        self._stalled_since = self._same_since = 0.0
        self._may_hold: dict[Suspect, bytes] = {}  # Each with the call that it is blocked in.
        self._moved_last: list[Suspect] = []  # The latest to leave that call during this stall.

    def sample(self, jobs: list[RunningJob]) -> list[Suspect]:
        now, before = time.monotonic(), self._at
        self._at, gap = now, min(now - before, _LONGEST_GAP)
        samples = self._take([job for job in jobs if job.place is not Place.PROCESS])
        if any(it.state.doing == "waiting for the GIL" for it in samples.values()):
            self._waiting_seen_at = now
        is_contended = now - self._waiting_seen_at < _LONGEST_GAP
        for sample in samples.values():
            doing = sample.state.doing
            # Threads that take turns with the GIL are often caught running, or woken to try for it.
            takes_turns = is_contended and doing == "running" and not sample.was_blocked
            for job in sample.jobs if takes_turns or doing == "waiting for the GIL" else ():
                self._table.add_gil_wait(job, max(0, min(gap - sample.cpu, now - job.started)))
        return [
            *self._blocking_the_loop(jobs, samples, now),
            *self._computing(samples, before, gap),
            *self._holding_the_gil(samples, now, gap),
        ]

    def _take(self, jobs: list[RunningJob]) -> dict[int, _Sample]:
        # The dispatcher wakes often, so it soon waits for a GIL that only one job is there to hold.
        threads: dict[int, list[RunningJob]] = {self._pid: []} if jobs else {}
        for job in jobs:
            threads.setdefault(job.thread.native_id, []).append(job)
        if self._table.loop_step():  # The loop may be blocked while it has no job.
            threads.setdefault(self._table.step_owner().thread.native_id, [])
        last = self._last
        self._last = {it: state for it in threads if (state := self._states.of(it))}
        return {
            it: _Sample(state, state.cpu - last[it].cpu, last[it].doing == "blocked", threads[it])
            for it, state in self._last.items()
            if it in last
        }

    def _blocking_the_loop(
        self, jobs: list[RunningJob], samples: dict[int, _Sample], now: float
    ) -> Iterator[Suspect]:
        step = self._table.loop_step()
        if not step or now - step.since < _LONG_BLOCK:
            return
        owner = self._table.step_owner()
        sample = samples.get(owner.thread.native_id)
        if sample and sample.state.doing != "blocked" and sample.cpu < 0.02:
            return  # It only waits for the GIL.
        if step.slot == NO_SLOT:
            yield Suspect(*owner, "loop")
        yield from (self._suspect(job, "loop") for job in jobs if job.slot == step.slot)

    def _computing(
        self, samples: dict[int, _Sample], before: float, gap: float
    ) -> Iterator[Suspect]:
        for sample in samples.values():
            # A shorter job may not be the one that used this thread's time.
            if (job := self._on_cpu(sample)) and job.started < before:
                usage = self._usage[name := self._table.name_at(job.slot)]
                usage.cpu += sample.cpu
                usage.blocked += gap * (sample.state.doing == "blocked")
                if usage.cpu >= _CPU_SECONDS:
                    del self._usage[name]
                    if usage.cpu >= _CPU_SHARE * (usage.cpu + usage.blocked):
                        yield self._suspect(job, "cpu")

    def _holding_the_gil(
        self, samples: dict[int, _Sample], now: float, gap: float
    ) -> Iterator[Suspect]:
        """C code that sleeps with the GIL looks like any that sleeps, until it is the only one."""
        blocked = {
            self._suspect(job, "gil"): it.state.call
            for it in samples.values()
            if it.state.doing == "blocked" and (job := self._on_cpu(it))
        }
        # When a stall ends, its cause moves on, and the others sleep as before.
        moved = [it for it, call in self._may_hold.items() if blocked.get(it) != call]
        main = samples.get(self._pid)
        idle = {thread for thread, it in samples.items() if it.cpu < gap / 10}
        if not (main and main.state.doing != "blocked" and len(idle) == len(samples)):
            # A sleeper that woke during the stall can do nothing until it has the GIL.
            waiting = {it for it in idle if samples[it].state.doing != "blocked"}
            earlier = [it for it in self._moved_last if it.thread.native_id not in waiting]
            holders = (moved or earlier) if self.is_stalled else []
            self.is_stalled, self._stalled_since = False, 0
            self._may_hold, self._moved_last = {}, []
        else:
            # The stall may be over already: a dispatcher that waits for a CPU looks the same.
            if moved and self.is_stalled:
                self._moved_last = moved
            self._stalled_since = since = self._stalled_since or now
            self.is_stalled = now - since >= _LONG_BLOCK and self._waiting_seen_at > since
            if blocked != self._may_hold:
                self._may_hold, self._same_since = blocked, now
            holders = []
            if self.is_stalled and self._waiting_seen_at - self._same_since >= _LONG_BLOCK:
                holders, self._moved_last = list(blocked), []  # It outlasted those that moved.
        if len(holders) == 1:
            yield holders[0]

    def _on_cpu(self, sample: _Sample) -> RunningJob | None:
        """The job whose code this thread is in."""
        step = self._table.loop_step()
        for job in sample.jobs:
            if job.place is Place.THREAD or (step and step.slot == job.slot):
                return job
        return None

    def _suspect(self, job: RunningJob, kind: Literal["loop", "gil", "cpu"]) -> Suspect:
        return Suspect(self._table.name_at(job.slot), job.job_id, job.thread, kind)
