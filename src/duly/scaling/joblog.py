"""Reading a log of jobs: a CSV file with enqueued_at, runtime and perhaps run_at."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from duly.model.errors import InvalidArguments
from duly.model.units import seconds

MAX_JOBS = 5_000_000
MAX_SPAN = 92 * 86400
MAX_RUNTIME = 7 * 86400
_TITLE_LINES = 50
_COLUMNS = ("enqueued_at", "runtime", "run_at")
_BLANK = ("", "null", "none", "nan", "n/a", "na", "\\n", "-")
_EXAMPLE = "Write seconds, like 12.5, or an ISO time, like 2026-03-31 09:30:00."


class LoggedJob(NamedTuple):
    """Times are seconds from the first enqueue."""

    enqueued: float
    due: float
    runtime: float


class _BadCell(Exception):
    pass


def read_log(path: Path) -> list[LoggedJob]:
    """The jobs in order of enqueue."""
    try:
        # Only ASCII is ever read from a cell, so other columns may be in any 8-bit encoding.
        with path.open(encoding="utf-8-sig", errors="replace", newline=None) as file:
            rows = sorted(_rows(path, file))
    except OSError as error:
        raise InvalidArguments(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if not rows:
        raise InvalidArguments(f"{path} has no jobs under its header. Add a row for each.")
    origin = rows[0][0]
    if (span := max(due for _, due, _ in rows) - origin) > MAX_SPAN:
        raise InvalidArguments(
            f"{path} spans {span / 86400:,.0f} days, and the limit is {MAX_SPAN // 86400}. "
            "Check that its times are in seconds and share one origin, or cut it shorter."
        )
    return [
        LoggedJob(round(enqueued - origin, 6), round(due - origin, 6), runtime)
        for enqueued, due, runtime in rows
    ]


def _rows(path: Path, lines: Iterator[str]) -> Iterator[tuple[float, float, float]]:
    header_line, separator, places = _find_header(path, lines)
    cells = _Cells(separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for count, row in enumerate(filter(_is_a_job, reader), 1):
            if count > MAX_JOBS:
                raise InvalidArguments(f"{path} has over {MAX_JOBS:,} jobs. Cut it shorter.")
            where = f"{path}, line {header_line + reader.line_num}"
            if any(cell.strip() for cell in row[places["width"] :]):
                raise InvalidArguments(
                    f"{where} has more cells than the header. "
                    "Write decimals with a point, or quote any cell that holds the separator."
                )
            values = {}
            for column in _COLUMNS:
                place = places.get(column, len(row))
                text = row[place].strip() if place < len(row) else ""
                try:
                    values[column] = cells.read(column, text)
                except _BadCell as problem:
                    raise InvalidArguments(
                        f"{where}, column {place + 1} ({column}): {text!r:.40} {problem}"
                    ) from None
            enqueued = values["enqueued_at"]
            yield enqueued, max(enqueued, values["run_at"]), values["runtime"]
    except csv.Error as error:
        raise InvalidArguments(f"{path}, line {header_line + reader.line_num}: {error}.") from None


def _is_a_job(row: list[str]) -> bool:
    """Not an empty row, a comment, or a SQL client's rule or row count."""
    text = "".join(row).strip()
    return not (
        text[:1] in "#(-+=" and re.fullmatch(r"#.*|\(\d+ rows?( affected)?\)|[-+=\s]*", text)
    )


def _find_header(path: Path, lines: Iterable[str]) -> tuple[int, str, dict[str, int]]:
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        if "\0" in line:
            raise InvalidArguments(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        for separator in ",;\t|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []
            )
            names = [re.sub(r"\(s(ec(ond)?s?)?\)|[\W_]", "", cell.lower()) for cell in cells]
            places = {c: names.index(key) for c in _COLUMNS if (key := c.replace("_", "")) in names}
            if "enqueued_at" in places and "runtime" in places:
                if twice := [c for c in places if names.count(names[places[c]]) > 1]:
                    raise InvalidArguments(f"{path} has two {twice[0]} columns. Remove one.")
                return number, separator, places | {"width": len(names)}
    raise InvalidArguments(
        f"{path} has no header that names both enqueued_at and runtime. "
        "Start it with the line enqueued_at,runtime,run_at (run_at is optional)."
    )


class _Cells:
    """Reads a file's cells, and holds them all to one kind of time."""

    def __init__(self, separator: str) -> None:
        self._separator = separator
        self._kind: str | None = None

    def read(self, column: str, text: str) -> float:
        if text.lower() in _BLANK:
            if column == "run_at":
                return -math.inf
            raise _BadCell("is empty. Fill it in, or remove the row.")
        return self._runtime(text) if column == "runtime" else self._moment(text)

    def _runtime(self, text: str) -> float:
        value = self._number(text)
        if value is None and (clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d(\.\d+)?)", text)):
            value = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
        if value is None:
            try:
                value = seconds(text, "runtime")
            except InvalidArguments:
                raise _BadCell("is not a run time. Write seconds, like 2.5.") from None
        if not 0 <= value <= MAX_RUNTIME:
            raise _BadCell("is out of range. Write seconds, from 0 up to a week.")
        return value

    def _moment(self, text: str) -> float:
        value, kind = self._number(text), "a number"
        if value is None:
            # Year-first dates are never ambiguous, however they are spelled.
            spelled = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text.upper())
            try:
                moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT)$", "Z", spelled))
            except ValueError:
                raise _BadCell(f"is not a time that can be read one way only. {_EXAMPLE}") from None
            kind = "a time with a zone" if moment.tzinfo else "a time with no zone"
            value = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        self._kind = self._kind or kind
        if kind != self._kind:
            raise _BadCell(f"is {kind}, and the first was {self._kind}. Write them all alike.")
        return value

    def _number(self, text: str) -> float | None:
        if re.fullmatch(r"-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})", text):
            text = text.replace(",", "")
        elif re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", text):
            text = text.replace(".", "").replace(",", ".")
        elif re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and self._separator != ";":
            raise _BadCell("could have a decimal comma or a thousands one. Write 1.234 or 1234.")
        try:
            value = float(re.sub(r"(?<=\d)\s(?=\d{3})", "", text).replace(",", "."))
        except ValueError:
            return None
        return value if math.isfinite(value) else None
