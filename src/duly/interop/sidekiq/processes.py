"""Sidekiq's processes, as their heartbeats describe them."""

import math
import time
from typing import Any

from msgspec import Struct

from duly.autoscale.platforms.naming import instance_name
from duly.interop.sidekiq import formats
from duly.runtime import timing

_HEARTBEAT_TTL = 60
_SILENT = 30  # Three heartbeats. After that, most likely it was killed.


class Process(Struct):
    identity: bytes
    info: formats.Info
    quiet: bool
    heartbeat_age: float  # By Redis's clock, since its own may be off.
    busy: int
    memory: int
    runs: list[tuple[str, float]]  # Each running job's queue, and its age at the last heartbeat.

    @property
    def worker(self) -> str:
        return instance_name(self.info.hostname)

    @property
    def takes_jobs(self) -> bool:
        return not self.quiet and self.heartbeat_age <= _SILENT


class ProcessSet:
    """Keeps processes listed just after an outage, in which their heartbeats may have expired."""

    def __init__(self) -> None:
        self.known: list[Process] = []
        self._unsure_until = 0.0

    def note_outage(self) -> None:
        self._unsure_until = math.inf

    def refresh(self, client: Any) -> list[Process]:
        found, now = _read(client), time.monotonic()
        self._unsure_until = min(self._unsure_until, now + 2 * timing.LEASE)  # Two heartbeats.
        if now < self._unsure_until:
            alive = {process.identity for process in found}
            found += [process for process in self.known if process.identity not in alive]
        self.known = found
        return found


def _read(client: Any) -> list[Process]:
    identities, batch = sorted(client.smembers("processes")), client.pipeline()
    for identity in identities:
        batch.hmget(identity, "info", "busy", "beat", "quiet", "rss", "concurrency").pttl(identity)
        batch.hvals(identity + b":work").hvals(identity + b":workers")
    replies, found = iter(batch.execute()), []
    for identity, (text, busy, beat, quiet, rss, threads), ttl, new, old in zip(
        identities, *[replies] * 4, strict=True
    ):
        if info := formats.read(text, formats.Info):  # The set outlives a killed process's hash.
            # From Sidekiq 8.1.2 it is a field of the hash, and no longer in `info`.
            info.concurrency = formats.read(threads, formats.Threads) or info.concurrency
            beat = formats.in_seconds(formats.read(beat, float) or 0)
            runs = [run for each in (*new, *old) if (run := formats.read(each, formats.Run))]
            ages = [(run.queue, max(0, int(beat) - formats.in_seconds(run.run_at))) for run in runs]
            found.append(
                Process(
                    identity,
                    info,
                    quiet=quiet == b"true",
                    heartbeat_age=_HEARTBEAT_TTL - ttl / 1000 if ttl >= 0 else 0,
                    busy=max(formats.read(busy, int) or 0, len(runs)),
                    memory=1024 * (formats.read(rss, int) or 0),
                    runs=ages,
                )
            )
    return found
