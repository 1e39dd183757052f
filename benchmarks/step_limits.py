"""One job at each limit, and at a tenth of it, to show how its time grows. One run of each."""

from benchmarks.rig import wait_until
from benchmarks.steps import worker
from duly.model.steps import MOST_CHILDREN, MOST_STEPS, MOST_UNREAD

# What starts each job, its size, and what the times that it notes are of.
CASES = {
    "steps": ("resumed.enqueue", MOST_STEPS, ("saving", "resuming")),
    "children": ("parent.enqueue", MOST_CHILDREN, ("gathering",)),
    "unread signals": ("send_signals", MOST_UNREAD, ("sending", "receiving")),
    "items": ("looping.enqueue", 200_000, ("iterating",)),
}


def seconds(rig, store, start, size):
    rig.fresh(store)
    rig.call("with_steps", f"{start}({size})")
    with worker(rig):
        wait_until(lambda: ["end"] in rig.ledger(), "the job to end")
    return [float(taken) for [taken] in rig.ledger()[:-1]]


def report(rig, store, unit, size):
    start, _, phases = CASES[unit]
    for phase, taken in zip(phases, seconds(rig, store, start, size), strict=True):
        what = f"{phase} {size:,} {unit}"
        print(f"    {what:32}{taken:7.2f} s, {taken / size * 1e6:7,.0f} µs each", flush=True)


def measure(rig):
    for store in rig.stores:
        print(f"  {store}")
        for unit, (_, size, _) in CASES.items():
            report(rig, store, unit, size // 10)
            report(rig, store, unit, size)
