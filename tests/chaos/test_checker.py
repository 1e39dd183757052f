"""The checker is given a sound ledger, and then the same one with one thing wrong."""

import pytest

from tests.chaos.checker import Checker
from tests.chaos.constants import ITEMS
from tests.chaos.ledger import Fault, Ledger, Mark, Span


class Story(Ledger):
    """A made-up ledger. Each span lasts a second, unless its marks go on."""

    def __init__(self):
        super().__init__(None)

    def add(self, of, kind, key, at, marks=(), **details):
        marks = [Mark(*mark) for mark in marks]
        end = max([at + 1, *(mark.at for mark in marks)])
        span = Span(kind, key, "node", [int(at)], at, end, **{"id": key} | details, marks=marks)
        self._spans[of][len(self._spans[of])] = span

    def run(self, kind, key, at, *marks, **details):
        self.add("run", kind, key, at, marks, **details)

    def call(self, kind, key, at, outcome="accepted", **details):
        self.add("call", kind, key, at, outcome=outcome, **details)

    def harm(self, name, run, start, end):
        """`run` is when that run began."""
        self.faults.append(Fault(name, start, end, pids=[run]))


def killed_in_a_step(story, first_passed=False, killed=True, result="b"):
    passed = [(10.5, "passed", "pay", "a")] * first_passed
    story.run("steps", "job", 10, (10, "did", "pay", "a"), *passed, outcome="interrupted")
    story.run("steps", "job", 20, (20, "did", "pay", "b"), (21, "passed", "pay", result))
    if killed:
        story.harm("kill worker", 10, 10.8, 11)


def overtaken_at_a_step(story, fault="freeze", late_result=None):
    passed = [(31, "passed", "pay", late_result)] if late_result else []
    story.run("steps", "job", 10, (30, "did", "pay", "a"), *passed, outcome="interrupted")
    story.run("steps", "job", 20, (20, "did", "pay", "b"), (21, "passed", "pay", "b"))
    story.harm(f"{fault} worker", 10, 10.5, 30)


def sleeping(story, woken=11):
    story.run("steps", "job", 10, (10, "reached", "sleep"), (woken, "passed", "sleep"))


def listening(story, received=(0, 1, None), sent=("accepted", "accepted"), wait=2):
    for at, outcome in enumerate(sent):
        story.add("signal", "signal", "job", at, outcome=outcome)
    marks = []
    for number, value in enumerate(received):
        name, at = f"receive {number}", 10 + 5 * number
        marks += [(at, "reached", name), (at + wait, "passed", name, value)]
    story.run("listener", "job", 10, *marks)


def gathering(story, again="job/0", results=("job/0", "job/1/0", "job/1/1"), at=40):
    for number, key in enumerate(["job/0", "job/1/0", "job/1/1"]):
        story.run("leaf", key, 10 + 5 * number)
    story.run("leaf", "job/0", 30, id=again, attempt=2)
    story.run("parent", "job", at, (at, "passed", "children", [*results]))


def looping(story, items=range(ITEMS)):
    story.run("loop", "job", 10, *((10 + n, "did", f"item {it}") for n, it in enumerate(items)))


def editing(story, runs=(("a:1", 10), ("a:2", 20))):
    for number in range(3):
        story.call("edit", f"a:{number}", number)
    for key, at in runs:
        story.run("edit", key, at)


def branching(story, branches=("failure",), part="aborted", second_start="flow"):
    story.call("keyed", "job", 1, id="flow")
    story.call("keyed", "job", 2, id=second_start)
    story.run("risky", "job/0", 10, outcome=part)
    story.run("risky", "job/1", 10)
    for name in branches:
        story.run("branch", "job", 20, id=name, outcome=name)


def batching(story, calls=(("one", "two"),)):
    for key in ("one", "two"):
        story.call("batched", key, 1)
    for number, keys in enumerate(calls):
        for key in keys:
            story.run("batched", key, 10 + number, id=f"batch {number}")


