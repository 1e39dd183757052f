"""A short seeded run on each back end, and proof that a run can fail."""

import shutil
from pathlib import Path

import pytest

import duly
from tests.chaos.backends import BACKENDS
from tests.chaos.trial import run_trial

pytestmark = pytest.mark.timeout(400)

# What to change in which file, and the checks that must then fail.
BREAKS = {
    "drops a dead worker's jobs": (
        "worker/maintenance/recovery.py",
        "[Move(job.id, job.version, State.READY, meta=changed),",
        "[Move(job.id, job.version, State.DONE, keep=1),",
        {"lost"},
    ),
    "forgets that some jobs are done": (
        "worker/dispatcher/classify.py",
        "[Remove(job.id, job.version)]",
        "[Move(job.id, job.version, State.READY)] if job.version == 2 and hash(job.id) % 9 == 0"
        " else [Remove(job.id, job.version)]",
        {"repeated"},
    ),
    "records some jobs twice": (
        "worker/dispatcher/history.py",
        "outcome.changes.append(history.done(outcome.job, meta, now, kept))",
        "outcome.changes += [history.done(outcome.job, meta, now, kept)] * (1 + bool(meta.step))",
        {"history"},
    ),
    "has too many permits": (
        "features/limits/permits.py",
        "count = self._limit.count\n",
        "count = self._limit.count * 3\n",
        {"concurrency", "rate"},
    ),
    "makes a tick without claiming it": (
        "features/cron/scheduler.py",
        "since = max(ticks.seen, (",
        "since = max(ticks.seen - 1, (",
        {"tick"},
    ),
    "opens a join too soon": (
        "client/workflow.py",
        "insert.lane = lane or insert.lane",
        "pass",
        {"join"},
    ),
    "ignores uniqueness and delays": (
        "features/entries.py",
        "    if not (meta or has_rules or key or options.group or expires is not None):",
        "    insert.delay = 0\n    if job.unique or not (meta or has_rules):",
        {"unique", "early"},
    ),
    "leaves a record behind": (
        "client/workflow.py",
        "        batch = EnqueueBatch(",
        "        records.append(Put(f'spare/{self.id}', '1'))\n        batch = EnqueueBatch(",
        {"leak"},
    ),
}


@pytest.mark.parametrize(
    ("backend", "count"),
    [("redis", 3), *(pytest.param(name, 15, marks=pytest.mark.slow) for name in BACKENDS)],
)
def test_the_guarantees_hold_through_faults(backend, count, tmp_path):
    breaches, figures = run_trial(backend, tmp_path, seed=backend, count=count)
    assert breaches == []
    assert figures["faults"] == count


@pytest.mark.slow
@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_build_is_caught(fault, tmp_path):
    file, sound, broken, expected = BREAKS[fault]
    copy = shutil.copytree(Path(duly.__file__).parent, tmp_path / "build" / "duly")
    source = (copy / file).read_text()
    assert source.count(sound) == 1, "The code has moved on. Break it in another way."
    (copy / file).write_text(source.replace(sound, broken))
    count = 15 if "lost" in expected else 0
    breaches, _ = run_trial("redis", tmp_path, "broken", count, copy.parent, timeout=15)
    assert expected <= {breach.partition(":")[0] for breach in breaches}
