"""`duly jobs list`, which prints each match as it is found."""

import sys
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from duly.admin.blocked.reasons import Explainer
from duly.admin.job_details import JobSummary, summary
from duly.admin.queues import check_queue
from duly.admin.search.notes import coverage
from duly.admin.search.query import Query, read_query
from duly.admin.search.run import Search
from duly.cli import output
from duly.cli.common import AppFlag, JobFlag, JsonFlag, LimitFlag, QueueFlag, open_app
from duly.cli.output import first_line, local_time, say, warn
from duly.client.core import Core
from duly.model.ids import ID_LENGTH
from duly.model.jobs import State

_WIDEST_GUESS = 40


def list_jobs(
    where: Annotated[
        list[str] | None,
        typer.Option(
            "--where",
            "-w",
            metavar="[NAME=]VALUE",
            help="An argument or log context, like ride_id=123. With no name, also an id, part "
            "of a job's name, or error text. Repeat it to ask for more.",
        ),
    ] = None,
    state: Annotated[State | None, typer.Option(help="Only jobs in this state.")] = None,
    queue: QueueFlag = None,
    job: JobFlag = None,
    since: Annotated[
        str, typer.Option(metavar="TIME", help="Like 2h, yesterday or '2027-01-31 14:30'.")
    ] = "",
    until: Annotated[
        str, typer.Option(metavar="TIME", help="Both are local times, unless they name a zone.")
    ] = "",
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """List or search waiting, running, dead and finished jobs."""
    core = open_app(app)
    stats = core.metrics.stats()
    filters = {"state": state or "", "queue": queue or "", "job": job or ""}
    query = read_query(stats.now, None, where=where or (), since=since, until=until, **filters)
    search, printer = Search(core, query, stats), _JsonList() if json else _Table(core)
    count = 0
    for rows in _rows(core, search, output.row_limit(limit, json)):
        printer.add(rows)
        count += len(rows)
    # History may know a name that the code has dropped, so only now can one be called a typo.
    if queue is not None and not count:
        check_queue(core, queue)
    if job is not None and not count:
        core.definition(job)
    printer.finish()
    for note in (*_period(query), *coverage(core, search, is_empty=not count).notes):
        warn(note)


def _rows(core: Core, search: Search, limit: int | None) -> Iterator[list[JobSummary]]:
    reason, left = Explainer(core, is_thorough=True).reason, limit or sys.maxsize
    for hits in search.steps():
        if shown := hits[:left]:
            yield [summary(hit.job, reason(hit.job)) for hit in shown]
        if (left := left - len(hits)) < 0:
            output.warn_truncated(limit or 0)
            return


def _period(query: Query) -> list[str]:
    since = f" from {local_time(query.since)}" if query.since else ""
    until = "" if query.until is None else f" up to {local_time(query.until)}"
    return [f"The search covers the time{since}{until}."] if query.has_period else []


class _JsonList:
    """If the search fails part-way the list is never closed, so no program takes it for whole."""

    def __init__(self) -> None:
        self._is_open = False

    def add(self, rows: list[JobSummary]) -> None:
        members = msgspec.json.format(msgspec.json.encode(rows))[1:-2]
        sys.stdout.buffer.write((b"," if self._is_open else b"[") + members)
        sys.stdout.flush()
        self._is_open = True

    def finish(self) -> None:
        say("\n]" if self._is_open else "[]")


class _Table:
    """It prints rows before it has seen them all, so its widths come from the app's own names."""

    def __init__(self, core: Core) -> None:
        self._widths = {
            "id": ID_LENGTH,
            "job": min(max(map(len, core.definitions), default=0), _WIDEST_GUESS),
            "queue": min(max(map(len, core.catalog.queues), default=0), _WIDEST_GUESS),
            "state": max(map(len, State)),
        }
        self._has_headings = False

    def add(self, rows: list[JobSummary]) -> None:
        lines = [_cells(row) for row in rows]
        if not self._has_headings:
            lines.insert(0, {heading: heading for heading in lines[0]})
            self._has_headings = True
        for column in lines[0]:
            widest = max(len(line[column]) for line in lines)
            self._widths[column] = max(self._widths.get(column, 0), widest)
        padded = ([it.ljust(self._widths[name]) for name, it in line.items()] for line in lines)
        say("\n".join("  ".join(cells).rstrip() for cells in padded))

    def finish(self) -> None:
        if not self._has_headings:
            say("No jobs.")


def _cells(job: JobSummary) -> dict[str, str]:
    notes = [f"{job.blocked_by}: waits for {job.waiting_for}"] if job.blocked_by else []
    notes += [first_line(job.error)] if job.error else []
    cells = {column: str(getattr(job, column)) for column in ("id", "job", "queue", "state")}
    return cells | {"when": local_time(job.since), "blocked by, or last error": "; ".join(notes)}
