"""Takes two documents through the pipeline, a `kill -9` and a deploy, in a temporary folder."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

DOCUMENTS = {"acme": ("report", 6), "globex": ("memo", 2)}  # Each customer's, and its pages.
# The new code has a step before all those that the waiting jobs have saved.
SPLIT = '    pages = run.step("split", split, document)\n'
SCAN = '    run.step("scan", audit, f"scan {document} for viruses")\n'
PATIENCE = 90


def read(name):
    return Path(name).read_text() if Path(name).exists() else ""


def wait_for(text, file):
    deadline = time.monotonic() + PATIENCE
    while text not in read(file):
        if time.monotonic() > deadline:
            sys.exit(f"The demo stalled before {text!r}:\n{read('worker.log')[-3000:]}")
        time.sleep(0.05)


@contextlib.contextmanager
def worker():
    with Path("worker.log").open("a") as log:
        command = sys.executable, "-m", "duly", "worker", "--app", "pipeline:app"
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def play(pipeline):
    handles = {}
    for customer, (document, pages) in DOCUMENTS.items():
        Path(document).write_text("\n\n".join(f"page {n}" for n in range(1, pages + 1)))
        handles[document] = pipeline.process.enqueue(customer, document)
        print(f"{customer} sends a {document} of {pages} pages.")

    with worker() as first:
        wait_for("translating report.4", "worker.log")
        for process in [first, *psutil.Process(first.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):  # It may have followed its parent.
                process.kill()
        print(f"kill -9 {first.pid}: the worker dies in the middle of the report's fourth page.")

    with worker():
        print("Another worker starts, and takes over once the first one's lease has lapsed.")
        for document in handles:
            wait_for(f"approve {document}", "audit.log")
        print("Both documents await approval, and hold no slot.")

    Path("pipeline.py").write_text(read("pipeline.py").replace(SPLIT, SCAN + SPLIT))
    print(f"A deploy stops that worker, and adds a first step: {SCAN.strip()}")
    with worker():
        for document, handle in handles.items():
            handle.send("approval", True)
            print(f"The {document} is approved, and {handle.result(timeout=PATIENCE)}.")


def report():
    """Counts what the work left behind, not what Duly says of it."""
    done = Counter(read("audit.log").splitlines())
    print("", *(f"  {count} x {action}" for action, count in done.items()), "", sep="\n")
    repeated = done.total() - len(done)
    whole = sum(read(f"{name}.published") == read(name).upper() for name, _ in DOCUMENTS.values())
    print(f"published {whole} of {len(DOCUMENTS)}, actions {len(done)}, repeated {repeated}")
    return whole == len(DOCUMENTS) and not repeated


def main():
    source = Path(__file__).with_name("pipeline.py").resolve()
    with tempfile.TemporaryDirectory(prefix="duly-documents-") as folder, contextlib.chdir(folder):
        shutil.copy(source, folder)
        os.environ["DULY_URL"] = f"sqlite:///{folder}/duly.db"
        sys.path.insert(0, folder)
        import pipeline

        play(pipeline)
        sys.exit(0 if report() else 1)


if __name__ == "__main__":
    main()
