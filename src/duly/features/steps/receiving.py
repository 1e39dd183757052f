"""`receive`: taking a job's next signal of a name, or waiting for it."""

import math

from msgspec.structs import replace

from duly.features.steps import inbox, values
from duly.features.steps.failures import Failures
from duly.features.steps.inbox import Signal
from duly.features.steps.journal import Journal
from duly.model.changes import Put
from duly.model.codec import Codec, SerializationError
from duly.model.errors import InvalidArguments, Timeout
from duly.model.ids import new_id
from duly.model.steps import Records, Saved, StepId, Wait
from duly.model.units import spell
from duly.runtime.operations import Operation
from duly.stores.protocol import ALL
from duly.stores.requests import ReadPrefixes, ReadRecords, ReadTime


class Receiver:
    def __init__(self, journal: Journal, failures: Failures) -> None:
        self._journal = journal
        self._failures = failures
        self._unread: dict[str, dict[str, Signal]] = {}  # By name, and then by key.
        self._taken: set[str] = set()

    def receive(
        self, name: str, codec: Codec, timeout: float | None
    ) -> Operation[tuple[StepId, str]]:
        journal = self._journal
        step = yield from journal.begin("receive", name)
        self._failures.replay(step)
        if not (result := journal.find(step, "result")):
            state = journal.find(step, "state") or (yield from self._begin(step, codec, timeout))
            with self._failures.noting(step):
                result = yield from self._take(state, codec)
        if result.timed_out:
            when = f"within {spell(timeout)}" if timeout else "in time"
            raise Timeout(f"No signal {name!r} came {when}.")
        return step, result.value

    def _begin(self, step: StepId, codec: Codec, timeout: float | None) -> Operation[Saved]:
        journal, until = self._journal, None
        journal.check_room(step)
        if timeout is not None:
            until = round((yield from journal.ask(ReadTime())) + timeout, 3)
        journal.record(
            state := journal.new(step, "state", until=until, expects=values.spelt(codec))
        )
        return state

    def _take(self, state: Saved, codec: Codec) -> Operation[Saved]:
        journal, job, name = self._journal, self._journal.job, state.step.name
        if result := (yield from self._first_that_fits(state, codec)):
            return result
        # The time first, so that no signal which came before the deadline is overlooked.
        is_late = state.until is not None and (yield from journal.has_passed(state.until))
        [records] = yield from journal.ask(ReadPrefixes((inbox.prefix_of(job.id),), ALL))
        revision = records.get(inbox.revision_key(job.id))
        self._unread = _by_name(inbox.signals_in(job.id, records))
        if result := (yield from self._first_that_fits(state, codec)):
            return result
        if is_late:
            return (yield from self._end(state, {}, timed_out=True))
        journal.defer(journal.record(state))
        wait = Wait(f"the signal {name!r}", state.until, inbox.lane_of(job.id, name))
        wait.masked_signal = state.masked_name
        wait.changes.append(Put(inbox.revision_key(job.id), new_id(), expect=revision))
        if state.until is not None:
            wait.changes.append(inbox.time_out(job.id, name, job.queue, state.until))
        journal.suspend(wait)

    def _first_that_fits(self, state: Saved, codec: Codec) -> Operation[Saved | None]:
        """One that doesn't fit fails one run. It stays unread, as the type may be at fault."""
        journal, deadline = self._journal, math.inf if state.until is None else state.until
        unread = self._unread.get(state.step.name, {})
        for signal in [*unread.values()]:
            if signal.sent > deadline or signal.key in self._taken:
                continue
            self._taken.add(signal.key)  # Before any wait, as a concurrent call may want it too.
            text, keys = signal.value, [signal.key]
            if text == inbox.APART:
                [text] = yield from journal.ask(ReadRecords((signal.value_key,)))
                keys.append(signal.value_key)
            try:
                codec.decode(text.encode(), dry=True)
            except SerializationError as error:
                self._taken.remove(signal.key)
                if signal.key not in self._reported(state.step.name):
                    journal.defer(
                        journal.record(replace(state, misfits=[*state.misfits, signal.key]))
                    )
                    raise InvalidArguments(
                        f"A signal {signal.name!r} does not fit {values.spelt(codec)}: "
                        f"{values.masked(error, text)}. It is kept unread. Send one that fits, "
                        "which the job's next attempt will take, or deploy a type that fits this."
                    ) from None
            else:
                del unread[signal.key]
                return (yield from self._end(state, dict.fromkeys(keys), value=text))
        return None

    def _reported(self, name: str) -> set[str]:
        saved = [*self._journal.saved.values()]
        return {key for it in saved if it.step.name == name for key in it.misfits}

    def _end(self, state: Saved, records: Records, **fields: object) -> Operation[Saved]:
        journal = self._journal
        if state.until is not None:
            records[inbox.wake_up_key(journal.job.id, state.until)] = None
        result = journal.new(state.step, "result", **fields)
        yield from journal.save(records | journal.record(result))
        return result


def _by_name(signals: list[Signal]) -> dict[str, dict[str, Signal]]:
    found: dict[str, dict[str, Signal]] = {}
    for signal in signals:
        found.setdefault(signal.name, {})[signal.key] = signal
    return found
