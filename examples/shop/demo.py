"""A bad day at the shop: orders come in, a flood of exports arrives, and a worker is killed."""

import importlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from decimal import Decimal
from pathlib import Path

import psutil
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from .service import Service

EXPORTS = 550
BULK = "within_20_seconds"
WORK = {"within_2_seconds": "card charges", "within_10_seconds": "receipts", BULK: "bulk exports"}
PATIENCE = 120
APP = f"{__package__}.jobs"


def duly(*arguments):
    return [sys.executable, "-m", "duly", *arguments, "--app", APP]


class Day:
    def __init__(self, folder, service):
        os.environ.update(SHOP_FOLDER=str(folder), SHOP_SERVICE=service.url)
        self.shop = importlib.import_module(APP)
        self.folder, self.service = folder, service
        self.began = time.monotonic()
        self.story = []
        self.queues = {}
        self.orders = self.exports = self.most_workers = 0
        self.closing = threading.Event()

    def play(self, runner, live):
        def watch_until(condition):
            while not condition():
                if runner.poll() is not None or time.monotonic() - self.began > PATIENCE:
                    sys.exit(f"The demo stalled:\n{(self.folder / 'log').read_text()[-3000:]}")
                self.look()
                live.update(self.picture())
                time.sleep(0.4)

        def tell(event):
            self.story.append(f"{time.monotonic() - self.began:4.0f} s  {event}")
            if not live.console.is_terminal:
                live.console.print(self.story[-1], self.table(), "")

        watch_until(lambda: sum(queue["workers"] for queue in self.queues.values()) >= 2)
        customers = threading.Thread(target=self.take_orders, daemon=True)
        customers.start()
        tell("The shop opens. The bulk pool has no work, so it has no workers.")
        for url in re.findall(r'"url":"(.*?)"', (self.folder / "log").read_text()):
            tell(f"Watch it on the dashboard: {url}")
        watch_until(lambda: self.orders >= 12)

        flood = (self.shop.build_export.prepare(customer) for customer in range(EXPORTS))
        self.exports = len(self.shop.app.enqueue_many(flood))
        self.look()
        tell(f"{EXPORTS} exports arrive at once.")
        watch_until(lambda: self.most_workers >= 2 or not self.unfinished(BULK))

        victim = next(p for p in psutil.Process(runner.pid).children() if BULK in p.cmdline())
        victim.kill()
        tell(f"kill -9 {victim.pid}: a bulk worker dies with jobs in hand.")
        watch_until(lambda: not self.unfinished(BULK) and not self.queues[BULK]["workers"])

        tell("The flood is over, and the bulk pool is back at zero.")
        self.closing.set()
        customers.join()
        self.look()
        watch_until(lambda: not any(map(self.unfinished, WORK)))

    def take_orders(self):
        for number in itertools.count():
            if self.closing.wait(0.2):
                return
            order = self.shop.Order(number, {"Tea": Decimal("4.50"), "Scone": Decimal("3.25")})
            self.shop.charge.enqueue(order)
            self.shop.render_receipt.enqueue(order)
            self.orders += 1

    def look(self):
        status = json.loads(subprocess.check_output(duly("status", "--json")))
        self.queues = {queue["name"]: queue for queue in status["queues"]}
        self.most_workers = max(self.most_workers, self.queues[BULK]["workers"])

    def unfinished(self, name):
        return sum(self.queues[name][state] for state in ("ready", "running", "scheduled"))

    def on_time(self, name):
        starts = self.folder / "starts"
        lines = starts.read_text().split("\n")[:-1] if starts.exists() else []
        first = {
            job: float(wait)
            for queue, job, wait in map(str.split, reversed(lines))
            if queue == name
        }
        met = sum(wait <= self.queues[name]["within"] for wait in first.values())
        return f"{met / len(first):.0%}" if first else "-"

    def table(self):
        table = Table("work", "queue", box=None)
        for heading in ("waiting", "latency", "on time", "workers"):
            table.add_column(heading, justify="right")
        for name, queue in self.queues.items():
            colour = "green" if queue["latency"] <= queue["within"] else "red"
            latency = f"[{colour}]{queue['latency']:.1f} s"
            table.add_row(
                WORK[name],
                name,
                str(queue["ready"]),
                latency,
                self.on_time(name),
                str(queue["workers"]),
            )
        return table

    def picture(self):
        return Group(self.table(), "", *self.story)

    def audit(self, console):
        """Counts what the work left behind, not what Duly says of it."""
        counts = {
            "charges the provider took": (self.orders, len(self.service.charges)),
            "receipts on disk": (self.orders, len(list(self.folder.glob("receipts/*.html")))),
            "exports on disk": (self.exports, len(list(self.folder.glob("exports/*.csv.gz")))),
        }
        console.print()
        for what, (enqueued, done) in counts.items():
            console.print(f"  {done:4} of {enqueued:4} {what}")
        console.print(
            f"  {len(self.service.failures)} calls to the flaky service failed and were retried"
        )
        enqueued, done = map(sum, zip(*counts.values(), strict=True))
        console.print(f"\n[bold]enqueued {enqueued}, done {done}, lost {enqueued - done}")
        return enqueued - done


def main():
    console = Console(highlight=False)
    with (
        tempfile.TemporaryDirectory(prefix="duly-demo-") as name,
        Path(name, "log").open("w") as log,
    ):
        day = Day(Path(name), Service())
        runner = subprocess.Popen(duly("run", "--tick", "1s", "--port", "0"), stderr=log)
        try:
            with Live(console=console, transient=not console.is_terminal) as live:
                day.play(runner, live)
        finally:
            day.closing.set()
            runner.terminate()
            runner.wait()
        sys.exit(1 if day.audit(console) else 0)


if __name__ == "__main__":
    main()
