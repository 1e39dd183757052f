"""How each system's worker is started, in one process at its best settings, and timed."""

import shutil
import sys
from pathlib import Path

from benchmarks.rig import wait_until

_RUBY = str(Path(__file__).parent / "contenders" / "with_sidekiq.rb")
_CELERY = "celery -A MODULE worker -c 16 -l warning --without-mingle --without-gossip"
_WORKERS = {
    "duly": "duly worker --app MODULE:app -c 16",
    "dramatiq": "dramatiq MODULE -p 1 -t 16",
    "huey": "huey.bin.huey_consumer MODULE.huey -w 16 -k thread -q -n",
    "huey, one thread": "huey.bin.huey_consumer MODULE.huey -w 1 -k thread -q -n",
    "celery, threads": f"{_CELERY} --without-heartbeat -P threads",
    "celery, prefork": f"{_CELERY} --without-heartbeat -P prefork",
    "taskiq": "taskiq worker MODULE:broker --workers 1 --max-async-tasks 16 --max-prefetch 64"
    " --no-parse --log-level WARNING",
}


def _contender(system):
    return f"with_{system.partition(',')[0]}"


def worker(rig, system):
    if system == "sidekiq":
        return rig.running(shutil.which("sidekiq"), "-r", _RUBY, "-c", "16", "-e", "production")
    if system.startswith("pgqueuer"):
        return rig.calling("with_pgqueuer", f"work(16, {'pooled' in system})")
    command = _WORKERS[system].replace("MODULE", f"benchmarks.contenders.{_contender(system)}")
    return rig.running(sys.executable, "-m", *command.split())


def call(rig, system, statement):
    if system == "sidekiq":
        rig.run("ruby", "-r", _RUBY, "-e", statement)
    else:
        rig.call(_contender(system), statement)


def calling(rig, system, statement):
    if system == "sidekiq":
        return rig.running("ruby", "-r", _RUBY, "-e", statement)
    return rig.calling(_contender(system), statement)


def rate_in_ledger(rig, system):
    wait_until(lambda: "all" in dict(rig.ledger()), f"{system} to run every job")
    times = {word: float(at) for word, at in reversed(rig.ledger())}
    return rig.jobs / (times["all"] - times["first"])


def drain(rig, system, start_worker=None):
    """Jobs a second, for a store that `rig.fresh` has just emptied."""
    call(rig, system, "fill()")
    with start_worker() if start_worker else worker(rig, system):
        return rate_in_ledger(rig, system)
