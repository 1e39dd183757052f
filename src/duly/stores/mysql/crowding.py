"""Having workers take turns at claiming, once they are slowing each other down.

A claim passes over each row that another has locked, and each that InnoDB has yet to purge. With
dozens at once the purge falls behind, so claims get ever slower, and heartbeats wait for them.
"""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pymysql.constants import ER

from duly.stores.mysql.connection import MysqlConnection
from duly.stores.mysql.transaction import STALL_TIMEOUT

AT_ONCE = 4  # For each queue.
_LONGEST_WAIT = 1  # Then a claim goes ahead: its safety never rests on its turn.
# In seconds, and as a multiple of the quickest, since a distant worker's claims are always slow.
_SLOW, _SLOWER = 0.05, 5


class Crowding:
    def __init__(self, namespace: str) -> None:
        self.is_crowded = False
        self._namespace = namespace
        self._quickest = math.inf

    def note(self, took: float) -> None:
        self._quickest = min(self._quickest, took)
        self.is_crowded = took > max(_SLOW, _SLOWER * self._quickest)

    @contextmanager
    def turn(self, connection: MysqlConnection, queue: str) -> Iterator[list[str]]:
        """For one transaction. If that fails its connection is closed, which frees the lock.

        Gives the statements to send with the commit, so that a stall after it holds no lock.
        """
        started = time.monotonic()
        lock = self._take(connection, queue) if self.is_crowded else None
        yield [f"DO RELEASE_LOCK({lock})"] if lock else []
        self.note(time.monotonic() - started)

    def _take(self, connection: MysqlConnection, queue: str) -> str | None:
        place = connection.literal(f" {self._namespace} {queue}")
        number = random.randrange(AT_ONCE)
        lock = f"concat('duly ', crc32(concat(database(), {place})), ' {number}')"
        sql = f"SET wait_timeout = {STALL_TIMEOUT}; SELECT GET_LOCK({lock}, {_LONGEST_WAIT})"
        rows = connection.ask(sql, ignoring=[ER.NOT_SUPPORTED_YET])  # Galera may have no such lock.
        return lock if rows and rows[0][0] else None
