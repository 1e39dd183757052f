"""The app that tests run workers on. Each test gets a copy, with its own lines added."""

import asyncio
import ctypes
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import duly

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_text())
app = duly.App(SETTINGS["url"], namespace=SETTINGS["namespace"])
once = duly.Retry(attempts=1)
hoard = []


def note(event, key="", **details):
    """Writes to a ledger outside the store, which is what tests believe."""
    with (HERE / "ledger").open("a") as ledger:
        entry = {"event": event, "key": key, "pid": os.getpid(), "at": time.time(), **details}
        ledger.write(json.dumps(entry) + "\n")


def begin(key):
    note("start", key, attempt=duly.current().attempt)


def is_open(gate):
    return (HERE / f"gate-{gate}").exists()


def pass_gate(gate):
    while not is_open(gate):
        time.sleep(0.02)


@app.job(within="5s")
def quick(key: str = "") -> None:
    note("end", key)


@app.job(within="5m")
def bulk(key: str = "") -> None:
    note("end", key)


@app.job(within="5s", keep="1h")
def add(a: int, b: int) -> int:
    return a + b


@app.job(within="5s", keep="1h", timeout="3d")
def gated(key: str, gate: str = "main") -> int:
    """Ignores any request to stop."""
    begin(key)
    pass_gate(gate)
    note("end", key)
    return os.getpid()


@app.job(within="5s", keep="1h")
async def gated_async(key: str) -> None:
    begin(key)
    try:
        while not is_open("main"):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note("interrupted", key)
        raise
    note("end", key)


@app.job(within="5s", keep="1h")
def polite(key: str) -> None:
    begin(key)
    while not is_open("main"):
        if duly.current().stopping:
            note("stopped", key)
            return
        time.sleep(0.02)
    note("end", key)


@app.job(within="5s", retry=duly.Retry(attempts=2, backoff=0.01))
def fail(key: str) -> None:
    begin(key)
    if not is_open("main"):
        raise ValueError(f"no good: {key}")
    note("end", key)


@app.job(within="5s", keep="1h")
def hold_gil(key: str, seconds: int) -> None:
    begin(key)
    ctypes.PyDLL(None).sleep(seconds)
    note("end", key)


@app.job(within="5s", keep="1h")
async def block_loop(key: str, seconds: int) -> None:
    begin(key)
    time.sleep(seconds)
    note("end", key)


@app.job(within="5s", timeout="1s", retry=once)
def stuck(key: str, in_c: bool = False) -> None:
    helpers = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
    note("start", key, helpers=[helper.pid for helper in helpers])
    ctypes.PyDLL(None).sleep(600) if in_c else helpers[0].wait()


@app.job(within="5s")
def segfault(key: str, company: int = 0) -> None:
    """Crashes once that many others have started in its process, or it has one to itself."""
    begin(key)
    lines = lambda: map(json.loads, (HERE / "ledger").read_text().splitlines())  # noqa: E731
    alone = sum(entry["key"] == key for entry in lines()) > 2
    while not alone and sum(entry["pid"] == os.getpid() for entry in lines()) <= company:
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGSEGV)


@app.job(within="5s", keep="1h")
def leak(key: str) -> None:
    begin(key)
    hoard.append(b"x" * 50 * 2**20)
