"""python -m benchmarks [drain] [idle] [recovery] [backlog]"""

import sys

from benchmarks import backlog, drain, idle, recovery
from benchmarks.rig import Rig

PARTS = {"drain": drain, "idle": idle, "recovery": recovery, "backlog": backlog}

for name in sys.argv[1:] or PARTS:
    print(f"\n{PARTS[name].__doc__}", flush=True)
    with Rig() as rig:
        PARTS[name].measure(rig)
