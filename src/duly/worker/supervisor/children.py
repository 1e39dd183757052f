"""The set of children: starting them, replacing them, and killing those that are out of time."""

import time
from collections.abc import Callable, Iterator

from duly.model.queues import Queue
from duly.runtime import logs
from duly.stores.protocol import LOOK_EVERY
from duly.worker.messages import Freed, Inherit, Isolate, Pace, Quiet
from duly.worker.supervisor.child_process import Child, Phase
from duly.worker.supervisor.quarantine import Quarantine

_RESPAWN_DELAY = 1.0
# For each of --processes: one that is finishing its jobs, and its replacement. Any more, and a leak
# beside long jobs would fill the machine with children that are each past `max_memory`.
_MOST_AT_ONCE = 2


class Children:
    def __init__(self, processes: int, spawn: Callable[[], Child]) -> None:
        self.processes = processes
        self.all: list[Child] = []
        self.quarantine = Quarantine(self.all)
        self.needs_spare = False
        self.inherited: list[Queue] = []
        self.isolated: set[str] = set()
        self.pace = Pace(LOOK_EVERY)
        self.quiet: Quiet | None = None  # Once set, a child that starts later is sent it too.
        self._spawn = spawn
        self._spawn_at = 0.0
        self._unfilled: set[int] = set()  # The indexes that wait for a child to finish.

    def __iter__(self) -> Iterator[Child]:
        return iter(self.all.copy())  # Other threads read it too.

    def takes_jobs(self, child: Child) -> bool:
        is_leaving = child.is_quarantine or child.was_stopped or self.quiet
        return child.phase is Phase.STARTED and not is_leaving

    def supervise(self) -> None:
        self.quarantine.supervise()
        for child in self.all:
            if child.is_out_of_time():
                child.kill()
            if child.elsewhere and (freed := child.elsewhere - self.running_elsewhere(child)):
                child.elsewhere -= freed
                child.send(Freed(list(freed)))

    def running_elsewhere(self, child: Child) -> set[str]:
        """The jobs that count against this child's slots, though other processes run them."""
        retiring = [it for it in self.all if it.index == child.index and it.phase is Phase.RETIRING]
        running = {job.job_id for it in retiring if it is not child for job in it.running()}
        return running | self.quarantine.jobs_of(child)

    def start_missing(self) -> None:
        if time.monotonic() < self._spawn_at:
            return
        for index in range(self.processes):
            self._fill(index)
        self.quarantine.start_missing(self._spare)
        if self.needs_spare and all(it.phase > Phase.IMPORTING for it in self.all):
            self._spare()

    def back_off(self) -> None:
        self._spawn_at = time.monotonic() + _RESPAWN_DELAY

    def inherit(self, queues: list[Queue]) -> None:
        if queues != self.inherited:
            self.inherited = queues
            for child in self.all:
                child.send(Inherit(queues))
            if names := [queue.name for queue in queues]:
                logs.info("draining queues that left the code", queues=names)

    def set_pace(self, look_every: float) -> None:
        if look_every != self.pace.look_every:
            self.pace = Pace(look_every)
            for child in self.all:
                child.send(self.pace)

    def isolate(self, jobs: set[str]) -> None:
        if not jobs <= self.isolated:
            self.isolated = self.isolated | jobs
            for child in self.all:
                child.send(Isolate(self.isolated))

    def _fill(self, index: int) -> None:
        present = [it for it in self.all if it.index == index and not it.is_quarantine]
        if any(child.phase < Phase.RETIRING for child in present):
            return
        if len(present) < _MOST_AT_ONCE:
            self._spare().index = index
            self._unfilled.discard(index)
        elif index not in self._unfilled and all(child.running() for child in present):
            self._unfilled.add(index)
            logs.warning(
                "taking no jobs until one of two children that are being replaced has finished",
                ids=[job.job_id for child in present for job in child.running()][:20],
                fix="Give the job that leaks isolation='process', or raise max_memory.",
            )

    def _spare(self) -> Child:
        """A child with no index yet, which is started if there is none."""
        if not (child := next((it for it in self.all if it.index is None), None)):
            self.all.append(child := self._spawn())
        return child