def starting_again(story, second="accepted"):
    story.call("keyed", "job", 1, outcome="refused", id="")
    story.call("keyed", "job", 2, outcome=second, id="flow")
    story.run("risky", "job/0", 10)
    story.run("risky", "job/1", 10)
    story.run("branch", "job", 20, id="success", outcome="success")


BREACHES = [
    (killed_in_a_step, {"first_passed": True}, "step", "ran again after it was saved"),
    (killed_in_a_step, {"killed": False}, "step", "no fault explains"),
    (killed_in_a_step, {"result": "c"}, "step", "never returned"),
    (overtaken_at_a_step, {"fault": "cut off"}, "step", "ran again after it was saved"),
    (overtaken_at_a_step, {"late_result": "a"}, "step", "to different runs"),
    (sleeping, {"woken": 10.4}, "wait", "ended after 0.400 s"),
    (listening, {"wait": 0.5}, "wait", "ended after 0.500 s"),
    (listening, {"received": (0, None, None)}, "signal", "was in time"),
    (listening, {"received": (0, 0, 1)}, "signal", "got signal 0 again"),
    (listening, {"received": (1, 0, None)}, "signal", "before signal 0"),
    (listening, {"sent": ("accepted", "refused")}, "signal", "was not sent"),
    (gathering, {"again": "twin"}, "child", "started twice"),
    (gathering, {"results": ("job/1/0", "job/1/1", "job/0")}, "child", "was given"),
    (gathering, {"at": 18}, "child", "before job/1/1 had ended"),
    (looping, {"items": [0, *range(2, ITEMS)]}, "item", "skipped item 1"),
    (looping, {"items": range(ITEMS)[::-1]}, "item", "out of order"),
    (editing, {"runs": [("a:1", 10)]}, "lost", "a:2"),
    (editing, {"runs": [("a:2", 10), ("a:1", 20)]}, "debounce", "ran after the newer"),
    (editing, {"runs": [("a:1", 10), ("a:2", 10.5)]}, "debounce", "overlapped"),
    (branching, {"branches": ("failure", "success")}, "branch", "ran as two jobs"),
    (branching, {"branches": ("success",)}, "branch", "wrong branch"),
    (branching, {"part": None}, "branch", "wrong branch"),
    (branching, {"branches": ()}, "lost", "never finished"),
    (branching, {"second_start": "twin"}, "branch", "two workflows"),
    (starting_again, {"second": "refused"}, "phantom", "ran all the same"),
    (batching, {"calls": [["one"]]}, "lost", "'two'"),
    (batching, {"calls": [["one", "two"], ["two"]]}, "repeated", "'two'"),
]


def breaches_in(tell, **changes):
    tell(story := Story(), **changes)
    return Checker(story, "redis").breaches()


@pytest.mark.parametrize(("tell", "changes", "check", "words"), BREACHES)
def test_a_bad_ledger_is_caught(tell, changes, check, words):
    assert breaches_in(tell) == []
    found = breaches_in(tell, **changes)
    assert any(it.startswith(f"{check}: ") and words in it for it in found), found


@pytest.mark.parametrize(
    ("backend", "harmed_at", "is_explained"),
    [("sqs", 10, True), ("sqs", 20, False), ("sqs", 30, False), ("redis", 10, False)],
)
def test_only_a_broker_repeats_what_a_harmed_job_enqueued(backend, harmed_at, is_explained):
    story = Story()
    for at in (10, 20):
        story.run("listener", "job", at, outcome="interrupted")
    story.run("listener", "job", 30)
    for at in (12, 24):
        story.run("reply", "job/reply 1", at)
    story.harm("drop the replies", harmed_at, harmed_at, harmed_at + 1)
    repeats = [it for it in Checker(story, backend).breaches() if it.startswith("repeated")]
    assert len(repeats) == (not is_explained)
