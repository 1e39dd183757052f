"""A `--platform` class that runs real processes. Like Heroku, it removes the highest numbers."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path


class Dynos:
    """Reads each pool's command from dynos.json, and lists its counts in dynos.log."""

    def __init__(self):
        self._running = defaultdict(list)

    def workers(self, pool):
        running = self._running[pool]
        for place, process in enumerate(running):
            if process.poll() is not None:
                running[place] = self._start(pool, place + 1)
        return [f"{pool}.{number}" for number in range(len(running), 0, -1)]

    def scale(self, pool, count):
        running = self._running[pool]
        while len(running) < count:
            running.append(self._start(pool, len(running) + 1))
        while len(running) > count:
            running[-1].terminate()
            running.pop().wait()
        with Path("dynos.log").open("a") as log:
            log.write(json.dumps({"pool": pool, "count": count}) + "\n")

    def _start(self, pool, number):
        command, name = json.loads(Path("dynos.json").read_text())[pool], f"{pool}.{number}"
        with Path(f"{name}.log").open("a") as log:
            environment = os.environ | {"DYNO": name}
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)
