"""What happens after a run that did not succeed."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from duly.model.errors import InvalidJob
from duly.model.units import Duration, moment, seconds, spell, time_left

_LONGEST_DELAY = 3600.0


@dataclass(frozen=True, init=False)
class Retry:
    """How often a job is tried, and for which exceptions.

    `attempts` counts runs, the first included. `backoff` is the first delay, and each later one
    doubles, up to an hour. The defaults spread 10 attempts over about an hour. Or it is a list of
    delays, whose last one repeats.
    """

    attempts: int
    on: tuple[type[BaseException], ...]
    backoff: float | tuple[float, ...]

    def __init__(
        self,
        attempts: int = 10,
        *,
        on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        backoff: Duration | Sequence[Duration] = "7s",
    ) -> None:
        if type(attempts) is not int or attempts < 1:
            raise InvalidJob(
                f"attempts={attempts!r} is not a whole number from 1 up. "
                "It counts the first run, so use 1 for no retries."
            )
        kinds = tuple(on) if isinstance(on, tuple | list) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise InvalidJob(f"on={on!r} must list exception classes, like on=(OSError,).")
        vars(self).update(attempts=attempts, on=kinds, backoff=_read_backoff(backoff))

    def _delay(self, attempt: int, error: BaseException) -> float | None:
        """Seconds until the next attempt, or None if there is to be none."""
        if attempt >= self.attempts or is_any(error, Abort):
            return None
        if not is_only(error, *self.on, RetryIn, Snooze):
            return None
        if (chosen := asked_delay(error, RetryIn)) is not None:
            return chosen
        if isinstance(self.backoff, tuple):
            return self.backoff[min(attempt, len(self.backoff)) - 1]
        doubled = self.backoff * 2.0 ** min(attempt - 1, 40)
        # From the system, since jobs that seed `random` would otherwise all retry in step.
        jitter = 0.75 + int.from_bytes(os.urandom(2)) / 2**17
        return min(doubled, max(_LONGEST_DELAY, self.backoff)) * jitter


class Snooze(Exception):
    """Raise in a job to run it again later, with no attempt charged."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = seconds(delay, "delay")


class RetryIn(Exception):
    """Raise in a job to spend an attempt, and choose when the next one is.

    It takes a duration, a moment, or a Retry-After header as it came. With None, or a header that
    can't be read, the job's `backoff` decides.
    """

    def __init__(self, delay: Duration | datetime | None) -> None:
        super().__init__(delay)
        self.delay = _read_retry_after(delay)

    def __str__(self) -> str:
        if self.delay is not None:
            asked = f"the job asked to be retried in {spell(round(self.delay, 3))}"
        elif self.args[0] is None:
            asked = "the job asked to be retried"
        else:
            asked = f"the job asked to be retried, but {self.args[0]!r:.60} is no duration or date"
        cause = self.__cause__ or (None if self.__suppress_context__ else self.__context__)
        return f"{asked}, after {type(cause).__name__}: {cause}" if cause else asked


class Abort(Exception):
    """Raise in a job to send it to the dead letters at once."""


def is_any(error: BaseException, kind: type[BaseException]) -> bool:
    return any(isinstance(it, kind) for it in _members(error))


def is_only(error: BaseException, *kinds: type[BaseException]) -> bool:
    """Whether it is of these kinds, or is a group in which every exception is."""
    return isinstance(error, kinds) or all(isinstance(it, kinds) for it in _members(error))


def asked_delay(error: BaseException, kind: type[RetryIn | Snooze]) -> float | None:
    """The longest, if tasks that failed together asked for several."""
    delays = [it.delay for it in _members(error) if isinstance(it, kind)]
    return max((it for it in delays if it is not None), default=None)


def _members(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [it for each in error.exceptions for it in _members(each)]
    return [error]


def _read_backoff(backoff: Duration | Sequence[Duration]) -> float | tuple[float, ...]:
    if not isinstance(backoff, list | tuple):
        return seconds(cast(Duration, backoff), "backoff", InvalidJob)
    if not backoff:
        raise InvalidJob("backoff=[] has no delay. List at least one, like ['10s', '1m', '10m'].")
    return tuple(seconds(delay, "backoff", InvalidJob) for delay in backoff)


def _read_retry_after(after: Duration | datetime | None) -> float | None:
    """Text is often another server's, so it must not be able to hide why the job failed."""
    if isinstance(after, str):
        from email.utils import parsedate_to_datetime

        with suppress(ValueError):
            return _read_retry_after(float(after))
        with suppress(ValueError):
            return seconds(after, "delay")
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(after)
            return _read_retry_after(date.replace(tzinfo=date.tzinfo or UTC))
        return None
    if isinstance(after, datetime):
        return max(moment(after, "delay") - time.time(), 0)
    return None if after is None else time_left(after, "delay")
