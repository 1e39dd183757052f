"""The checks of steps, sleeps, signals, children and loops. Each yields its breaches."""

import itertools
from typing import NamedTuple

from tests.chaos.constants import ITEMS, ROUNDING, SIGNALS, SLEEP, TIME_OUT
from tests.chaos.ledger import Span, grouped


class Event(NamedTuple):
    at: float
    value: object
    run: Span


def leaves_below(key):
    return [f"{key}/0", f"{key}/1"] if "/" in key else [f"{key}/0", *leaves_below(f"{key}/1")]


class LastingChecks:
    def __init__(self, ledger, harms):
        """`harms` gives the faults that touched a run."""
        self._harms = harms
        self._runs = ledger.runs
        self._signals = grouped(ledger.signals, lambda signal: signal.key)
        self._events = {"reached": {}, "did": {}, "passed": {}}  # Then by job and name.
        marks = [(mark, run) for run in self._runs for mark in run.marks]
        for mark, run in sorted(marks, key=lambda pair: pair[0].at):
            events = self._events[mark.what].setdefault((run.key, mark.name), [])
            events.append(Event(mark.at, mark.value, run))
        self._reached, self._did, self._passed = self._events.values()

    def steps(self):
        for where, passes in self._passed.items():
            if len({str(it.value) for it in passes}) > 1:
                yield f"{where} gave {[it.value for it in passes]} to different runs"
        for where, tries in self._did.items():
            if sum(not self._harms(it.run) for it in tries) > 1:
                yield f"no fault explains the {len(tries)} tries of {where}"
            for saved in self._passed.get(where, ())[:1]:
                if saved.value not in {it.value for it in tries}:
                    yield f"{where} gave a result that it never returned"
                for it in tries:
                    if it.at > saved.at and not self._was_frozen(it, saved.at):
                        yield f"{where} ran again after it was saved, in {it.run}"

    def _was_frozen(self, event, moment):
        """Whether it froze on the brink of a step, which its successor then took at `moment`."""
        return any(
            fault.name.startswith("freeze")
            and not fault.is_on_a_server
            and event.run.start <= fault.start + 0.1 <= moment
            and event.at <= fault.end + 0.5
            for fault in self._harms(event.run)
        )

    def waits(self):
        for where, [first, *_] in self._reached.items():
            length = SLEEP if where[1] == "sleep" else TIME_OUT
            for end in self._passed.get(where, ())[:1]:
                if end.value is None and end.at < first.at + length - ROUNDING:
                    yield f"{where} ended after {end.at - first.at:.3f} s"

    def signals(self):
        for key in {run.key for run in self._runs if run.kind == "listener"}:
            sent = self._signals.get(key, [])  # Each one's value is its place here.
            accepted = [n for n, signal in enumerate(sent) if signal.outcome == "accepted"]
            received = []
            for where in ((key, f"receive {number}") for number in range(SIGNALS)):
                if where not in self._passed:
                    break
                unread = [number for number in accepted if number not in received]
                if (number := self._passed[where][0].value) is None:
                    deadline = self._reached[where][0].at + TIME_OUT - ROUNDING
                    if unread and sent[unread[0]].end < deadline:
                        yield f"{where} timed out, though {sent[unread[0]]} was in time"
                elif number in received:
                    yield f"{where} got signal {number} again"
                elif number >= len(sent) or sent[number].outcome == "refused":
                    yield f"{where} got signal {number}, which was not sent"
                elif unread and unread[0] < number:
                    yield f"{where} got signal {number} before signal {unread[0]}"
                received.append(number)

    def children(self):
        family = grouped((r for r in self._runs if r.kind in ("parent", "leaf")), lambda r: r.key)
        for key, runs in family.items():
            if len({run.id for run in runs}) > 1:
                yield f"{key} was started twice"
            for gathered in self._passed.get((key, "children"), ())[:1]:
                if gathered.value != leaves_below(key):
                    yield f"{key} was given {gathered.value}"
                for leaf in leaves_below(key):
                    if not any(run.end and run.end <= gathered.at for run in family.get(leaf, ())):
                        yield f"{key} went on before {leaf} had ended"

    def items(self):
        for key in {r.key for r in self._runs if r.kind == "loop" and r.end and not r.outcome}:
            tries = [self._did.get((key, f"item {item}")) for item in range(ITEMS)]
            if None in tries:
                yield f"{key} skipped item {tries.index(None)}"
            elif any(a[0].at > b[0].at for a, b in itertools.pairwise(tries)):
                yield f"{key} took its items out of order"
