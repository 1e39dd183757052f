"""Recording in the store why this worker can't start, and removing that once one has."""

import math
import os
from collections.abc import Callable

from msgspec.structs import replace

from duly.client.loading import module_of
from duly.features.crashes import CRASH_STORE, Crash
from duly.model.errors import Error
from duly.model.keys import CRASH
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask
from duly.stores import open_store, resolve
from duly.stores.protocol import Store
from duly.stores.records import parse
from duly.worker.plan import Request


class CrashReports:
    def __init__(self, app: str, request: Request) -> None:
        self.address: tuple[str, str] | None = None  # The store's URL and namespace, once known.
        self.store: Store | None = None  # Once it is open.
        self._given = os.environ.pop(CRASH_STORE, "")  # Jobs are not to inherit it.
        self._module = module_of(app)
        self._scope = Crash("", request.pool, sorted({name for name, _ in request.queues}))
        self._pending: list[Callable[[], None]] = []
        self._task = PeriodicTask("crash reports", self._step, timing.HEARTBEAT).start(math.inf)

    def failed(self, error: str) -> None:
        self._pending = [lambda: self._record(error)]
        self._task.hurry()

    def started(self, queues: list[str]) -> None:
        self._pending = [lambda: self._clear(queues)]
        self._task.hurry()

    def finish(self, timeout: float) -> None:
        self._task.finish(timeout)

    def _step(self) -> float:
        pending = self._pending  # The main loop replaces the list, and never changes it.
        if pending:
            pending[0]()
            pending.clear()
        return math.inf

    def _record(self, error: str) -> None:
        crash = replace(self._scope, error=error)
        if self.address:
            url, namespace = self.address
        elif self._given:
            namespace, _, url = self._given.partition(" ")
        elif url := os.environ.get("DULY_URL", ""):
            namespace, crash.module = "default", self._module
        else:
            return
        try:
            store = self.store or open_store(resolve(url), namespace)
            crash.repeated = store.record(crash.key) is not None
            store.apply([crash.put()])
        except Error as reason:  # The store may be the very cause. The next crash tries again.
            logs.info("the crash was not recorded in the store", reason=str(reason))

    def _clear(self, queues: list[str]) -> None:
        assert self.store
        found = (parse(key, text, Crash) for key, text in self.store.records(CRASH).items())
        ours = (
            it for it in found if it and not it.from_platform and it.module in ("", self._module)
        )
        if drops := [it.drop() for it in ours if it.is_mended_by(self._scope.pool, queues)]:
            self.store.apply(drops)
