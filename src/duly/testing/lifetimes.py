"""Calling each app's `worker_start` and `worker_stop` hooks, once for a test."""

import gc
import inspect
import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial
from weakref import WeakSet

from duly.client.app import WITH_WORKER_HOOKS, App
from duly.client.core import Core
from duly.runtime import logs
from duly.testing.calling import Piece, Steps, WrongDriver
from duly.worker.executors.start_up import StartUpContext

_in_modules: WeakSet[Core] = WeakSet()


class Lifetimes:
    def __init__(self) -> None:
        self.has_tests_loop = False  # The test's event loop outlasts the hooks, so they run on it.
        self._by_core: dict[Core, Lifetime] = {}

    def of(self, core: Core) -> "Lifetime":
        return self._by_core.get(core) or self._by_core.setdefault(core, Lifetime(core, self))

    def start(self, *, only_plain: bool = False) -> Steps[None]:
        """Every app's, since the test's mocks may come before any sign of which apps it uses."""
        for core in [*WITH_WORKER_HOOKS]:
            yield from self.of(core).start(only_plain)

    def stop(self, *, only_async: bool = False) -> Steps[None]:
        __tracebackhide__ = True
        errors: list[Exception] = []
        for core, lifetime in reversed([*self._by_core.items()]):
            if lifetime.has_async_hooks or not only_async:
                errors += yield from lifetime.stop()
                del self._by_core[core]
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("Hooks failed", errors)


class Lifetime:
    """The failure of a hook is the test's only if the test runs one of that app's jobs."""

    def __init__(self, core: Core, all_apps: Lifetimes) -> None:
        self._core = core
        self._all = all_apps
        self._context = Context()
        self._start_up = StartUpContext(Context())
        self._called = 0  # How many of the start hooks. The test may add more.
        self._error: Exception | None = None
        self._is_used = False
        self._needs_own_loop = False  # An async hook ran there, and may have opened clients.

    @property
    def has_async_hooks(self) -> bool:
        return any(map(inspect.iscoroutinefunction, _hooks(self._core)))

    def piece(self, call: Callable[[], object]) -> Piece:
        """For a job or an outcome hook, which gets the variables that the start hooks set."""
        return self._piece(call, self._start_up.copy(), self._needs_own_loop)

    def start(self, only_plain: bool = False) -> Steps[None]:
        hooks = self._core.hooks.get("worker_start", [])
        while self._called < len(hooks) and not self._error:
            if only_plain and inspect.iscoroutinefunction(hooks[self._called]):
                return
            self._called += 1
            try:
                yield self._hook(hooks[self._called - 1], self._context)
            except WrongDriver:
                self._called -= 1
                raise
            except Exception as error:
                error.add_note("From a worker_start hook.")
                self._error = error
            self._start_up = StartUpContext(self._context.copy())

    def use(self) -> Steps[None]:
        """Before each job."""
        __tracebackhide__ = True
        self._is_used = True
        yield from self.start()
        if self._error:
            raise self._error

    def stop(self) -> Steps[list[Exception]]:
        errors = []
        for hook in () if self._error else self._core.hooks.get("worker_stop", ()):
            try:
                yield self._hook(hook, self._start_up.copy())
            except Exception as error:
                error.add_note("From a worker_stop hook.")
                errors.append(error)
        if self._is_used:
            return errors
        for failure in [self._error] if self._error else errors:
            summary, lines = logs.describe(failure)
            logs.warning("hook failed, in an app that ran no job", error=summary, traceback=lines)
        return []

    def _hook(self, hook: Callable[[], object], context: Context) -> Piece:
        return self._piece(partial(self._call, hook), context, not self._all.has_tests_loop)

    def _call(self, hook: Callable[[], object]) -> object:
        __tracebackhide__ = True
        if inspect.isawaitable(result := hook()):
            self._needs_own_loop = not self._all.has_tests_loop
        return result

    def _piece(self, call: Callable[[], object], context: Context, on_own_loop: bool) -> Piece:
        uses_django = bool(vars(self._core).get("framework_transaction"))
        return Piece(call, context, on_own_loop, uses_django)


def forget_unreachable_apps() -> None:
    """An earlier test's app may still await the collector, which is too slow to run needlessly."""
    if any(not _is_in_module(core) for core in [*WITH_WORKER_HOOKS]):
        gc.collect()


def _hooks(core: Core) -> list[Callable[[], object]]:
    return [*core.hooks.get("worker_start", ()), *core.hooks.get("worker_stop", ())]


def _is_in_module(core: Core) -> bool:
    if core not in _in_modules:
        for module in [*sys.modules.values()]:
            members = [*vars(module).values()] if type(module) is type(sys) else []
            _in_modules.update(it._core for it in members if issubclass(type(it), App))
    return core in _in_modules
