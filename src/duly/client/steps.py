"""What one run's steps share, from the first of them until the run's outcome."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar

from duly.client.core import Core
from duly.client.handle import Handle, Handles
from duly.client.workflow import WorkflowHandle
from duly.features.steps import closing, values
from duly.features.steps.failures import Failures
from duly.features.steps.journal import Journal
from duly.features.steps.loops import Loop
from duly.features.steps.receiving import Receiver
from duly.model import history
from duly.model.codec import Codec, tags
from duly.model.codec.custom import CustomTypes
from duly.model.jobs import Metadata, StoredJob
from duly.model.steps import InvalidStep, Report, Suspended, Wait
from duly.runtime import off_loop
from duly.runtime.run import RunControl

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Steps:
    def __init__(self, core: Core, job: StoredJob, control: RunControl) -> None:
        framework = core.framework_transaction
        self.journal = Journal(job, control, framework.open_block if framework else lambda: None)
        self.failures = Failures(self.journal)
        self.receiver = Receiver(self.journal, self.failures)
        self.run = core.run
        self.arun = core.arun
        self._core = core
        self._custom = _with_handles(core, len(core.custom_types))
        self._in_flight: set[asyncio.Future[None]] = set()
        self._loops: list[Loop] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """An `except Exception` around a step would take a mistake for that step's failure."""
        if isinstance(error, InvalidStep):
            self.journal.fatal = self.journal.fatal or error

    def result_codec(self, name: str, function: Callable[..., Any]) -> Codec:
        _check_callable(f"step({name!r:.200})", function)
        return values.result_codec(function, self._custom)

    def signal_codec(self, name: str, kind: Any) -> Codec:
        try:
            return Codec(kind, self._custom)
        except Exception as error:  # An annotation in a string is code, and may raise anything.
            raise InvalidStep(
                f"receive({name!r:.200}) can't use {kind!r:.60} as its signal's type: {error}. "
                "Give a type that JSON can carry, like receive('approval', bool, timeout='1d')."
            ) from None

    def child_codec(self, job: str) -> Codec:
        """A deploy may have removed the job since it ran."""
        definition = self._core.definitions.get(job)
        return definition.signature.result if definition else Codec(Any, self._custom)

    def loop(self, name: str, source: Callable[..., Any], key: Callable[[Any], Any] | None) -> Loop:
        _check_callable(f"iterate({name!r:.200})", source)
        self.failures.keep_caught()
        codec = values.cursor_codec(source, self._custom)
        self._loops.append(loop := Loop(self.journal, name, codec, key or (lambda item: item)))
        return loop

    async def adecode(self, decode: Callable[[], T], texts: Iterable[str]) -> T:
        """An app's own codec may query its database."""
        uses_codecs = self._custom and any(tags.has_codec(text.encode()) for text in texts)
        return await off_loop.acall(decode) if uses_codecs else decode()

    @asynccontextmanager
    async def in_flight(self) -> AsyncIterator[None]:
        """A call that suspends the job lets concurrent ones finish, or they would be repeated."""
        import asyncio

        self._in_flight.add(ended := asyncio.get_running_loop().create_future())
        try:
            try:
                yield
            finally:
                self._in_flight.remove(ended)
                ended.set_result(None)
        except Suspended:
            await self.finish_calls()
            raise

    async def finish_calls(self) -> None:
        import asyncio

        while self._in_flight and not self.journal.control.saw_stop:
            await asyncio.wait(self._in_flight)

    def report(self, meta: Metadata, error: BaseException | None, has_failed: bool) -> Report:
        """Ends the run. A task or a thread that outlives it can begin no more steps."""
        journal, wait = self.journal, None if error is not None else self.journal.wait
        journal.wait = Wait("its run has ended")
        if wait:
            self.failures.keep_all()
        elif error is not None and not journal.fatal and not journal.control.saw_stop:
            self.failures.drop_causes_of(error)
        for loop in self._loops:
            if loop.scope.was_outlived:
                loop.rewind()
        if wait or has_failed:
            return Report(wait, [])
        saved = [*journal.saved.values()]
        summary = [history.steps(journal.job, meta, saved)] if self._core.history else []
        return Report(None, [*closing.when_done(journal.job, saved), *summary])


@lru_cache(16)
def _with_handles(core: Core, _codecs: int) -> CustomTypes:
    """So that a step can enqueue. It is made again once the app has more codecs."""

    def handles(ids: list[str]) -> Handles:
        (found := Handles(core)).add(ids)
        return found

    custom = CustomTypes()
    custom.add(Handle, attrgetter("id"), partial(Handle, core))
    custom.add(Handles, lambda found: [it.id for it in found], handles)
    custom.add(WorkflowHandle, attrgetter("id"), partial(WorkflowHandle, core))
    custom.update(core.custom_types)
    return custom


def _check_callable(label: str, function: object) -> None:
    if not callable(function):
        raise InvalidStep(
            f"{label} needs a function, and was given a {type(function).__name__}. "
            "Pass the function itself, without calling it, and then any arguments."
        )
