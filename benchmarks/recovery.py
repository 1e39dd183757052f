"""Recovery at the real intervals: from kill -9 until all 16 running jobs have started again."""

import os
import signal
import time

from benchmarks.rig import wait_until


def restart_time(rig, pid, starts):
    killed = time.time()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(rig.ledger()) >= starts + 16, "the jobs to start again")
    return float(rig.ledger()[-1][1]) - killed


def measure(rig):
    for store in rig.stores:
        times = {}
        for victim in ("child", "worker"):
            rig.fresh(store)
            rig.call("with_duly", "[hang.enqueue() for _ in range(16)]")
            with rig.duly_worker() as worker:
                wait_until(lambda: len(rig.ledger()) == 16, "the jobs to start")
                if victim == "child":
                    times[victim] = restart_time(rig, int(rig.ledger()[0][0]), 16)
                    continue
                with rig.duly_worker():
                    times[victim] = restart_time(rig, worker.pid, 16)
        print(
            f"  {store:12}a child: {times['child']:.1f} s, a whole worker: {times['worker']:.1f} s"
        )
