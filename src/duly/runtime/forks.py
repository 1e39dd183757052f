"""State that a forked child must not share with its parent, such as connections and locks."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Calling it gives this process's value, which is created at first use.

    It goes by process id, because some servers, like uWSGI, fork without running Python's hooks.
    A patch by gevent or eventlet also starts afresh, since older locks and sockets would block.
    """

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._values: dict[tuple[int, object], T] = {}

    def __call__(self) -> T:
        if (value := self._values.get(key := (os.getpid(), threading.Lock))) is None:
            value = self._values.setdefault(key, self._create())
        return value

    def pop(self) -> T | None:
        return self._values.pop((os.getpid(), threading.Lock), None)

    def clear(self) -> None:
        """Also drops what was inherited from a parent."""
        self._values.clear()
