"""Which item of a loop the calling code is working on. Step names are unique within one."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from duly.model.steps import InvalidStep, StepId

T = TypeVar("T")


class Scope:
    """One loop's. A task or a thread keeps the item that it was started in."""

    def __init__(self, job_id: str, name: str) -> None:
        self.job_id = job_id
        self.name = name
        self.key = ""  # Of the current item. Empty between two.
        self.was_outlived = False  # It went on while an item still had steps to do.
        self._iterator: weakref.ref[object] | None = None

    def follow(self, iterator: object) -> None:
        self._iterator = weakref.ref(iterator)

    def enter(self, key: str) -> None:
        self.key = key
        _items.set((*(it for it in _items.get() if not it.was_left), _Item(self, key)))

    def leave(self) -> None:
        self.key = ""
        _items.set(tuple(it for it in _items.get() if it.scope is not self))

    @property
    def is_followed(self) -> bool:
        return bool(self._iterator and self._iterator() is not None)


class _Item(NamedTuple):
    scope: Scope
    key: str

    @property
    def is_finished(self) -> bool:
        return self.key != self.scope.key

    @property
    def was_left(self) -> bool:
        """By a `break`, a `return` or an exception."""
        return not self.is_finished and not self.scope.is_followed


_items: ContextVar[tuple[_Item, ...]] = ContextVar("duly.items", default=())


class Items(Iterator[T]):
    """Each `for` gets a copy that only it holds, so the end of that copy shows a `break`."""

    def __init__(self, scope: Scope, items: Iterator[T]) -> None:
        self._scope, self._items = scope, items

    def __iter__(self) -> Iterator[T]:
        return Items(self._scope, self._items)

    def __next__(self) -> T:
        self._scope.follow(self)
        return next(self._items)


class AsyncItems(AsyncIterator[T]):
    def __init__(self, scope: Scope, items: AsyncIterator[T]) -> None:
        self._scope, self._items = scope, items

    def __aiter__(self) -> AsyncIterator[T]:
        return AsyncItems(self._scope, self._items)

    def __anext__(self) -> Awaitable[T]:
        self._scope.follow(self)
        return anext(self._items)


def check_items(job_id: str, step: StepId) -> None:
    for item in _items.get():
        if item.scope.job_id == job_id and item.is_finished:
            item.scope.was_outlived = True
            raise InvalidStep(
                f"iterate({item.scope.name!r}) went on to its next item before {step} was done, "
                "so a crash would skip that work. Wait for an item's tasks and threads inside the "
                "loop's body. To work on several at once, make each item a list of them."
            )


def current_item(job_id: str) -> str:
    items = [it for it in _items.get() if it.scope.job_id == job_id and not it.was_left]
    if not items:
        return ""
    import hashlib

    path = "\n".join(f"{it.scope.name}\t{it.key}" for it in items)
    return hashlib.blake2b(path.encode(), digest_size=12).hexdigest()
