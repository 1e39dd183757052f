"""An idle `duly run` with 200 queues and 1,000 job names, and every pool at zero."""

import sys
import time
from contextlib import closing

import duly
from benchmarks.rig import cpu_seconds, wait_until
from duly.model.keys import POOL_KNOWLEDGE

APP = "benchmarks.contenders.many_queues:app"
SPAN = 60  # Some of its work is done once a minute.


def measure(rig):
    for store in rig.stores:
        rig.fresh(store)
        command = sys.executable, "-m", "duly", "run", "--app", APP, "--port", "0"
        with rig.running(*command) as process, closing(duly.App(rig.url)._core.store) as home:
            wait_until(lambda: home.records(POOL_KNOWLEDGE), "its first decisions")
            time.sleep(5)
            ours, server = cpu_seconds(process), rig.server_cpu(store)
            time.sleep(SPAN)
            ours, server = cpu_seconds(process) - ours, rig.server_cpu(store) - server
            rig.call("many_queues", "send_ping()")
            [[wait]] = wait_until(rig.ledger, "a pool to wake")
        print(
            f"  {store:12}{ours / SPAN:.1%} of a core, and {server / SPAN:.1%} in the server. "
            f"A job with a target of a minute started in {float(wait):.1f} s",
            flush=True,
        )
