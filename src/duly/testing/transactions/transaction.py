"""What has been enqueued or sent in one connection's open transaction."""

import itertools
import re
from dataclasses import dataclass, field

from duly.client.core import Core
from duly.client.enqueue import EnqueueBatch
from duly.client.signals import OutgoingSignal

Write = EnqueueBatch | OutgoingSignal
_numbers = itertools.count(1)
_SAVEPOINT = re.compile(
    r"""\s*(SAVEPOINT|RELEASE|ROLLBACK(?:\s+WORK|\s+TRANSACTION)?\s+TO)\s+(?:SAVEPOINT\s+)?
    (?:["`'](.+?)["`']|(\w+))""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(eq=False)
class Pending:
    core: Core
    write: Write
    awaited: int = 0  # Commits. Under Django, there may be one for each database.
    is_dropped: bool = False
    number: int = field(default_factory=_numbers.__next__)


class Transaction:
    """It is used again for the connection's next one."""

    def __init__(self) -> None:
        self.writes: list[Pending] = []
        self._savepoints: list[tuple[str, int]] = []  # With how many writes came before.

    def add(self, pending: Pending) -> None:
        pending.awaited += 1
        self.writes.append(pending)

    def commit(self) -> None:
        for pending in self.writes:
            pending.awaited -= 1
        self.writes, self._savepoints = [], []

    def rollback(self) -> None:
        self._keep(0)
        self._savepoints = []

    def drop_after(self, number: int) -> None:
        while self.writes and self.writes[-1].number > number:
            self.writes.pop().is_dropped = True

    def follow_savepoints(self, sql: object) -> bool:
        """Says whether the statement was about one."""
        if not (isinstance(sql, str) and (match := _SAVEPOINT.match(sql))):
            return False
        verb, name = match[1].upper(), (match[2] or match[3]).lower()
        if verb == "SAVEPOINT":
            self._savepoints.append((name, len(self.writes)))
            return True
        # One that is not known was made before the first write, and so before all that are.
        known = self._savepoints
        at = max((n for n, (other, _) in enumerate(known) if other == name), default=-1)
        if verb == "RELEASE":
            del known[max(at, 0) :]
        else:
            self._keep(known[at][1] if at >= 0 else 0)
            del known[at + 1 :]
        return True

    def _keep(self, count: int) -> None:
        while len(self.writes) > count:
            self.writes.pop().is_dropped = True
