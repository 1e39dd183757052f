"""Commands that enqueue, look up, cancel and move jobs."""

import re
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from duly.admin import jobs
from duly.admin.moving.mover import move_jobs
from duly.cli import job_details, search, steps
from duly.cli.common import AppFlag, IdArgument, JsonFlag, open_app
from duly.cli.output import print_json, print_result, progress, report, say
from duly.client.batch import read_item
from duly.client.core import nobody_commits
from duly.client.job import Job
from duly.client.origins import enqueued_by
from duly.model.errors import InvalidArguments
from duly.model.jobs import VANISHED, Origin
from duly.stores import open_store, resolve
from duly.stores.urls import redact
from duly.worker.maintenance.recovery import recover

group = typer.Typer(help="Look jobs up, and signal, cancel or move them.", no_args_is_help=True)


def enqueue(
    name: Annotated[str, typer.Argument(metavar="JOB", help="Its name, like shop.send_receipt.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[VALUE | NAME=VALUE]...", help="Each is JSON, or else plain text."),
    ] = None,
    delay: Annotated[
        str | None, typer.Option(help="How long from now it is due, like 10m.")
    ] = None,
    at: Annotated[str | None, typer.Option(help="When it is due, like 2027-01-31T09:00Z.")] = None,
    priority: Annotated[int | None, typer.Option(help="From -10 to 10, higher first.")] = None,
    queue: Annotated[str | None, typer.Option(help="Another of the app's queues.")] = None,
    timeout: Annotated[str | None, typer.Option(help="In place of the job's, like 2h.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For middleware and hooks.")
    ] = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Enqueue a job by name, and print its id."""
    core = open_app(app)
    definition = core.definition(name)
    positional, named = [], {}
    for argument in arguments or ():
        if match := re.fullmatch(r"(?s)([^\W\d]\w*)=(.*)", argument):
            named[match[1]] = match[2]
        else:
            positional.append(argument)
    read = partial(read_item, definition) if definition.batch else definition.signature.read_typed
    args, kwargs = read(tuple(positional), named)
    job: Job[..., object, object] = Job(core, definition)
    options = job.with_options(
        delay=delay,
        at=_read_time(at) if at else None,
        priority=priority,
        queue=queue,
        timeout=timeout,
        headers=dict(map(_read_header, header or ())),
    )
    with nobody_commits(), enqueued_by(Origin("command")):
        handle = options.enqueue(*args, **kwargs)
    report({"id": handle.id, "job": job.name, "queue": queue or job.queue}, handle.id, json)


def _read_header(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (name and sign):  # It is not quoted, as it may be a secret.
        raise InvalidArguments("--header takes NAME=VALUE, like --header tenant=acme.")
    return name, value


def _read_time(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    raise InvalidArguments(f"{text!r} is not a time: write it like 2027-01-31T09:00Z.")


group.command("list", epilog="duly jobs list --where ride_id=123 --since 2h")(search.list_jobs)


show = group.command(epilog="duly jobs show 01k2f3g4h5j6k7m8n9p0qr")(job_details.show)


group.command(epilog="duly jobs send 01k2f3g4h5j6k7m8n9p0qr approval true")(steps.send)


@group.command(epilog="duly jobs cancel 01k2f3g4h5j6k7m8n9p0qr --reason 'order withdrawn'")
def cancel(
    job_id: IdArgument,
    reason: Annotated[str, typer.Option(help="Kept with the job for a day.")] = "cancelled by hand",
    force: Annotated[
        bool, typer.Option("--force", help="Replace its process if it has not stopped in 2 s.")
    ] = False,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Cancel a waiting or running job."""
    print_result(jobs.cancel_job(open_app(app), job_id, reason, force), json)


@group.command(epilog="duly jobs move --to postgresql://localhost/shop")
def move(
    to: Annotated[str, typer.Option(metavar="URL", help="The store to move them to.")],
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Move waiting, scheduled and dead jobs to another store. If it stops, run it again."""
    core, url = open_app(app), resolve(to)
    for owner in core.store.heartbeat([]).lapsed:  # There may be no worker left to do this.
        recover(core.store, owner, known_dead=False, crash=VANISHED)
    total = sum(sum(queue.counts.values()) for queue in core.store.stats().queues.values())
    with progress("Moving jobs") as show:
        moved = move_jobs(core.store, open_store(url, core.namespace), lambda n: show(n, total))
    if json:
        print_json({"moved": dict(moved.jobs), "paused": moved.paused, "left": moved.left})
        return
    parts = ", ".join(f"{count:,} {state}" for state, count in moved.jobs.items())
    say(f"Moved to {redact(url)}: {parts or 'no jobs'}.")
    if core.history:
        say("History stays behind, so jobs that have ended can be looked up only in the old store.")
    if moved.paused:
        say(f"Paused there, as here: {', '.join(moved.paused)}.")
    if moved.left:
        say(f"Left behind: {moved.left:,} running or new. Run this again once the workers stop.")
