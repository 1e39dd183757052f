"""Enqueues each job of a log at its time, and measures what the fleet made of them."""

import bisect
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import msgspec

from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.journal import Entry
from duly.autoscale.platforms.local import Local, LocalWorker
from duly.autoscale.simulation.job_log import LoggedJob
from duly.autoscale.simulation.replay import jobs as replay_app
from duly.autoscale.simulation.replay.jobs import SETTINGS, Settings
from duly.autoscale.simulation.scenario import QUEUE, Scenario, Score, score
from duly.autoscale.simulation.simulator import simulate
from duly.client.core import Core
from duly.model.errors import Error
from duly.model.ids import new_id
from duly.model.jobs import State
from duly.runtime import periodic, timing
from duly.stores.protocol import QueueStats
from duly.stores.workers import live_workers

_POLL = 0.1
_MOST_NAMES = 200
_MOST_IN_RESERVE = 40  # Each takes about 50 MB.
_FIRST_BOOT_TIMEOUT = 120.0


def replay(
    jobs: Sequence[LoggedJob],
    scenario: Scenario,
    url: str | None,
    speed: float,
    stop: threading.Event,
    on_progress: Callable[[int, int], None],
) -> Score:
    """Runs in a namespace of its own, which it erases. Progress is jobs done, and workers."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="duly-replay-")))
        ledger = stack.enter_context((folder / "ledger").open("w+"))
        url = url or f"sqlite:///{folder / 'replay.db'}"
        settings = Settings(
            url, f"replay-{new_id()}", ledger.name, scenario, speed, len(_places(jobs)) + 1
        )
        player = _Player(jobs, settings, ledger, stop)
        player.store.migrate()
        stack.callback(player.store.erase)
        stack.callback(player.platform.close)
        player.start_workers()
        return player.play(stack, on_progress)


def _places(jobs: Sequence[LoggedJob]) -> dict[str, int]:
    """A number from 1 for each of the commonest names. The rest share 0."""
    common = Counter(job.name for job in jobs).most_common(_MOST_NAMES)
    return {name: place for place, (name, _) in enumerate(common, 1)}


class _Player:
    def __init__(
        self, jobs: Sequence[LoggedJob], settings: Settings, ledger: TextIO, stop: threading.Event
    ) -> None:
        self._jobs, self._places = jobs, _places(jobs)
        self._scenario, self._speed = settings.scenario, settings.speed
        self._ledger = ledger
        self._stop = stop
        self._app, self._prepare = replay_app.build(settings)
        self.store = self._app._core.store
        self.store.must_be_durable = False  # Its jobs are made up, and erased at the end.
        self.platform = _MeteredFleet(self._app._core, settings)
        self._waits: dict[int, float] = {}
        self._decisions: list[tuple[float, int]] = []
        self._workers = settings.scenario.start
        self._origin = 0.0

    def start_workers(self) -> None:
        expected = [workers for _, workers in simulate(self._jobs, self._scenario).decisions]
        count = max(self._workers, min(max(expected, default=0) + 2, _MOST_IN_RESERVE))
        self.platform.prestart(count)
        self.platform.scale(QUEUE, self._workers)
        deadline = time.monotonic() + _FIRST_BOOT_TIMEOUT + 2 * count
        while len(up := live_workers(self.store.stats()).values()) < count or (
            sum(worker.slots > 0 for worker in up) < self._workers
        ):
            if time.monotonic() > deadline:
                raise Error("The replay's first workers did not start. Their log above says why.")
            self._pause(_POLL)
        self.platform.boot = self._scenario.boot / self._speed

    def play(self, cleanup: ExitStack, on_progress: Callable[[int, int], None]) -> Score:
        tick = self._scenario.tick / self._speed
        autoscaler = Autoscaler(
            self._app._core, self.platform, tick=tick, speed=self._speed, on_decisions=self._note
        )
        self._origin, paid_before = time.time(), self.platform.paid()
        sending = cleanup.enter_context(ThreadPoolExecutor(1)).submit(self._send)
        cleanup.callback(autoscaler.start(self._stop).finish, timing.PLATFORM_HUNG)
        cleanup.callback(self._stop.set)
        while not self._is_over(sending):
            self._pause(_POLL)
            on_progress(len(self._waits), self._workers)
        on_progress(len(self._waits), self._workers)
        paid = (self.platform.paid() - paid_before) * self._speed
        return score(self._jobs, self._scenario, list(self._waits.values()), paid, self._decisions)

    def _is_over(self, sending: Future[None]) -> bool:
        if sending.done():
            sending.result()
        if periodic.unhealthy():
            raise Error("The replay's autoscaler keeps failing. Its log above says why.")
        # Asked before the ledger is read, so that a job is in the one or the other.
        drained = sending.done() and not (
            self.store.stats().queues.get(QUEUE, QueueStats({})).counts.keys() - {State.DEAD}
        )
        for line in self._ledger:
            number, wait = line.split()
            self._waits.setdefault(int(number), max(0.0, float(wait)) * self._speed)
        return drained

    def _send(self) -> None:
        sent = 0
        while sent < len(self._jobs) and not self._stop.is_set():
            now = time.time()
            until = bisect.bisect_right(self._jobs, self._log_time(now), key=lambda it: it.enqueued)
            self._app.enqueue_many(
                self._prepare(
                    self._places.get(job.name, 0),
                    number,
                    max(now, self._wall_time(job.due)),
                    job.runtime / self._speed,
                )
                for number, job in enumerate(self._jobs[sent:until], sent)
            )
            sent = max(sent, until)
            if sent < len(self._jobs):
                self._stop.wait(self._wall_time(self._jobs[sent].enqueued) - time.time())

    def _wall_time(self, log_time: float) -> float:
        return self._origin + log_time / self._speed

    def _log_time(self, wall_time: float) -> float:
        return (wall_time - self._origin) * self._speed

    def _note(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.workers != self._workers:
                self._workers = entry.workers
                self._decisions.append((round(self._log_time(time.time()), 1), entry.workers))

    def _pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Error("The replay was stopped before its end.")


class _MeteredFleet(Local):
    """Local workers that are paid for by the second, and take exactly as long to boot as told.

    Processes start early, and each waits to claim until one boot time after its request.
    Otherwise twenty interpreters starting at once would slow each other, and a fast replay would
    measure this machine's cores instead of the boot time that it was given.
    """

    metered = True

    def __init__(self, core: Core, settings: Settings) -> None:
        flags = ["--log-level", "warning", "--grace", "0"]
        super().__init__(core, f"{replay_app.__name__}:app", flags)
        self.boot = 0.0
        self._settings = settings
        self._reserve: list[tuple[LocalWorker, Path]] = []
        self._closing = False
        self._count, self._paid, self._since = 0, 0.0, time.time()

    def prestart(self, workers: int) -> None:
        for _ in range(workers):
            self._settings.start_file = f"{self._settings.ledger}.{new_id()}"
            self._environment[SETTINGS] = msgspec.json.encode(self._settings).decode()
            self._reserve.append((super()._start(QUEUE), Path(self._settings.start_file)))

    def paid(self) -> float:
        return self._paid + self._count * (time.time() - self._since)

    def scale(self, pool: str, count: int) -> None:
        self._paid, self._count, self._since = self.paid(), count, time.time()
        super().scale(pool, count)

    def close(self) -> None:
        self._closing = True
        for worker, _ in self._reserve:
            self._stop(QUEUE, worker)
        super().close()

    def _start(self, pool: str) -> LocalWorker:
        self.prestart(0 if self._reserve else 1)
        worker, start_file = self._reserve.pop(0)
        start_file.write_text(f"{time.time() + self.boot}\n")
        return worker

    def _stop(self, pool: str, worker: LocalWorker) -> None:
        super()._stop(pool, worker)
        self.prestart(0 if self._closing else 1)
