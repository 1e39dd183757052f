import time


class MovableClock:
    """Stands still until it is told to advance."""

    def __init__(self, start=None):
        self._now = round(time.time() if start is None else start, 3)

    def __call__(self):
        return self._now

    def advance(self, seconds):
        self._now = round(self._now + seconds, 3)
