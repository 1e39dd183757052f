"""The shop's background work, on three queues named for how soon it must start."""

import csv
import gzip
import html
import io
import json
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import duly

FOLDER = Path(os.environ["SHOP_FOLDER"])
SERVICE = os.environ["SHOP_SERVICE"]
fetch = build_opener(ProxyHandler({})).open

app = duly.App(f"sqlite:///{FOLDER}/duly.db")
app.queue(
    within="20s", concurrency=4, min_workers=0, max_workers=4, scaling=duly.Deadline(cooldown="2s")
)


@dataclass
class Order:
    number: int
    items: dict[str, Decimal]


@app.job(within="2s", retry=duly.Retry(on=OSError, backoff="200ms"))
def charge(order: Order) -> None:
    # The provider sometimes fails, and a job may run twice. The key makes both harmless.
    amount = sum(order.items.values())
    fetch(f"{SERVICE}/charge?key={order.number}&amount={amount}", data=b"", timeout=5).close()


@app.job(within="10s")
def render_receipt(order: Order) -> None:
    rows = "".join(f"<tr><td>{html.escape(item)}<td>{price}" for item, price in order.items.items())
    page = f"<h1>Order {order.number}</h1><table>{rows}</table><p>{sum(order.items.values())}"
    publish(FOLDER / "receipts" / f"{order.number}.html", page.encode())


@app.job(within="20s", retry=duly.Retry(on=OSError, backoff="200ms"))
def build_export(customer: int) -> None:
    with fetch(f"{SERVICE}/sales?customer={customer}", timeout=5) as response:
        sales = json.load(response)
    table = io.StringIO()
    csv.writer(table).writerows([("day", "amount"), *sales])
    publish(FOLDER / "exports" / f"{customer}.csv.gz", gzip.compress(table.getvalue().encode()))


def publish(path: Path, content: bytes) -> None:
    """Written aside and renamed, so that a killed worker leaves no half of a file."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_bytes(content)
    draft.replace(path)


class Stopwatch(duly.Middleware):
    """Notes how long each job waited to start, for the demo to judge Duly by."""

    @contextmanager
    def enqueue(self, outgoing):
        outgoing.headers["sent"] = str(time.time())
        yield

    @contextmanager
    def run(self, run):
        wait = time.time() - float(run.headers["sent"])
        with (FOLDER / "starts").open("a") as starts:
            starts.write(f"{run.queue} {run.id} {wait}\n")
        yield


app.use(Stopwatch())
