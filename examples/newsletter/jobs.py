"""One app on three back ends: a rate-limited workflow whose queues are on Redis, RabbitMQ and SQS.

    export RENDER_URL=redis://... MAIL_URL=amqp://... EVENTS_URL=sqs://
    duly migrate --app jobs && duly run --app jobs &
    python jobs.py 50

A queue whose variable is not set stays in the app's store, so it also runs with no server.
"""

import os
import sys
from pathlib import Path

import duly

app = duly.App()
app.queue("render", within="1m", url=os.environ.get("RENDER_URL"))
app.queue("mail", within="1m", url=os.environ.get("MAIL_URL"))
app.queue("events", within="5m", url=os.environ.get("EVENTS_URL"))


def write(name: str, text: str) -> None:
    """Each effect has a file of its own, so a job that runs twice changes nothing."""
    Path("out").mkdir(exist_ok=True)
    Path("out", name).write_text(text)


@app.job(queue="render")
def render(reader: int) -> str:
    cache.enqueue(reader)
    return f"Dear reader {reader}"


@app.job(queue="mail", limits=duly.Rate(10, per="1s"))
def send(reader: int) -> int:
    write(f"letter-{reader}", duly.current().inputs[0])
    copy.enqueue(reader)
    track.enqueue(reader)
    return reader


@app.job(queue="events")
def report() -> int:
    return len(set(duly.current().inputs))


@app.job(queue="render")
def cache(reader: int) -> None:
    write(f"preview-{reader}", "cached")


@app.job(queue="mail")
def copy(reader: int) -> None:
    write(f"copy-{reader}", "filed")


@app.job(queue="events")
def track(reader: int) -> None:
    write(f"event-{reader}", "sent")


if __name__ == "__main__":
    flow = app.workflow("newsletter")
    letters = [
        flow.add(send.prepare(reader), after=flow.add(render.prepare(reader)))
        for reader in range(int(sys.argv[1]))
    ]
    total = flow.add(report.prepare(), after=letters)
    flow.start()
    print(f"Sent {total.result(timeout='10m')} letters.")
