"""Tables for people, and JSON for programs."""

import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from duly.worker.logs import printable

if TYPE_CHECKING:
    from duly.scaling.journal import Entry


def print_json(data: object, one_line: bool = False) -> None:
    text = msgspec.json.encode(data)
    sys.stdout.buffer.write((text if one_line else msgspec.json.format(text)) + b"\n")
    sys.stdout.flush()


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
    console = Console()
    needed = Console(width=10_000).measure(table)
    Console(width=max(console.width, needed.minimum + 20) if console.is_terminal else 10_000).print(
        table
    )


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
