"""A child with many slots fills half at a time, and starts one half while it claims the other."""

from collections import Counter

from tests.support.waiting import wait_until

SLOTS, HALF = 128, 64

# Notes each claim, and does something just after the first, or in place of the later ones.
SPY = """
import sys

from duly.model.errors import LeaseLost
from duly.worker.dispatcher.cycle import Cycle

def exchange(cycle, request, meanwhile, real=Cycle.exchange):
    if hoard:
        {instead}
    exchanged = real(cycle, request, meanwhile)
    note("claim", len(exchanged.reply.jobs))
    if not hoard:
        hoard.append("claimed")
        {after_first}
    return exchanged

if "pytest" not in sys.modules:
    Cycle.exchange = exchange
"""


def with_backlog(project, job, instead="pass", after_first="pass", extra=""):
    shop = project.deploy(SPY.format(instead=instead, after_first=after_first) + extra)
    return shop.app.enqueue_many(getattr(shop, job).prepare(str(n)) for n in range(300))


def test_it_fills_every_slot_and_holds_no_more(project):
    with_backlog(project, "gated")
    project.worker("-c", SLOTS)
    project.wait_for("start", count=SLOTS)
    claims = project.wait_for("claim", count=3)
    assert [it["key"] for it in claims[:3]] == [HALF, HALF, 0]
    assert project.queue().running == SLOTS

    project.open_gate()
    project.wait_for("end", count=300)
    assert set(Counter(project.keys("start")).values()) == {1}


def test_jobs_that_have_yet_to_start_count_against_their_queues_share(local):
    with_backlog(local, "gated", extra='app.queue(within="5s", concurrency=100)')
    local.worker("-c", SLOTS)
    wait_until(lambda: 0 in local.keys("claim"), "a claim to find no room")
    assert sum(local.keys("claim")) == 100


def test_they_start_even_if_the_next_claim_fails(local):
    with_backlog(local, "quick", instead='raise duly.Unavailable("It is away.")')
    local.worker("-c", SLOTS)
    local.wait_for("end", count=HALF)


def test_they_do_not_start_once_the_lease_is_lost(local):
    lose = 'note("lost"); raise LeaseLost("It was revoked.")'
    with_backlog(local, "quick", instead=lose)
    worker = local.worker("-c", SLOTS)
    local.wait_for("lost")
    worker.stop()
    assert not local.events("end")


def test_a_child_that_is_told_to_stop_runs_them_first(local):
    with_backlog(local, "quick", after_first="signal.raise_signal(signal.SIGTERM)")
    local.worker("-c", SLOTS)
    first = local.wait_for("claim")[0]["pid"]
    local.wait_for("end", count=300)
    assert sum(it["pid"] == first for it in local.events("end")) == HALF
