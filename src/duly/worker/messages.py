"""What a supervisor and its child say to each other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from duly.model.queues import Catalog, Queue
from duly.worker.plan import Plan


class _Message(Struct, tag=True):
    pass


class Loaded(_Message):
    """The child has imported the app. This is all that the supervisor ever knows of it."""

    url: str
    namespace: str
    catalog: Catalog
    import_time: float
    folders: list[str]  # Those that the app's code is in.
    history: float | None  # How long it is kept.
    # Where its interpreter keeps its static data, as it does small numbers and the GIL.
    interpreter_data: int = msgspec.field(default_factory=lambda: id(0))


class Failed(_Message):
    """The child could not import the app, or a start hook raised."""

    error: str
    store: tuple[str, str] | None = None  # Its URL and namespace, if an import got that far.


class Started(_Message):
    pass


class Health(_Message):
    is_claiming: bool  # Its exchanges with the store are getting through.
    unhealthy: list[str] = []  # Its periodic tasks that have failed or stalled for too long.
    # For each queue whose slots all wait for other jobs' results, the queues of those jobs.
    waits_for: dict[str, list[str]] = {}
    slot_memory: int = 0  # What its process slots use.


class Quarantine(_Message):
    """The child has claimed a job that must be run by the child that runs no other kind."""

    job_id: str
    is_required: bool  # It may crash its process, and doesn't only need protecting.


class NeedsMainThread(_Message):
    job: str
    error: str


class Retiring(_Message):
    """The child takes no more jobs, and will exit when its last is finished."""

    reason: str


class Finished(_Message):
    """All that is left is the app's stop hooks, and whatever threads it has started."""


class Assignment(_Message):
    """The child has a lease, and may start."""

    owner: str
    worker: str
    plan: Plan
    elsewhere: list[str]  # Jobs that run in other processes, and fill this child's slots.
    is_quarantine: bool  # It claims nothing, and runs the jobs that it is told to take over.
    isolated: set[str]
    addresses: list[str]


class OwnedJobs(_Message):
    """The versions of the jobs that the store says are this child's."""

    versions: dict[str, int]


class TakeOver(_Message):
    job_id: str
    claimant: str


class Isolate(_Message):
    """The names of the jobs that have shown that they need process slots."""

    jobs: set[str]


class DumpStacks(_Message):
    pass


class Freed(_Message):
    """These jobs, which one child claimed and another ran, no longer fill a slot."""

    job_ids: list[str]


class Inherit(_Message):
    queues: list[Queue]


class Pace(_Message):
    """How often to look for jobs while idle, given the other workers that do."""

    look_every: float


class Quiet(_Message):
    """Take no more jobs, and with `leave`, exit once the running ones are finished."""

    leave: bool


class Halt(_Message):
    """Tell every job to stop, and exit."""


Report = (
    Loaded | Failed | Started | Health | Quarantine | NeedsMainThread | Freed | Retiring | Finished
)
Order = (
    Assignment | OwnedJobs | TakeOver | Isolate | DumpStacks | Freed | Inherit | Pace | Quiet | Halt
)

_decode = msgspec.msgpack.Decoder(Report | Order).decode


class Channel:
    def __init__(self, descriptor: int, decode: Callable[[bytes], Any] = _decode) -> None:
        self._connection = Connection(descriptor)
        self._decode = decode
        self._sending = threading.Lock()

    def send(self, message: Struct) -> None:
        # The other side's death is noticed by surer means than a failed write.
        with self._sending, suppress(OSError):
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, timeout: float | None = None) -> object:
        """Returns None once the other side is gone."""
        if timeout is not None and not self._connection.poll(timeout):
            raise TimeoutError
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            return None
        return self._decode(data)

    def close(self) -> None:
        self._connection.close()

    def __iter__(self) -> Iterator[object]:
        return iter(self.receive, None)
