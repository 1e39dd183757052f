"""History on Redis. lua/history.lua writes it, and lua/history_commands.lua reads and trims it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from duly.model.errors import InvalidArguments
from duly.model.terms import Term
from duly.stores.history import Extent, History, HistoryStep

# About how many microseconds a step of a search takes, while workers are claiming and while not.
PACE = {"busy": 250, "idle": 5000}
_MAX_READ = 25  # Ids in one call, which then takes a few milliseconds.


class RedisHistory(History):
    limit = 256 * 2**20  # It holds a million ordinary entries. Less memory makes it lower.

    def __init__(self, run: Callable[..., Any]) -> None:
        """`run` calls the history script with a request."""
        self._run = run

    def read(self, ids: Sequence[str]) -> dict[str, list[bytes]]:
        found: dict[str, list[bytes]] = {}
        for offset in range(0, len(ids), _MAX_READ):
            some = ids[offset : offset + _MAX_READ]
            starts = [f"[{msgspec.json.encode(job_id).decode()}" for job_id in some]
            reply = self._run(command="read", starts=starts)
            found |= {job_id: _lines(it) for job_id, it in zip(some, reply, strict=True) if it}
        return found

    def search(
        self, terms: Sequence[Term], since: float = 0, until: float | None = None, after: str = ""
    ) -> HistoryStep:
        request = {"since": math.floor(since * 1000)}
        if until is not None and until < math.inf:
            request["until"] = math.ceil(until * 1000)
        if after:
            if not (after.isascii() and after.isdigit() and len(after) < 16):
                raise InvalidArguments(
                    f"{after!r} is not a place in this store's history. Start the search again."
                )
            request["below"] = int(after)
        segments, looked, below = self._run(command="search", terms=terms, pace=PACE, **request)
        entries = [line for text in segments for line in reversed(_lines(text))]
        return HistoryStep(entries, looked, str(below) if below else None)

    def extent(self) -> Extent:
        since, entries, size, limit = self._run(command="extent", history_limit=self.limit)
        return Extent(None if since is None else since / 1000, entries, size, limit)

    def trim(self, before: float) -> bool:
        cutoff = math.floor(before * 1000)
        return bool(self._run(command="trim", before=cutoff, history_limit=self.limit))


def _lines(text: bytes) -> list[bytes]:
    return text.split(b"\n")[:-1]
