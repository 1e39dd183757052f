"""A large app: 200 queues, with targets from a minute to an hour, and 1,000 job names."""

import time

import duly
from benchmarks.contenders import URL, note

QUEUES, JOBS = 200, 1000

app = duly.App(URL)
for number in range(QUEUES):
    app.queue(f"queue_{number}", within=f"{1 + number % 60}m")


def _ping(sent: float) -> None:
    note(time.time() - sent)


jobs = [app.job(queue=f"queue_{n % QUEUES}", name=f"job_{n}")(_ping) for n in range(JOBS)]


def send_ping():
    jobs[0].enqueue(time.time())
