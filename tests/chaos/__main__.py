"""python -m tests.chaos [BACKEND]... [--faults N] [--seed N] [--soak MINUTES]"""

import argparse
import math
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.backends import BACKENDS
from tests.chaos.soak import soak
from tests.chaos.trial import run_trial

ROUND = 36  # Faults.

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("backends", nargs="*", help=f"of {', '.join(BACKENDS)}; all by default")
parser.add_argument("--faults", type=int, default=1000, help="in all, shared between them")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--soak", type=float, help="no faults: watch memory and storage for this long")
options = parser.parse_args()
if unknown := set(options.backends) - set(BACKENDS):
    parser.error(f"there is no back end {unknown.pop()!r}; choose from {', '.join(BACKENDS)}")
backends = options.backends or [*BACKENDS]
os.environ["CI"] = "true"  # A missing server is a failure.


def report(backend, breaches, figures):
    print(f"{backend:9}", ", ".join(f"{name} {value}" for name, value in figures.items()))
    print(*(f"  {breach}\n" for breach in breaches[:20]), sep="", end="", flush=True)
    return bool(breaches)


def rounds(backend, faults):
    """Each has servers of its own, with other settings."""
    for number, done in enumerate(range(0, faults, ROUND)):
        (folder := folders[backend] / str(number)).mkdir()
        seed = f"{options.seed}{backend}{number}"
        yield backend, *run_trial(backend, folder, seed, min(ROUND, faults - done))


root = Path(tempfile.mkdtemp(prefix="duly-chaos-"))
print(
    f"Seed {options.seed}. Logs, ledgers and settings are in {root}, and stay if a check fails.",
    flush=True,
)
folders = {backend: root / backend for backend in backends}
for folder in folders.values():
    folder.mkdir()
if options.soak:
    results = soak(folders, options.seed, options.soak * 60)
else:
    each = math.ceil(options.faults / len(backends))
    results = (result for name in backends for result in rounds(name, each))
if sum(report(*result) for result in results):
    sys.exit(1)
shutil.rmtree(root)
