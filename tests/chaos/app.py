"""The app that faults are thrown at, and how its jobs and their callers write to the ledger."""

import os
import time
import uuid
from contextlib import contextmanager

import duly
from tests.chaos.constants import SCALED, SLOTS
from tests.chaos.ledger import note

LEDGER, NODE = os.environ["CHAOS_LEDGER"], os.environ["CHAOS_NODE"]
PIDS = [os.getpid(), os.getppid()]  # A forked slot inherits its child's.

app = duly.App(history=os.environ["CHAOS_HISTORY"])
app.queue(within="5s", concurrency=SLOTS)
app.queue(SCALED, concurrency=SLOTS, max_workers=2, scaling=duly.Depth(3, cooldown="2s"))


@contextmanager
def span(of, kind, key, **details):
    """Gives a dictionary, to be filled with what is known at its end."""
    ending = {"token": uuid.uuid4().hex}
    who = {"node": NODE, "pids": [os.getpid(), *PIDS]}
    note(LEDGER, "start", of=of, kind=kind, key=key, **ending, **who, **details)
    yield ending
    note(LEDGER, "end", of=of, **ending)


def running(kind, key):
    return span("run", kind, key, id=duly.current().id, attempt=duly.current().attempt)


def work(kind, key, seconds):
    with running(kind, key):
        time.sleep(seconds)


def call(kind, key, enqueue):
    """Returns the handle, if the call was accepted."""
    handle = None
    with span("call", kind, key) as ending:
        try:
            handle = enqueue()
            ending |= {"id": handle.id, "outcome": "accepted"}
        except duly.Unavailable as error:
            ending["outcome"] = "unknown" if error.job_id else "refused"
    return handle
