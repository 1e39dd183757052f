"""Who is named for holding the GIL, given samples of the threads that a real run can't arrange."""

from types import SimpleNamespace

import pytest

from duly.worker.running_jobs import Place, RunningJob, Thread
from duly.worker.supervisor import contention, watchdog
from duly.worker.supervisor.thread_states import ThreadState

DOING = {"r": "running", "c": "running", "w": "waiting for the GIL"}
NAMES = "hog", "sleeper", "other"
DISPATCHER, GAP = len(NAMES), 0.1


class Child:
    """Stands for a child's table of jobs, the states of its threads, and the supervisor's clocks.

    A sample has a letter for the dispatcher and then for each job: `r` is running but uses no CPU,
    `c` computes, `w` waits for the GIL, `-` has ended, and a capital is blocked in that call.
    """

    def __init__(self):
        self.now, self._states = 1000.0, {}

    def show(self, sample):
        self.now += GAP
        before, self._states = self._states, {}
        for thread, letter in zip([DISPATCHER, *range(len(NAMES))], sample, strict=False):
            if letter != "-":
                cpu = (before[thread].cpu if thread in before else 0) + GAP * (letter == "c")
                doing = DOING.get(letter, "blocked")
                self._states[thread] = ThreadState(doing, letter.encode(), cpu)

    def entries(self):
        threads = sorted(self._states.keys() - {DISPATCHER})
        return [RunningJob(it, "id", 1, Place.THREAD, Thread(it, it), 0, 2000) for it in threads]

    def of(self, thread):
        return self._states.get(thread)

    def name_at(self, slot):
        return NAMES[slot]

    def loop_step(self):
        return None

    def add_gil_wait(self, job, seconds):
        pass


@pytest.fixture
def child(monkeypatch):
    child = Child()
    clocks = SimpleNamespace(monotonic=lambda: child.now, thread_time=lambda: 0)
    for module in (contention, watchdog):
        monkeypatch.setattr(module, "time", clocks)
    return child


def named(child, samples):
    sampler, names = contention.Contention(DISPATCHER, child, child), set()
    for sample in samples.split():
        child.show(sample)
        names |= {it.name for it in sampler.sample(child.entries()) if it.kind == "gil"}
    return names


@pytest.mark.parametrize(
    "end",
    [
        "D-S",
        "r-S D-S",
        "w-S D-S",
        "rrS D-S",
        "rwS wwS r-S D-S",
        "rwS DBS",
        "rrS DcS",
        "r-S " * 10 + "D-S",
    ],
)
def test_the_holder_is_named_however_the_end_of_its_stall_is_sampled(child, end):
    assert named(child, "wHS " * 10 + end) == {"hog"}


@pytest.mark.parametrize("waits", [1, 3, 10])
@pytest.mark.parametrize("end", ["D-wS", "r-wS D--S"])
def test_a_sleeper_that_wakes_and_waits_for_the_gil_is_not_named(child, waits, end):
    assert named(child, "wHSS " * 10 + "wHwS " * waits + end) == {"hog"}


@pytest.mark.parametrize("doing", "wr")
def test_a_sleeper_that_still_waits_when_a_stall_seems_to_end_is_not_named(child, doing):
    assert named(child, "wHS " * 10 + f"wHw cH{doing}") == set()


def test_a_sleeper_that_woke_long_before_the_end_of_a_stall_is_not_named(child):
    assert named(child, "wSSS " * 10 + "wSwS " * 10 + "DS-S") == set()


def test_a_short_stall_names_nobody(child):
    assert named(child, "wHS " * 3 + "r-S D-S") == set()


def test_a_supervisor_that_waits_for_a_cpu_samples_no_less_often(child, monkeypatch):
    def after_a_wait(thread):
        child.now += 0.02
        return Child.of(child, thread)

    monkeypatch.setattr(child, "of", after_a_wait)
    child.show("DS")
    dog, began = watchdog.Watchdog(DISPATCHER, child, child, -1, lambda: None), child.now
    dog.look()
    assert dog.look_at == began + GAP
