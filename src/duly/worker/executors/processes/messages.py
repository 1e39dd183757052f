"""What a child and its process slots say to each other."""

import signal
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from duly.model.history import LogLine
from duly.model.jobs import Progress, StoredJob
from duly.model.steps import Records, Report
from duly.runtime.run import Awaited
from duly.worker.executors.batch import Contents
from duly.worker.executors.task import Raised
from duly.worker.plan import Plan

# Tells a slot to look at its row of the table. Its default is to do nothing, and a process with no
# terminal has no other use for it. SIGALRM is left to the job.
LOOK_AT_TABLE = signal.SIGWINCH


class SlotSettings(Struct, frozen=True):
    """What every slot of one child needs."""

    app: str
    folder: str  # Where the app was imported from. A job may have changed to another since.
    log_level: int
    owner: str
    plan: Plan
    table_file: int
    rpc_socket: int


class _Message(Struct, tag=True, omit_defaults=True):
    pass


class Ready(_Message):
    error: str = ""  # Why it could not start.


class RunJob(_Message):
    job: StoredJob
    slot: int
    hooks: set[str]  # The moments that have hooks, for which the slot must send something.


class Leave(_Message):
    """Call the app's stop hooks, and exit."""


class Began(_Message):
    """The function is about to be called for these: the job, or a batch's items."""

    jobs: Sequence[StoredJob]


class Update(_Message):
    job_id: str
    progress: Progress | None
    awaited: Awaited | None
    deferred: Records | None


class Ran(_Message):
    """The fields of a `Task` that running it sets."""

    started: float
    finished: float
    saw_stop: bool = False
    was_interrupted: bool = False  # By either kind of time-out.
    decode_error: tuple[Literal["corrupt", "mismatch"], str] | None = None
    limit_lane: str = ""
    unrun_reason: str | None = None
    encoded_result: str | None = None
    plain_result: str | None = None
    encode_error: str | None = None
    raised: Raised | None = None
    log_lines: list[LogLine] = []
    deferred: Records | None = None
    report: Report | None = None
    learnt: list[str] = []  # The secrets in its results and signals.
    contents: Contents | None = None  # Of a batch.
    pickled: bytes = b""  # The result or the exception, if a hook needs it.


decode = msgspec.msgpack.Decoder(Ready | RunJob | Leave | Began | Update | Ran).decode
