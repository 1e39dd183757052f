"""Waiting for a replica to have a write, so that a failover can't lose it.

One command follows the write in its round trip. It is WAIT if the last write found a replica, and
otherwise one that shows a replica that has attached since: ROLE, or INFO, which costs the server
more. Only a change costs another round trip.
"""

import math
import re
import time

from redis import ResponseError
from redis.exceptions import NoPermissionError

from duly.stores.backoff import CallError
from duly.stores.redis.errors import IS_REPLICA
from duly.stores.redis.info import Info, has_replica, parse_info, replicas_in
from duly.stores.redis.node import Command
from duly.stores.redis.session import Session

# It is short and repeated, so that a replica that has left, or a failover, is noticed soon.
_WAIT: Command = ("WAIT", 1, 250)
_INFO: Command = ("INFO", "replication")
_ROLE: Command = ("ROLE",)
_POLL = 0.05
_RECHECK_AFTER = 10.0
_REPL_TIMEOUT = 60.0  # By default, a primary drops a replica that has been silent for this long.
_APPROVAL_LASTS = 15.0  # The time between two durability checks, plus that of one call.

STALLED = "Check the replica and its link, or detach it."
CUT_OFF = "Check the replica's link to its primary, or shut the replica down."


def lacks_wait(reply: object) -> bool:
    """Whether this reply to WAIT says that the user or the service doesn't have the command."""
    absent = r"(?i)unknown command|unsupported|not (supported|allowed|available)|disabled"
    return isinstance(reply, NoPermissionError) or (
        isinstance(reply, ResponseError) and bool(re.search(absent, str(reply)))
    )


class Replication:
    """Threads share one without a lock: a stale guess only costs a round trip."""

    def __init__(self) -> None:
        self._expected = False
        self._is_alone = False  # INFO has said that there is no replica.
        self._has_role = True
        self._needed_until = 0.0
        self._unconfirmed_since = math.inf
        self._skip_until = 0.0

    def learn(self, info: Info) -> None:
        """Takes the INFO of a durability check, which may have passed only thanks to a replica."""
        if found := has_replica(info):
            self._expected = True
        self._is_alone = found is False
        if info.get("aof_enabled") != "0":
            self._needed_until = 0
        elif found:
            self._needed_until = time.monotonic() + _APPROVAL_LASTS

    def command(self) -> Command:
        if time.monotonic() < self._skip_until:
            return ()
        if self._expected:
            return _WAIT
        return _ROLE if self._is_alone and self._has_role else _INFO

    def confirm(self, session: Session, command: Command, reply: object) -> None:
        if command is _ROLE and self._is_still_alone(session, reply):
            return
        if command is _WAIT and self._is_confirmed(session, reply):
            return
        info = parse_info(reply if command is _INFO else session.ask(_INFO))
        self._is_alone = has_replica(info) is False
        written = int(info.get("master_repl_offset", 0))
        while reason := self._reason_to_wait(session, info):
            if session.is_late:
                raise CallError(f"took the write, but a failover could lose it: {reason}")
            if self._is_confirmed(session, reply := session.ask(_WAIT)):
                return
            if lacks_wait(reply):
                if not written:
                    self._stop_checking()
                    return
                time.sleep(_POLL)  # Without WAIT, a replica reports its offset once a second.
            info = parse_info(session.ask(_INFO))
            if written and any(it.online and it.offset >= written for it in replicas_in(info)):
                return
        self._expected = False
        # Where INFO is denied, the only sign of a replica is that it answers.
        if has_replica(info) is None and not self._is_confirmed(session, session.ask(_WAIT)):
            self._stop_checking()

    def _is_still_alone(self, session: Session, role: object) -> bool:
        """Whether a reply to ROLE leaves no reason to wait. If there may be one, INFO tells."""
        match role:
            case [b"master", _, []]:
                return time.monotonic() >= self._needed_until and not session.standbys()
            case ResponseError():
                self._has_role = False
        return False

    def _is_confirmed(self, session: Session, reply: object) -> bool:
        if lacks_wait(reply):
            return False
        if isinstance(reply, ResponseError):
            raise session.node.explain(reply)
        if reply:
            self._expected, self._unconfirmed_since = True, math.inf
            session.locator.forget_standbys()
        else:
            self._unconfirmed_since = min(self._unconfirmed_since, time.monotonic())
        return bool(reply)

    def _reason_to_wait(self, session: Session, info: Info) -> str | None:
        if info.get("role") == "slave":  # One that takes writes, and drops them at its next sync.
            raise CallError(f"took the write, and may drop it. {IS_REPLICA}", transient=True)
        now, found = time.monotonic(), has_replica(info)
        if found is None:
            found = self._expected and now < self._unconfirmed_since + _REPL_TIMEOUT
        if found:
            session.locator.forget_standbys()
            return f"no replica has confirmed it. {STALLED}"
        if now < self._needed_until:
            return "its replica has left, and appendonly is off. Bring the replica back."
        if (session.standbys() or 0) > len(replicas_in(info)):
            return f"a replica that could be promoted is cut off from it. {CUT_OFF}"
        return None

    def _stop_checking(self) -> None:
        """For a server that won't say what its replicas have. `health` reports it as unknown."""
        self._skip_until = time.monotonic() + _RECHECK_AFTER
