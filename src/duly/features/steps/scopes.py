"""Which item of a loop the calling code is working on. Step names are unique within one."""

import weakref
from contextvars import ContextVar

_open: ContextVar[tuple["Scope", ...]] = ContextVar("duly.items", default=())


class Scope:
    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.item = ""  # Empty between two items.
        self._iterator: weakref.ref[object] | None = None

    def follow(self, iterator: object) -> None:
        """It ends with the iterator, since an async generator hears of a `break` only later."""
        self._iterator = weakref.ref(iterator)

    def enter(self, item: str) -> None:
        self.item = item
        if self not in (scopes := _open.get()):
            _open.set((*(it for it in scopes if it.is_open), self))

    @property
    def is_open(self) -> bool:
        return bool(self.item and self._iterator and self._iterator() is not None)


def current_item(job_id: str) -> str:
    items = [it.item for it in _open.get() if it.is_open and it.job_id == job_id]
    if not items:
        return ""
    import hashlib

    return hashlib.blake2b("\n".join(items).encode(), digest_size=12).hexdigest()
