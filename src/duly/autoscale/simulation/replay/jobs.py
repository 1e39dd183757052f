"""The app that a replay runs: jobs that sleep, and then record their wait in a file."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from duly.autoscale.simulation.scenario import QUEUE, Scenario
from duly.client.app import App
from duly.client.enqueue import Call
from duly.runtime import timing

SETTINGS = "DULY_REPLAY"


class Settings(Struct):
    url: str
    namespace: str
    ledger: str
    scenario: Scenario
    speed: float
    names: int = 1  # How many job names the log has.
    start_file: str = ""  # A file that will say when this worker may begin.


def build(settings: Settings) -> tuple[App, Callable[[int, int, float, float], Call]]:
    """The app, and a way to prepare a job from its name's place, number, due time and run time."""
    app, scenario = App(settings.url, namespace=settings.namespace), settings.scenario
    app.queue(
        QUEUE,
        within=max(scenario.within / settings.speed, 0.001),
        concurrency=scenario.concurrency,
        min_workers=scenario.min_workers,
        max_workers=scenario.max_workers,
        scaling=scenario.policy,
    )

    @app.on("worker_start")
    def boot() -> None:
        timing.STATISTICS = max(timing.STATISTICS / settings.speed, 0.05)
        start_file = Path(settings.start_file)
        while not (start_file.exists() and (start_at := start_file.read_text()).endswith("\n")):
            time.sleep(min(max(scenario.boot / settings.speed / 2, 0.02), 1))
        time.sleep(max(0, float(start_at) - time.time()))

    def sleep(number: int, due: float, runtime: float) -> None:
        wait = time.time() - due
        time.sleep(runtime)
        with Path(settings.ledger).open("a") as ledger:
            ledger.write(f"{number} {wait}\n")

    # A log's own names may not be ones that a job can have.
    jobs = [
        app.job(queue=QUEUE, name=f"replay_{n}", timeout=None)(sleep) for n in range(settings.names)
    ]

    def prepare(name: int, number: int, due: float, runtime: float) -> Call:
        job = jobs[name].with_options(delay=max(0, due - time.time()))
        return job.prepare(number, due, runtime)

    return app, prepare


def __getattr__(name: str) -> App:
    """A replay's workers load `app` from here, built from what their environment says."""
    if name != "app" or SETTINGS not in os.environ:
        raise AttributeError(name)
    return build(msgspec.json.decode(os.environ[SETTINGS], type=Settings))[0]
