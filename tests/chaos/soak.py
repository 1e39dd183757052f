"""The workload with no faults, on several back ends at once, watched for anything that grows."""

import json
import statistics
import time
from contextlib import ExitStack, suppress

import psutil

from duly.model.jobs import STORED
from tests.chaos.checker import Checker
from tests.chaos.fleet import AUTOSCALER, WORKER, Fleet
from tests.support.waiting import wait_until

CALLS_A_SECOND = 10
SAMPLES = 90
# How much each may grow from the run's second third to its last. The first is for warming up.
ALLOWED = dict.fromkeys(["supervisor MB", "child MB", "slot MB", "autoscaler MB", "producer MB"], 1)
ALLOWED |= {"descriptors": 5, "jobs stored": 50}
# These follow the workload's bursts. Never dropping one of their kinds would add far more.
ALLOWED |= {"records": 100, "history entries": 500, "store MB": 0.4}


def soak(folders, seed, seconds):
    """Yields each back end's name, breaches and figures."""
    with ExitStack() as stack:
        fleets = {name: Fleet(name, folder, faulty=False) for name, folder in folders.items()}
        for fleet in fleets.values():
            stack.enter_context(fleet)
        for fleet in fleets.values():
            fleet.add("worker", 1, lambda _: WORKER)
            fleet.add("autoscaler", 1, lambda _: AUTOSCALER)
            fleet.add_producer(seed, CALLS_A_SECOND)
        samples, started = {name: [] for name in fleets}, time.monotonic()
        for number in range(1, SAMPLES + 1):
            time.sleep(max(0, started + seconds * number / SAMPLES - time.monotonic()))
            for name, fleet in fleets.items():
                samples[name].append(sample := _sample(fleet))
                with (fleet.folder / "samples").open("a") as log:
                    print(json.dumps(sample), file=log)
        for fleet in fleets.values():
            fleet.nodes[-1].process.kill()
            fleet.cli("cron", "disable", "tests.chaos.workload.tick")
        for name, fleet in fleets.items():
            yield name, *_reckon(fleet, name, samples[name])


def _sample(fleet):
    worker, autoscaler, producer = (node.family() for node in fleet.nodes)
    processes = [*worker, autoscaler[0], producer[0]]  # A scaled pool's come and go.
    store, server_metrics = fleet.store, fleet.store.server_metrics()
    queues = store.stats().queues.values()
    return {
        "supervisor MB": _megabytes(worker[0]),
        "child MB": _megabytes(worker[1]),
        "slot MB": statistics.median(map(_megabytes, worker[2:])),
        "autoscaler MB": _megabytes(autoscaler[0]),
        "producer MB": _megabytes(producer[0]),
        "descriptors": sum(process.num_fds() for process in processes),
        "jobs stored": sum(queue.count(state) for queue in queues for state in STORED),
        "records": len(store.all_records("")),
        "history entries": store.history.extent().entries,
        "store MB": (
            server_metrics.disk or server_metrics.memory or fleet.services[0].server.size()
        )
        / 2**20,
    }


def _megabytes(process):
    return process.memory_info().rss / 2**20


def _reckon(fleet, backend, samples):
    def checker():
        return Checker(fleet.ledger.refresh(), backend)

    with suppress(AssertionError, psutil.NoSuchProcess):
        wait_until(lambda: not any(checker().lost()), "the work to end")
    breaches, figures = checker().breaches(), {"runs": checker().figures()["runs"]}
    for measure in samples[0]:
        values = [sample[measure] for sample in samples]
        before, after = _last_two(values, parts=3)
        figures[measure] = f"{before:.1f} then {after:.1f}"
        if keeps_growing(values, ALLOWED[measure]):
            breaches.append(f"growth: {measure} went from {before:.1f} to {after:.1f}")
    return breaches, figures


def keeps_growing(values, allowed):
    """A heap or a table keeps the size of its largest burst, so a rise that stops is no leak."""
    (second_third, last_third), (fifth, sixth) = _last_two(values, 3), _last_two(values, 6)
    return last_third - second_third > allowed and sixth - fifth > allowed / 4


def _last_two(values, parts):
    size = len(values) // parts
    return statistics.median(values[-2 * size : -size]), statistics.median(values[-size:])
