import math
from collections import Counter

import pytest

from duly.features.isolation import QUARANTINED
from duly.model.changes import Insert
from duly.model.errors import Unavailable
from duly.model.jobs import VANISHED, Metadata, State, meta_of
from duly.stores.memory import MemoryStore
from duly.stores.protocol import ClaimRequest, Lease
from duly.worker.maintenance.recovery import Recovery, recover
from tests.support.waiting import wait_until


def claim(store, owner):
    store.heartbeat([Lease(owner, 600, new=True)])
    [job] = store.exchange(owner, 1, [], ClaimRequest(1, [("q", 1)])).jobs
    return job.id


@pytest.mark.parametrize(("error", "is_released"), [(KeyError, True), (Unavailable, False)])
def test_a_failed_recovery_is_retried_after_the_others_and_keeps_the_lease_only_in_an_outage(
    error, is_released
):
    store, released, tries, broken = MemoryStore(), set(), Counter(), {"first"}
    store.apply([Insert(name, "q", "job", b"{}") for name in "ab"])
    first, second = claim(store, "first"), claim(store, "second")

    def hand_off(owner):
        tries[owner] += 1
        if owner in broken:
            raise error("no")

    recovery = Recovery(store, hand_off, released.add)
    recovery.add_dead("first", "killed"), recovery.add_dead("second", "killed")
    wait_until(lambda: tries["first"] > 1, "a second try")
    assert (store.job(first).state, store.job(second).state) == (State.RUNNING, State.READY)
    assert ("first" in released, "second" in released) == (is_released, True)
    assert not recovery.wait(deadline=0)

    broken.clear()
    assert recovery.wait(math.inf)
    assert (store.job(first).state, "first" in released) == (State.READY, True)


def test_a_quarantined_job_is_charged_its_whole_workers_death_only_the_third_time():
    store, crashes = MemoryStore(), []
    store.apply([Insert("a", "q", "job", b"{}", meta=Metadata(crashes=2).dump())])
    for n in range(3):
        claim(store, owner := f"worker{n}{QUARANTINED}")
        recover(store, owner, known_dead=True, crash=VANISHED)
        crashes.append(meta_of(store.job("a")).crashes)
    assert crashes == [2, 2, 3]


def test_a_job_that_was_cancelled_before_its_process_died_is_not_handed_back(desk):
    job = desk.job().enqueue()
    desk.claim(), job.cancel(), desk.crash()
    assert (job.state(), desk.run()) == ("cancelled", [])
