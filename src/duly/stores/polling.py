"""Waiting for work by looking for it."""

import time
from collections.abc import Callable

Doze = Callable[[float], bool | None]  # Waits that long at most, and says if it was woken.

_QUICKEST = 0.005
_SLOWEST = 0.1


class Polling:
    _last_found = 0.0

    def _poll(self, is_there: Callable[[], bool], doze: Doze, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            asked = time.monotonic()
            if is_there():
                break
            if (now := time.monotonic()) >= deadline:
                return False
            # Work comes in bursts, so look soon after the last. Never lean on a slow server.
            pause = min(max((now - self._last_found) / 2, _QUICKEST), _SLOWEST)
            if doze(min(max(pause, 5 * (now - asked)), deadline - now)):
                break
        self._last_found = time.monotonic()
        return True
