"""A function that can also be enqueued."""

import functools
import time
from datetime import datetime
from typing import Generic, ParamSpec, TypeVar

from msgspec.structs import replace

from duly.api.core import Core, Definition
from duly.api.handle import Handle
from duly.api.sending import Call, Options, asend, send
from duly.model.errors import InvalidArguments
from duly.model.units import LONGEST, Duration, seconds

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Returned = TypeVar("Returned", covariant=True)


class Enqueuer(Generic[P, R]):
    """A job, and the options to enqueue it with."""

    def __init__(self, core: Core, definition: Definition, options: Options) -> None:
        self._core = core
        self._definition = definition
        self._options = options

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Store the job, or raise within 5 seconds."""
        [insert] = send(self._core, [self.prepare(*args, **kwargs)])
        return Handle(self._core, insert.id)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        [insert] = await asend(self._core, [self.prepare(*args, **kwargs)])
        return Handle(self._core, insert.id)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Check the arguments now, for `app.enqueue_many` to store."""
        payload = self._definition.signature.pack(args, kwargs)
        return Call(self._core, self._definition, self._options, args, kwargs, payload)

    def with_options(
        self,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int | None = None,
        connection: object = None,
    ) -> "Enqueuer[P, R]":
        """`priority` runs from -10 to 10, and higher goes first within the job's queue.

        With `connection`, the job is part of that connection's transaction, which you commit.
        """
        options = self._options
        if delay is not None and at is not None:
            raise InvalidArguments("Both delay= and at= say when the job is due. Give only one.")
        if delay is not None:
            options = replace(options, delay=seconds(delay, "delay"), at=0)
        if at is not None:
            options = replace(options, delay=0, at=_moment(at))
        if priority is not None:
            if not isinstance(priority, int) or isinstance(priority, bool) or abs(priority) > 10:
                raise InvalidArguments(
                    f"priority={priority!r} must be a whole number from -10 to 10."
                )
            options = replace(options, priority=int(priority))
        if connection is not None:
            options = replace(options, connection=connection)
        return Enqueuer(self._core, self._definition, options)


class Job(Enqueuer[P, R], Generic[P, R, Returned]):
    """What `@app.job` makes. Calling it calls the function, here and now."""

    def __init__(self, core: Core, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        super().__init__(core, definition, Options())
        self.name = definition.name
        self.queue = definition.queue

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        returned: Returned = self._definition.function(*args, **kwargs)
        return returned

    def __repr__(self) -> str:
        return f"<job {self.name} on {self.queue}>"


def _moment(at: datetime) -> float:
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise InvalidArguments(
            f"at={at!r} needs to be a datetime with a time zone, since a naive one could mean "
            "any hour. Add one, like tzinfo=datetime.UTC, or use delay=."
        )
    if at.timestamp() > time.time() + LONGEST:
        raise InvalidArguments(f"at={at.isoformat()} is over 100 years away. Check the year.")
    return max(at.timestamp(), 0)
