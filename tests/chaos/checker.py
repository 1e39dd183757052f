"""Holds a ledger to the guarantees. Each check yields a sentence for every breach."""

import itertools
import math
from collections import Counter

from tests.chaos.backends import BROKERS
from tests.chaos.constants import (
    AT_ONCE,
    ATTEMPTS,
    DELAY,
    LEASE,
    MARGIN,
    PARTS,
    PER_PERIOD,
    PERIOD,
    ROUNDING,
    SLOTS,
)
from tests.chaos.lasting_checks import LastingChecks
from tests.chaos.ledger import grouped

BROKER_BATCH = 10
# Outcomes of a run after which another is expected, with the same number of attempts.
UNFINISHED = "interrupted", "aborted"


def touches(fault, span, settling):
    is_victim = fault.is_on_a_server or fault.node == span.node or {*fault.pids} & {*span.pids}
    last_seen = span.end or span.start + MARGIN
    return is_victim and span.start - MARGIN <= fault.end and fault.start <= last_seen + settling


def name_of(span):
    """Equal unique jobs share a key, so only their ids tell them apart."""
    return span.id if span.kind == "unique" else span.key


def document_of(edit):
    return edit.key.partition(":")[0]


class Checker:
    def __init__(self, ledger, backend):
        self._ledger, self._has_broker = ledger, backend in BROKERS
        # On MongoDB, a client that stalls in a transaction holds up the others' outcomes.
        self._settling = LEASE if backend == "mongodb" else MARGIN
        self._runs, self._calls = ledger.runs, ledger.calls
        self._runs_of = grouped(self._runs, name_of)
        self._edits = grouped((call for call in self._calls if call.kind == "edit"), document_of)

    def breaches(self):
        lasting = LastingChecks(self._ledger, lambda run: self._harms(run, self._settling))
        checks = {
            "lost": self.lost,
            "phantom": self._phantoms,
            "repeated": self._repeats,
            "early": self._early,
            "unique": self._twins,
            "concurrency": self._crowds,
            "rate": self._rushes,
            "join": self._joins,
            "tick": self._ticks,
            "step": lasting.steps,
            "wait": lasting.waits,
            "signal": lasting.signals,
            "child": lasting.children,
            "item": lasting.items,
            "debounce": self._stale_edits,
            "branch": self._branches,
        }
        return [f"{name}: {breach}" for name, check in checks.items() for breach in check()]

    def figures(self):
        tries = self._tries()
        done = [(run.key, it.name) for run in self._runs for it in run.marks if it.what == "did"]
        return {
            "faults": len(self._ledger.faults),
            "accepted": sum(call.outcome == "accepted" for call in self._calls),
            "runs": len(self._runs),
            "runs near no fault": len(self._unharmed(self._runs)),
            "repeats": sum(map(len, tries.values())) - len(tries),
            "steps and items": len(done),
            "of which repeats": len(done) - len(set(done)),
            "signals": sum(signal.outcome == "accepted" for signal in self._ledger.signals),
        }

    def lost(self):
        for call in self._calls:
            if call.outcome == "accepted" and not any(map(self._finished, self._stand_ins(call))):
                yield f"{call} never finished"
        # A call that was in doubt may have stored nothing, but not half of something.
        for name, [run, *_] in self._runs_of.items():
            if run.kind != "edit" and not self._finished(name.partition("/")[0]):
                yield f"{run} began what was never finished"

    def _stand_ins(self, call):
        """The names of the runs that would do this call's work."""
        if call.kind != "edit":
            return [name_of(call)]
        # A call that was in doubt may have reached the store after a later one.
        return (
            other.key
            for other in self._edits[document_of(call)]
            if other.start >= call.start
            or (
                other.outcome != "accepted"
                and any(run.start >= call.start for run in self._runs_of.get(other.key, ()))
            )
        )

    def _tries(self):
        runs = (run for run in self._runs if run.outcome not in UNFINISHED)
        return grouped(runs, lambda run: (name_of(run), run.attempt))

    def _finished(self, name):
        ended = (run for run in self._runs_of.get(name, ()) if run.end)
        ended = (run for run in ended if run.outcome not in UNFINISHED)
        return any(run.outcome != "failed" or run.attempt == ATTEMPTS for run in ended)

    def _harms(self, span, settling=MARGIN):
        return [fault for fault in self._ledger.faults if touches(fault, span, settling)]

    def _unharmed(self, runs, kind=None):
        return [run for run in runs if kind in (None, run.kind) and not self._harms(run)]

    def _phantoms(self):
        for name, calls in grouped(self._calls, name_of).items():
            if name in self._runs_of and all(call.outcome == "refused" for call in calls):
                yield f"{calls[0]} ran all the same"

    def _repeats(self):
        resent = self._resent() if self._has_broker else ()
        charged = Counter()
        for (name, _), runs in self._tries().items():
            if len(runs) == 1 or name in resent:
                continue
            harms = [self._harms(run, self._settling) for run in runs]
            if self._has_broker and harms.count([]) > 1:
                first = harms.index([])
                harms[first] = self._hoards(name, runs[first])
            if harms.count([]) > 1:
                yield f"no fault explains {runs}"
            elif len(faults := {id(fault) for some in harms for fault in some}) == 1:
                charged.update(faults if runs[0].kind != "batched" else ())  # Those share a slot.
        held = SLOTS + BROKER_BATCH * self._has_broker
        for fault in self._ledger.faults:
            workers = 2 if fault.node.startswith("autoscaler") else 1
            if not fault.is_on_a_server and charged[id(fault)] > workers * held:
                yield f"{charged[id(fault)]} jobs for {fault}, which is more than it held"

    def _resent(self):
        """A broker can't tell a message from its twin, which is sent when a confirm is lost."""
        by_jobs = {
            key
            for key, runs in grouped(self._runs, name_of).items()
            if runs[0].kind == "reply"
            for asker in self._runs_of[key.partition("/")[0]]
            if all(asker.start <= run.start for run in runs) and self._harms(asker)
        }
        return by_jobs | {call.key for call in self._calls if self._harms(call)}

    def _hoards(self, name, run):
        """The faults that kept a job in a worker's hands until its broker gave it out again.

        That worker can't know, and may still hand its own copy to the store.
        """
        sent = min((call.start for call in self._calls if call.key == name), default=math.inf)
        return [
            fault
            for fault in self._ledger.faults
            if any(kind in fault.name for kind in ("worker", "autoscaler"))
            and sent <= fault.start <= min(fault.end, run.start) - LEASE / 2
            and run.start <= fault.end + LEASE
        ]

    def _early(self):
        for call in self._calls:
            for run in self._runs_of.get(call.key, ()) if call.kind == "delayed" else ():
                if run.start < call.start + DELAY - ROUNDING:
                    yield f"{run} was not yet due"

    def _twins(self):
        accepted = [c for c in self._calls if c.kind == "unique" and c.outcome == "accepted"]
        for calls in grouped(accepted, lambda call: call.key).values():
            for earlier, later in itertools.pairwise(calls):
                runs = self._runs_of.get(earlier.id, ())
                is_over = any((run.end or run.start) <= later.end for run in runs)
                if runs and later.id != earlier.id and not is_over:
                    yield f"{later} made a job while {earlier.id} was unfinished"

    def _crowds(self):
        for kind in ("narrow", "leaf"):
            runs = [run for run in self._unharmed(self._runs, kind) if run.end]
            steps = sorted([*((run.start, 1) for run in runs), *((run.end, -1) for run in runs)])
            running = itertools.accumulate(step for _, step in steps)
            for (at, _), count in zip(steps, running, strict=True):
                if count > AT_ONCE:
                    yield f"{count} ran at once at {at}"

    def _rushes(self):
        starts = sorted(run.start for run in self._unharmed(self._runs, "paced"))
        for first, extra in zip(starts, starts[PER_PERIOD:], strict=False):
            if extra - first < PERIOD - MARGIN / 2:
                yield f"{PER_PERIOD + 1} started within {extra - first:.2f} s of {first}"

    def _joins(self):
        for run in self._runs:
            if run.kind == "join":
                parts = [f"{run.key}/{number}" for number in range(PARTS)]
                ends = ([r.end for r in self._runs_of.get(part, ()) if r.end] for part in parts)
                if not all(e and min(e) <= run.start for e in ends):
                    yield f"{run} started before its parts had ended"
                elif run.end and run.outcome != parts:
                    yield f"{run} was not given its parts' results"
        for key, runs in self._runs_of.items():
            if runs[0].kind == "join" and len({run.id for run in runs}) > 1:
                yield f"{key} fired twice"

    def _stale_edits(self):
        made = {call.key: call.start for call in self._calls if call.outcome == "accepted"}
        edits = [run for run in self._unharmed(self._runs, "edit") if run.end and run.key in made]
        for runs in grouped(edits, document_of).values():
            for earlier, later in itertools.pairwise(sorted(runs, key=lambda run: run.start)):
                if later.start < earlier.end:
                    yield f"{later} overlapped {earlier}"
                elif made[later.key] < made[earlier.key]:
                    yield f"{later} ran after the newer {earlier}"

    def _branches(self):
        starts = [c for c in self._calls if c.kind == "keyed" and c.outcome == "accepted"]
        for key, calls in grouped(starts, name_of).items():
            if len({call.id for call in calls}) > 1:
                yield f"the key {key} gave two workflows"
        for key, runs in self._runs_of.items():
            if runs[0].kind in ("risky", "branch") and len({run.id for run in runs}) > 1:
                yield f"{key} ran as two jobs: {runs}"
            elif runs[0].kind == "branch":
                parts = [self._runs_of.get(f"{key}/{number}", []) for number in range(2)]
                is_earned = {
                    "success": all(any(r.end and not r.outcome for r in part) for part in parts),
                    "failure": any(r.outcome or self._harms(r) for part in parts for r in part),
                }
                if not all(is_earned[run.outcome] for run in runs if run.end):
                    yield f"{key} took the wrong branch after {parts}"

    def _ticks(self):
        ids = {run.id for run in self._runs if run.kind == "tick"}
        for due, jobs in grouped(ids, self._ledger.ticks.get).items():
            if len(jobs) > 1:
                yield f"{due} made the jobs {jobs}"
