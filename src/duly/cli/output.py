"""Tables for people, and JSON for programs."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import msgspec

from duly.admin.results import Result
from duly.runtime.log_formats import printable

if TYPE_CHECKING:
    from duly.autoscale.controller.journal import Entry

T = TypeVar("T")
_TABLE_ROWS = 50


def print_json(data: object, one_line: bool = False) -> None:
    text = msgspec.json.encode(data)
    sys.stdout.buffer.write((text if one_line else msgspec.json.format(text)) + b"\n")
    sys.stdout.flush()


def print_result(result: Result, json: bool) -> None:
    fields = msgspec.structs.asdict(result)
    message = fields.pop("message")
    report(fields, message, json)


def report(data: object, text: str, json: bool) -> None:
    if json:
        print_json(data)
    else:
        say(text)


def print_list(
    items: Sequence[T], json: bool, empty: str, cells: Callable[[T], dict[str, object]]
) -> None:
    """`cells` gives an item's row, by heading."""
    if json or not items:
        report(items, empty, json)
    else:
        rows = list(map(cells, items))
        numeric = [heading for heading, cell in rows[0].items() if isinstance(cell, int)]
        print_table(list(rows[0]), (list(row.values()) for row in rows), numeric)


def row_limit(flag: int | None, json: bool) -> int | None:
    """By default a program gets every row, and a person a screenful."""
    return flag or (None if json else _TABLE_ROWS)


def first(items: Iterator[T], count: int | None) -> list[T]:
    shown = list(islice(items, count))
    if next(items, None):
        warn_truncated(len(shown))
    return shown


def warn_truncated(count: int) -> None:
    warn(f"these are the first {count:,}; raise --limit to see more.")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        # Ids and names get copied, so only the last column, which is prose, may be folded.
        last = heading == headings[-1]
        justify = "right" if heading in numeric else "left"
        table.add_column(heading, justify=justify, no_wrap=not last, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(f"{c:,}" if isinstance(c, int) else printable(str(c))) for c in row))
    console, unbounded = Console(), Console(width=10_000)
    width = max(console.width, unbounded.measure(table).minimum + 20)
    (Console(width=width) if console.is_terminal else unbounded).print(table)


@contextmanager
def progress(what: str) -> Iterator[Callable[..., None]]:
    """Gives a function to call with how many are done, of how many, and perhaps a new `what`."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console, hidden = Console(stderr=True), not sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(what, total=None)

        def show(done: int, total: int | None = None, what: str | None = None) -> None:
            bar.update(task, completed=done, total=total and max(done, total), description=what)

        yield show


def counted(items: Iterable[T], show: Callable[[int], None]) -> Iterator[T]:
    for done, item in enumerate(items):
        if not done % 100:
            show(done)
        yield item


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(f"duly: {printable(text)}", file=sys.stderr)


def local_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def decision_line(entry: "Entry") -> str:
    change = f"{entry.current} -> {entry.workers}"
    words = " ".join(filter(None, [entry.reason, entry.limit, entry.trouble]))
    return f"{local_time(entry.at)}  {entry.pool}  {change}  {words}"


def first_line(text: str | None, width: int = 100) -> str:
    line = (text or "").partition("\n")[0]
    return line if len(line) <= width else line[: width - 3] + "..."
