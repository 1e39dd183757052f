"""One seeded run: a workload, faults during it, time to recover, and then the checks."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from duly.admin.dead_letters.actions import retry_dead
from duly.admin.jobs import find
from duly.model.batches import batches
from duly.model.history import parse_record
from duly.model.jobs import ENDED, State, meta_of
from tests.chaos import faults, settings
from tests.chaos.backends import BROKERS
from tests.chaos.checker import Checker
from tests.chaos.constants import ATTEMPTS, LEASE, PER_PERIOD
from tests.chaos.fleet import AUTOSCALER, WORKER, Fleet
from tests.chaos.ledger import Fault
from tests.support.leftovers import leftovers
from tests.support.waiting import wait_until

CALLS_A_SECOND = 15
# Some end before anyone notices, and some outlast a lease.
LENGTHS = 0.2, 0.5, 1, 2, LEASE + 2
BETWEEN_FAULTS = 1.2
# Faults begin once each of the first has run often enough to show a breach, and the rest have run.
OFTEN = "plain awaited apart delayed scaled failing unique narrow paced part join tick"
ONCE = "steps steps_awaited steps_apart listener leaf loop edit risky batched"


def run_trial(backend, folder, seed, count, build=None, timeout=120):
    """Returns the breaches, and figures on what was tried."""
    chosen = settings.pick(seed)
    (folder / "settings.json").write_text(json.dumps(chosen, indent=2))
    with Fleet(backend, folder, build=build, settings=chosen) as fleet:
        workers = fleet.add("worker", 3, lambda _: WORKER)
        autoscalers = fleet.add("autoscaler", 2, lambda _: AUTOSCALER)
        # Jobs sent while workers start would be a backlog that a busy machine never clears.
        wait_until(lambda: fleet.ledger.refresh().runs, "the first tick", 120)
        producer = fleet.add_producer(seed, CALLS_A_SECOND, "--with-dead-letters")
        wait_until(lambda: _every_kind_has_run(fleet.ledger.refresh()), "every kind of job", 120)

        links = faults.LINK if fleet.services else {}
        targets = {node.name: (node, faults.WORKER | links, 6) for node in workers}
        targets |= {node.name: (node, faults.PROCESS | links, 2) for node in autoscalers}
        targets[producer.name] = producer, faults.PROCESS | links, 3
        for number, service in enumerate(fleet.services):
            targets[f"server-{number}"] = service, faults.SERVER, 2 / len(fleet.services)
        _inflict(fleet, targets, _schedule(targets, seed, count))

        producer.process.kill()
        revived = _wait_for_the_end(fleet, [*workers, *autoscalers], backend, timeout)
        leaks = [*_stop(fleet), *_unfinished(fleet), *leftovers(fleet.store)]
        checker = Checker(fleet.ledger.refresh(), backend)
        breaches = [*checker.breaches(), *(f"leak: {leak}" for leak in leaks)]
        if backend not in BROKERS:  # A broker's records come in batches, which a kill can lose.
            breaches += [f"history: {it}" for it in _misrecorded(fleet)]
        raised = [node.log for node in fleet.nodes if "\nTraceback" in "\n" + node.log.read_text()]
        breaches += [f"traceback: see {log}" for log in raised]
        return breaches, checker.figures() | {"dead of crashes": revived}


def _every_kind_has_run(ledger):
    runs = Counter(run.kind for run in ledger.runs if run.end)
    return all(runs[it] > PER_PERIOD for it in OFTEN.split()) and runs.keys() >= {*ONCE.split()}


def _schedule(targets, seed, count):
    rng, weights = random.Random(seed), [weight for _, _, weight in targets.values()]
    for name in rng.choices([*targets], weights, k=count):
        kind = rng.choice([*targets[name][1]])
        length = 0.2 if kind.startswith("kill") else rng.choice(LENGTHS)
        yield rng.uniform(0, 2 * BETWEEN_FAULTS), name, kind, length


def _inflict(fleet, targets, schedule):
    """Faults overlap, but a target has one at a time."""

    def suffer(name, kind, length):
        target, kinds, _ = targets[name]
        record = Fault(f"{kind} {name}", time.time(), 0)
        with kinds[kind](target, record):
            time.sleep(length)
        record.end = time.time()
        fleet.ledger.faults.append(record)
        with (fleet.folder / "faults.log").open("a") as log:
            print(record, file=log)

    under_way = {}
    with ThreadPoolExecutor(len(targets)) as threads:
        for pause, name, kind, length in schedule:
            for node in fleet.nodes:
                node.revive()
            time.sleep(pause)
            if name in under_way:
                under_way[name].result()
            if (target := targets[name][0]) in fleet.nodes:
                target.revive()
            under_way[name] = threads.submit(suffer, name, kind, length)
        for fault in under_way.values():
            fault.result()


def _wait_for_the_end(fleet, nodes, backend, timeout):
    """Waits for the work to end. Returns how many jobs an operator had to retry."""
    fleet.cli("cron", "disable", "tests.chaos.workload.tick")
    revived = 0

    def is_over():
        nonlocal revived
        for node in nodes:
            node.revive()
        # By the guarantees, a job that was in three crashes is dead. So, in time, is its parent.
        dead = find(fleet.store, [State.DEAD])
        dead = [it for it in dead if meta_of(it).crashes >= 3 or it.name.endswith("parent")]
        revived += retry_dead(fleet.store, dead)
        time.sleep(0.5)
        if any(Checker(fleet.ledger.refresh(), backend).lost()):
            return False
        return not any(_unfinished(fleet)) and not leftovers(fleet.store)

    with suppress(AssertionError):  # The checks say what is missing.
        wait_until(is_over, "the work to end", timeout)
    return revived


def _misrecorded(fleet):
    """Each job that has run is dead by now, and has no record, or else has exactly one."""
    # A failed workflow's dead letters are purged with it, and a batch's records are its items'.
    runs = {run.id: run for run in fleet.ledger.runs if run.kind not in ("risky", "batched")}
    runs |= {call.id: call for call in fleet.ledger.calls if call.kind == "batched" and call.id}
    dead = {job.id for job in find(fleet.store, [State.DEAD])}
    for ids in batches(runs, 500):
        entries = fleet.store.history.read(ids)
        for job_id in ids:
            records = filter(None, map(parse_record, entries.get(job_id, ())))
            if (found := [it.outcome for it in records]) != ([] if job_id in dead else ["done"]):
                yield f"{runs[job_id]} has the records {found}"


def _stop(fleet):
    for node in fleet.nodes:
        node.family()
        node.process.terminate()
    with suppress(AssertionError):
        wait_until(lambda: not fleet.strays(), "every process to end")
    return fleet.strays()


def _unfinished(fleet):
    for job in find(fleet.store, [state for state in State if state not in ENDED]):
        yield job
    for job in find(fleet.store, [State.DEAD]):
        is_doomed = job.name.endswith("failing") and meta_of(job).attempts == ATTEMPTS
        if not is_doomed and not job.name.endswith("risky"):
            yield job
    for row in fleet.cli("status", "--json")["queues"]:
        if row["ready"] or row["running"]:
            yield row
