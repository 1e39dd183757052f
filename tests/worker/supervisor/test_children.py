"""Which processes the supervisor starts, and whose slots their jobs fill."""

from types import SimpleNamespace

from duly.worker.messages import Freed, Quarantine, Quiet, TakeOver
from duly.worker.supervisor.child_process import Phase
from duly.worker.supervisor.children import Children


def fake_child():
    child = SimpleNamespace(phase=Phase.STARTED, index=None, is_quarantine=False, owner=object())
    child.elsewhere, child.orders, child.jobs = set(), [], []
    child.send, child.running, child.is_out_of_time = child.orders.append, child.jobs.copy, bool
    return child


def started(processes):
    children = Children(processes, fake_child)
    children.start_missing()
    return children


def retire(child, job_id):
    child.phase = Phase.RETIRING
    child.jobs.append(SimpleNamespace(job_id=job_id))


def test_a_retiring_child_is_replaced_and_its_jobs_fill_its_replacements_slots():
    children = started(2)
    other, old = children.all
    retire(old, "long")
    children.start_missing()

    assert [child.index for child in children] == [0, 1, 1]
    assert children.running_elsewhere(children.all[-1]) == {"long"}
    assert children.running_elsewhere(other) == set()


def test_a_second_retiring_child_is_replaced_only_once_one_of_them_has_gone():
    children = started(1)
    for job_id in ("first", "second"):
        retire(children.all[-1], job_id)
        children.start_missing()
    assert [child.phase for child in children] == [Phase.RETIRING] * 2

    children.all.pop(0)
    children.start_missing()
    assert [child.phase for child in children] == [Phase.RETIRING, Phase.STARTED]


def test_quarantined_jobs_share_one_child_and_fill_their_claimants_slots_until_they_end():
    children = started(1)
    [claimant] = children.all
    for job_id in "ab":
        children.quarantine.add(Quarantine(job_id, True), claimant)
    children.start_missing(), children.supervise()
    _, host = children.all
    assert host.orders == [TakeOver(job_id, claimant.owner) for job_id in "ab"]
    assert claimant.orders == []

    for job_id in "ab":
        children.quarantine.ended([job_id], host), children.supervise()
    assert claimant.orders == [Freed(["a"]), Freed(["b"])]
    assert host.orders[2:] == [Quiet(leave=True)]


def test_a_quarantined_job_whose_claimant_died_gets_no_process():
    children = started(1)
    children.quarantine.add(Quarantine("job", True), children.all.pop())
    children.supervise(), children.start_missing()
    assert [child.is_quarantine for child in children] == [False]
