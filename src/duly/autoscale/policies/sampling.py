"""Which jobs to read, to learn the names in a queue at a cost that doesn't grow with its depth."""

from collections import Counter

from duly.autoscale.policies.observation import count
from duly.stores.protocol import Slice

LOOK_AHEAD = 300.0  # Scheduled jobs are sampled once they are due within this.
_MOST_JOBS = 1000
_MOST_READS = 20


def reads(slices: list[Slice]) -> list[Slice]:
    """For each read, the time to begin at and how many jobs to take. None is taken twice."""
    total = count(slices)
    if total <= _MOST_JOBS:
        return [(slices[0][0], total)] if total else []
    found: Counter[float] = Counter()
    made = place = 0
    for at, size in slices:
        place += size
        while made * total < place * _MOST_READS:
            found[at] += _MOST_JOBS // _MOST_READS
            made += 1
    return list(found.items())
