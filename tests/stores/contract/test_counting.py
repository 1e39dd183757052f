"""Counting numbered jobs by state, without reading them."""

from collections import Counter

import pytest

from duly.model.changes import Insert, Move
from duly.model.jobs import State
from duly.stores.protocol import Lease


@pytest.mark.parametrize("strangers", [0, 60])
def test_numbered_jobs_are_counted_as_they_read(store, clock, strangers):
    places = [
        *({}, {"priority": 3}, {"tenant": "t"}, {"delay": 5}, {"delay": 60}, {"lane": "waiting"}),
        *({}, {}, {}, {}),
    ]
    ids = [f"f-{n:05}" for n in range(len(places) + 1)]  # The last is absent.
    others = ["f-00001-00000", "f-00099", "e-00001", "f"]
    store.heartbeat([Lease("owner", 600, new=True)])
    store.apply([Insert(ids[n], "ab"[n % 2], "job", **it) for n, it in enumerate(places)])
    store.apply([Insert(it, "a", "job") for it in others])
    store.apply(
        [
            Insert(f"x{queue}{kind}-{n}", queue, "job", **place)
            for queue in "ab"
            for kind, place in enumerate(places[:6])
            for n in range(strangers)
        ]
        + [Move(ids[6], 1, State.RUNNING, owner="owner")]
        + [Move(ids[n], 1, it) for n, it in enumerate((State.DONE, State.DEAD, State.CANCELLED), 7)]
    )
    clock.advance(5)
    counts = store.count_numbered("f-", len(ids), ["a", "b"])
    assert counts == Counter(job.state for job in store.read(ids))
    assert (counts[State.READY], len(counts)) == (4, 7)
    assert store.count_numbered("none-", 3, ["a"]) == {}
