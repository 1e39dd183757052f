"""What the jobs in the Celery guide call. Calls are noted in a file, which no rollback undoes."""

import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from django.db import connection, transaction
from shop.models import Order

import duly
from duly.runtime import timing

LEDGER = Path("ledger")
_scans = []


def note(name, *values):
    with LEDGER.open("a") as file:
        file.write(json.dumps([name, *values]) + "\n")


def calls(name, *first):
    """The rest of the values of each such call."""
    start = [name, *first]
    lines = LEDGER.read_text().split("\n")[:-1] if LEDGER.exists() else []
    return [it[len(start) :] for it in map(json.loads, lines) if it[: len(start)] == start]


def mail_receipt(order):
    note("receipt", order.email)


def charge(order):
    if "declined" in order.email:
        raise ValueError("declined")


def upload(order_id):
    note("upload", order_id)
    if order_id == "malformed":
        raise ValueError(order_id)
    if order_id == "down" or duly.current().attempt < 3:
        raise ConnectionError(order_id)


def post(url):
    note("post", url, duly.current().queue)
    if url == "malformed":
        raise ValueError(url)
    delays = {"busy": "0", "closed": "3600"}
    status = 429 if url in delays else 200
    return SimpleNamespace(status_code=status, headers={"Retry-After": delays.get(url)})


def disable_webhook(url):
    note("disable", url)


def render_invoice(order_id, language):
    if language != "fr":
        raise LookupError(f"no template in {language}")


def tell_staff(*values):
    note("staff", *values)


def watch_query(execute, sql, *rest):
    note("query", duly.current().id, sql.split()[0])
    return execute(sql, *rest)


def make_request():
    return SimpleNamespace(orders=Order.objects.all())


def pay_back(order_id):
    charge(Order.objects.get(id=order_id))


def send_notice(order, users, details):
    note("notice", order.id, order.state, repr(users), repr(details))


def rebuild_index():
    note("index")


def poll_inbox():
    note("poll")


def mail_report(customer_id):
    note("report", customer_id)


def import_file(path):
    if "corrupt" in path:
        raise ValueError(f"{path} is corrupt")
    return path.upper()


def publish(upload_id, results):
    if upload_id == "unpublishable":
        raise ValueError("the shelf is full")
    note("publish", upload_id, list(results))


def discard(upload_id, error):
    note("discard", upload_id, error)


def write_archive(order_id):
    with transaction.atomic() if order_id % 2 else nullcontext(), connection.cursor() as cursor:
        Order.objects.filter(id=order_id).update(state="archiving")
        cursor.execute("SELECT pg_sleep(600)")


def remove_partial_archive(order_id):
    time.sleep(timing.STOP_WINDOW + 0.5)  # The slow work: longer than `timeout` alone would allow.
    Order.objects.filter(id=order_id).update(state="cleaned")


def recognise_text(path):
    _scans.append(path)
    with ProcessPoolExecutor(1) as pool:
        note("scan", os.getpid(), len(_scans), pool.submit(len, path).result())


def make_folder():
    return duly.current().id


def print_page(folder, page):
    if page == "torn":
        raise ValueError(page)
    if page == "endless":
        time.sleep(600)


def remove_folder(folder):
    note("removed", folder)
