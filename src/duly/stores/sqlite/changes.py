"""Applying a group of changes inside a transaction."""

from collections.abc import Sequence

import msgspec
from msgspec import UNSET

from duly.model.jobs import ENDED, State
from duly.stores.changes import (
    Change,
    CountDown,
    Drop,
    Ending,
    Group,
    Insert,
    Move,
    Put,
    Release,
    Remove,
    Revoke,
)
from duly.stores.protocol import to_milliseconds
from duly.stores.sqlite.database import Transaction
from duly.stores.sqlite.rows import UNEXPIRED, leased, record

_decode_ending = msgspec.json.Decoder(tuple[Ending, ...]).decode

_UNBLOCK = """
    UPDATE $jobs SET version = version + 1, lane = '', due = max(due, ?1), at = max(due, ?1),
        state = iif(due > ?1, 'scheduled', 'ready')
    WHERE state = 'blocked' AND {} RETURNING queue"""
_FIRST_OF_LANE = """rowid IN (
    SELECT rowid FROM $jobs WHERE state = 'blocked' AND lane = ?2 ORDER BY at, id LIMIT ?3)"""


_REMOVE_PLAIN = """
    DELETE FROM $jobs WHERE (id, version) IN (SELECT key, value FROM json_each(?))
        AND +owner = ? AND ending IS NULL
    RETURNING id"""


def settle(db: Transaction, outcomes: Sequence[Group], owner: str) -> list[int]:
    """Returns the positions of the outcomes that were refused."""
    # Nearly every outcome is "done, and keep nothing", so one statement tries those that lead.
    leading: dict[str, int] = {}
    for group in outcomes:
        if len(group) != 1 or not isinstance(change := group[0], Remove) or change.id in leading:
            break
        leading[change.id] = change.version
    gone = (
        set(db.column(_REMOVE_PLAIN, msgspec.json.encode(leading).decode(), owner))
        if leading
        else set()
    )
    settled = {position for position, job_id in enumerate(leading) if job_id in gone}
    return [
        n for n, group in enumerate(outcomes) if n not in settled and not apply(db, group, owner)
    ]


def apply(db: Transaction, group: Group, owner: str | None = None) -> bool:
    for change in group:
        if not _holds(db, change, owner):
            return False
    for ending in [ending for change in group for ending in _write(db, change)]:
        _write(db, ending)
    return True


def _holds(db: Transaction, change: Change, owner: str | None) -> bool:
    match change:
        case Move(to=State.RUNNING) if not leased(db, change.owner):
            return False
        case Remove() | Move() | Insert():
            sql = f"SELECT version, owner FROM $jobs WHERE id = ? AND {UNEXPIRED}"
            found = db.row(sql, change.id, db.now)
            if isinstance(change, Insert):
                return not found
            return (
                bool(found)
                and found[0] == change.version
                and (not owner or found[1] in ("", owner))
            )
        case Put() | Drop():
            return change.expect is UNSET or change.expect == record(db, change.key)
        case Revoke(force=False):
            sql = "SELECT 1 FROM $owners WHERE id = ? AND NOT revoked AND expires > ?"
            return not db.row(sql, change.owner, db.now)
    return True


def _write(db: Transaction, change: Change) -> Sequence[Ending]:
    """Returns the ending of a job that this change ended."""
    match change:
        case Remove():
            return _ending(db.value("DELETE FROM $jobs WHERE id = ? RETURNING ending", change.id))
        case Insert():
            _insert(db, change)
        case Move():
            return _move(db, change)
        case Put():
            sql = "INSERT OR REPLACE INTO $records VALUES (?, ?, ?)"
            db.rows(sql, change.key, db.after(change.ttl), change.value)
        case Drop():
            db.rows("DELETE FROM $records WHERE key = ?", change.key)
        case CountDown() if (value := record(db, change.key)) is not None:
            if int(value) > 1:
                db.rows("UPDATE $records SET value = value - 1 WHERE key = ?", change.key)
            else:
                _write(db, Drop(change.key))
                db.woken.update(db.column(_UNBLOCK.format("id = ?2"), db.now, change.job))
        case Release():
            sql = _UNBLOCK.format(_FIRST_OF_LANE)
            db.woken.update(db.column(sql, db.now, change.lane, change.count))
        case Revoke():
            db.rows("UPDATE $owners SET revoked = 1 WHERE id = ?", change.owner)
            if not db.row(
                "SELECT 1 FROM $jobs WHERE state = 'running' AND owner = ?", change.owner
            ):
                db.rows("DELETE FROM $owners WHERE id = ?", change.owner)
    return ()


def _insert(db: Transaction, new: Insert) -> None:
    due = max(db.now + to_milliseconds(new.delay), to_milliseconds(new.at))
    state = "blocked" if new.lane else "scheduled" if due > db.now else "ready"
    db.woken.add(new.queue)
    db.rows("DELETE FROM $jobs WHERE id = ?", new.id)  # One that expired and awaits its purge.
    db.rows(
        "INSERT INTO $jobs VALUES (?, 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, '', NULL, ?, ?, ?)",
        *(new.id, state, new.queue, new.name, db.now, due, due, new.priority, new.tenant),
        *(new.lane, _dump(new.ending), new.trail, new.payload),
    )


def _move(db: Transaction, move: Move) -> Sequence[Ending]:
    sql = "SELECT queue, state, due + 0, at + 0, ending FROM $jobs WHERE id = ?"
    queue, was, due, at, ending = db.row(sql, move.id)
    if move.to is State.READY:
        db.woken.add(queue)
    if move.delay is not None:
        due = db.after(move.delay)
    if move.ending is not None:
        ending = _dump(move.ending)
    if move.to in (State.READY, State.BLOCKED):
        at = due
    elif not move.to == was == State.RUNNING:
        at = db.now
    state = "scheduled" if move.to is State.READY and due > db.now else move.to.value
    ended = move.to in ENDED
    db.rows(
        """UPDATE $jobs SET version = version + 1, state = ?, due = ?, at = ?, lane = ?, owner = ?,
            expires = ?, ending = ?, trail = coalesce(?, trail) WHERE id = ?""",
        *(state, due, at, move.lane, move.owner, db.after(move.keep)),
        *(None if ended else ending, move.trail, move.id),
    )
    return _ending(ending) if ended else ()


def _dump(ending: Sequence[Ending]) -> str | None:
    return msgspec.json.encode(ending).decode() if ending else None


def _ending(text: str | None) -> Sequence[Ending]:
    return _decode_ending(text) if text else ()
