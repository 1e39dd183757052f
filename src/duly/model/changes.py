"""The changes that a store can apply.

A group of them is atomic. Every condition is checked against what was stored before the group,
and if one fails, nothing in the group happens. A group names a job or a record at most once.
"""

from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType

from duly.model.jobs import STORED_NAMES, State


class _Change(Struct, tag=True, tag_field="op", omit_defaults=True, gc=False, rename=STORED_NAMES):
    pass


class Put(_Change):
    """Write a record. `expect` is the value that it must have now, or None if it must be absent.

    If it is `optional`, that is checked as its turn comes, and a failure skips only this change.
    """

    key: str
    value: str
    ttl: float | None = None
    expect: str | UnsetType | None = UNSET
    optional: bool = False
    awaited: bool = False  # True if a caller relies on it, so that it must wait for a replica.


class Drop(_Change):
    """Delete a record, on the same condition as `Put`."""

    key: str
    expect: str | UnsetType | None = UNSET
    optional: bool = False


class DropAll(_Change):
    """Delete every record whose key has this prefix. It waits for no caller's transaction."""

    prefix: str


class CountDown(_Change):
    """Subtract one from a record that is a number. At zero, drop it and apply `then`."""

    key: str
    then: "tuple[Put | Release, ...]" = ()


class Release(_Change):
    """Unblock the first jobs of a lane. Each is due now, unless it was due later."""

    lane: str
    count: int = 2**31 - 1


class Transfer(_Change):
    """Move the first jobs of a lane to another lane. They keep their due times.

    It may pass over a job that another transaction has locked, and never waits for one.
    """

    lane: str
    into: str
    count: int


# What a job carries for the store to apply, once, however the job ends. Only an optional change
# may have a condition.
Finalizer = Put | Drop | CountDown | Release


class Insert(_Change):
    """Add a job, if none has its id. It is due after `delay` or at `at`, whichever is later."""

    id: str
    queue: str
    name: str
    payload: bytes = b""
    delay: float = 0
    at: float = 0
    priority: int = 0
    tenant: str = ""
    lane: str = ""  # A job inserted into a lane is blocked from the start.
    meta: str = ""
    finalizers: tuple[Finalizer, ...] = ()
    enqueued: float | None = None  # Now by default. A job from another store keeps its age.
    awaited: bool = True  # False if no caller relies on it, so it need not wait for a replica.


class Contents(Struct, gc=False):
    """The parts of a job that follow from its call."""

    payload: bytes
    priority: int
    tenant: str


class Move(_Change):
    """Change a job's state, if it still has this version. None leaves a field as it is.

    A job moved to `READY` reads as scheduled until it is due. One moved to `RUNNING` needs an
    owner with a lease, and keeps its start time if it was running already.
    """

    id: str
    version: int
    to: State
    delay: float | None = None
    lane: str = ""
    owner: str = ""
    meta: str | None = None
    keep: float | None = None  # How long an ended job stays. None is for ever.
    finalizers: tuple[Finalizer, ...] | None = None
    ended: float | None = None  # When an ended job ended, if that was not now.
    impatient: bool = False  # Be refused, rather than wait for a caller's open transaction.
    contents: Contents | None = None  # A caller relies on these, as on an insert.


class Remove(_Change):
    """Delete a job, if it still has this version."""

    id: str
    version: int


class Owned(_Change):
    """Only a condition: this owner is running the job, whatever its version."""

    id: str
    owner: str


class Admit(_Change):
    """Unblock a lane's first job, if it is due, and write records that must be absent.

    It is alone in its group. It is refused, and does not wait, if a caller's transaction has
    locked that job.
    """

    lane: str
    keys: tuple[str, ...]
    value: str = ""  # Of those records. By default it is the job's id.
    lag: float = 0  # The job becomes due this long ago, unless it was due later.
    meta: str = ""  # A JSON object, whose fields are added to the job's metadata.
    finalizers: tuple[Finalizer, ...] = ()  # Added to the job's own.
    id: str = ""  # If given, the first job must be this one.
    # Prefixes of records whose values name the lanes that are waiting. It is refused if either of
    # the first two under one has another value.
    waiters: tuple[str, ...] = ()
    optional: bool = False  # If the lane is empty, and there is no such record, it does nothing.


class Revoke(_Change):
    """End an owner's lease for good, if it has lapsed or `force` is set.

    The owner stays listed while it holds jobs, so that whoever recovers them may die too.
    Revoking it again, once it holds none, forgets it.
    """

    owner: str
    force: bool = False


class Append(_Change):
    """Add an entry to a job's history. It has no condition, and is never why a write fails.

    The entry is one line of JSON: an array whose first member is the id.
    """

    id: str
    entry: bytes


OnJob = Insert | Move | Remove | Owned  # The changes whose condition reads a job.
Change = OnJob | Finalizer | DropAll | Transfer | Admit | Revoke | Append
Group = Sequence[Change]
