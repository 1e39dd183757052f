"""Client logic that is written once, for plain and async callers.

An operation is a generator, which yields a request and is sent the answer or thrown the error.
`run` makes each request at once, and `batching` makes those of concurrent callers together.
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

from msgspec import Struct

T = TypeVar("T")


class Limits(NamedTuple):
    """How the requests that share a `key` are batched."""

    weight: int  # The most in one batch.
    threads: int = 3
    # How long a batch is awaited before the next is sent beside it, on another connection.
    stagger: float = 0.25


class Request(Struct):
    """One round trip, which other requests with the same `key` may share."""

    @classmethod
    def perform(cls, target: Any, requests: Sequence[Self]) -> Sequence[Any]:
        """Returns an answer for each."""
        raise NotImplementedError

    def key(self) -> Hashable:
        return type(self)

    def limits(self) -> Limits:
        return Limits(2000)

    def weight(self) -> int:
        return 1

    def identity(self) -> Hashable:
        """Requests in a batch that have the same one are made once, and share the answer."""
        return id(self)

    def extra_time(self) -> float:
        """The seconds that it adds to its caller's deadline."""
        return 0

    def server(self) -> str:
        """Who answers it, if that is not the target."""
        return ""


class Blocking(Request):
    """Any other call that waits. It shares nothing, and runs in a copy of its caller's context."""

    function: Callable[[Any], object]  # It is given the target.
    seconds: float = 0  # How long it may wait on purpose.

    @classmethod
    def perform(cls, target: object, requests: Sequence[Self]) -> Sequence[object]:
        return [request.function(target) for request in requests]

    def key(self) -> Hashable:
        return Blocking, self.seconds  # So that long calls can't take every thread.

    def limits(self) -> Limits:
        return Limits(1, threads=64 if self.seconds else 16, stagger=0)

    def extra_time(self) -> float:
        return self.seconds


class Pause(Struct):
    """Sleeps, and starts the time limit again. It follows progress in a long call."""

    seconds: float = 0


class Twins(Struct):
    """A call in two versions, of which the caller makes the one of its own kind."""

    plain: Callable[[], object]
    awaited: Callable[[], Awaitable[object]]


Step = Request | list[Request] | Pause | Twins  # A list is answered with a list.
Operation = Generator[Step, Any, T]


def run(operation: Operation[T], target: object) -> T:
    return follow(operation, _perform, target)


def follow(operation: Operation[T], perform: Callable[[Any, Request], object], target: object) -> T:
    try:
        step = next(operation)
        while True:
            try:
                if isinstance(step, Request):
                    answer = perform(target, step)
                elif isinstance(step, list):
                    answer = _perform_list(target, step)
                elif isinstance(step, Twins):
                    answer = step.plain()
                else:
                    time.sleep(step.seconds)
                    answer = None
            except BaseException as error:
                step = operation.throw(error)
            else:
                step = operation.send(answer)
    except StopIteration as end:
        return cast(T, end.value)


def together(operations: Sequence[Operation[T]]) -> Operation[list[T]]:
    """Takes a step of each at a time, so that they share round trips. One failure ends them all."""
    results: dict[int, T] = {}
    answers: dict[int, object] = dict.fromkeys(range(len(operations)))
    while True:
        asked: dict[int, Request] = {}
        for number, answer in answers.items():
            try:
                step = operations[number].send(answer)
            except StopIteration as end:
                results[number] = end.value
            else:
                assert isinstance(step, Request)
                asked[number] = step
        if not asked:
            return [results[number] for number in range(len(operations))]
        answers = dict(zip(asked, (yield list(asked.values())), strict=True))


def perform_batch(target: object, requests: Sequence[Request]) -> Sequence[Any]:
    """They must all have the same key."""
    if len(requests) == 1:
        return requests[0].perform(target, requests)
    identities = [request.identity() for request in requests]
    distinct = dict(zip(identities, requests, strict=True))
    answers = requests[0].perform(target, list(distinct.values()))
    by_identity = dict(zip(distinct, answers, strict=True))
    return [by_identity[identity] for identity in identities]


class Scale:
    """Weighs a batch as it fills."""

    def __init__(self) -> None:
        self._weight = 0
        self._identities: set[Hashable] = set()

    def add(self, request: Request) -> bool:
        """False if there is no room for it. The first always fits."""
        if (identity := request.identity()) in self._identities:
            return True
        weight = self._weight + request.weight()
        if self._identities and weight > request.limits().weight:
            return False
        self._weight = weight
        self._identities.add(identity)
        return True


def _perform(target: object, request: Request) -> object:
    return request.perform(target, [request])[0]


def _perform_list(target: object, requests: list[Request]) -> list[object]:
    batches: dict[Hashable, list[list[Request]]] = defaultdict(lambda: [[]])
    scales: dict[Hashable, Scale] = defaultdict(Scale)
    for request in requests:
        while not scales[key := request.key()].add(request):
            del scales[key]
            batches[key].append([])
        batches[key][-1].append(request)
    answers: dict[int, object] = {}
    for of_key in batches.values():
        for batch in of_key:
            answers.update(zip(map(id, batch), perform_batch(target, batch), strict=True))
    return [answers[id(request)] for request in requests]
