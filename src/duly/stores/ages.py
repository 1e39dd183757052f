"""A queue's jobs by age, at a bounded cost, from an index that can't skip to a rank."""

from typing import Protocol

from duly.model.jobs import State
from duly.stores.protocol import QueueStats, Slice

Span = tuple[str, str, int, int]  # A queue, a stored state, and the first and last `at`.
FOR_EVER = 2**62

_WALKED = 10_000  # The jobs past this many are taken to be evenly spread.
_GUESSED_SLICES = 8


class Index(Protocol):
    def count(self, span: Span, most: int) -> int: ...

    def dates(self, span: Span, ranks: list[int]) -> list[int]:
        """The `at` of its jobs at these rising ranks, as far as there are any."""

    def newest(self, span: Span) -> int: ...


def queue_stats(
    index: Index, now: int, queue: str, counts: dict[State, int], paused: bool
) -> QueueStats:
    def slices(state: State) -> list[Slice]:
        return _slices(index, (queue, state.value, 0, FOR_EVER), counts.get(state, 0))

    due, later = (queue, "scheduled", 0, now), (queue, "scheduled", now + 1, FOR_EVER)
    scheduled = counts.get(State.SCHEDULED, 0)
    come_due = scheduled and _share(index, due, later, scheduled)
    found = {
        State.READY: sorted(slices(State.READY) + _slices(index, due, come_due)),
        State.SCHEDULED: _slices(index, later, scheduled - come_due),
        State.RUNNING: slices(State.RUNNING),
    }
    counts |= {state: sum(size for _, size in some) for state, some in found.items()}
    ready, waiting, running = found.values()
    return QueueStats({s: n for s, n in counts.items() if n}, ready, waiting, running, paused)


def _share(index: Index, part: Span, rest: Span, total: int) -> int:
    """How many of the total are in one part. It counts the smaller, if either is small."""
    if (count := index.count(part, _WALKED)) < _WALKED:
        return count
    if (count := index.count(rest, _WALKED)) < _WALKED:
        return total - count
    return index.count(part, total)


def _slices(index: Index, span: Span, count: int) -> list[Slice]:
    ranks, rank = [], 0
    while rank < count:
        ranks.append(rank)
        rank = count if rank >= _WALKED else rank + 1 + rank // 8
    # If jobs were deleted by hand there may be fewer dates than ranks, and those are not demand.
    dates = index.dates(span, ranks) if ranks else []
    ends = [*ranks[1:], count]
    slices = [(at / 1000, end - rank) for at, rank, end in zip(dates, ranks, ends, strict=False)]
    if dates and ranks[len(dates) - 1] >= _WALKED:
        first, left = slices.pop()
        width, parts = index.newest(span) / 1000 - first, min(left, _GUESSED_SLICES)
        slices += [(first + width * n / parts, (left + n) // parts) for n in range(parts)]
    return slices
