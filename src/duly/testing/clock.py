"""One test's clock."""

import math
import time
from datetime import UTC, datetime


class Moment(datetime):
    """A time read from a `StillClock`. Arithmetic keeps the type, so it can be told apart."""

    def __repr__(self) -> str:
        return repr(datetime.combine(self.date(), self.timetz()))


def moment(timestamp: float) -> Moment:
    return Moment.fromtimestamp(timestamp, UTC)


class StillClock:
    """Moves only when told to, so that a slow machine can't change what a test sees."""

    def __init__(self) -> None:
        self.now = float(math.floor(time.time()))

    def __call__(self) -> float:
        return self.now

    def lead_over(self, at: datetime) -> float:
        """What makes `datetime.now()` plus an hour an hour from here.

        A time with no fraction of a second was written out, and means what it says.
        """
        return 0 if isinstance(at, Moment) or not at.microsecond else self.now - time.time()
