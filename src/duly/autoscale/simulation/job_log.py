"""Reading a log of jobs: a CSV file with enqueued_at, runtime and perhaps run_at and job."""

import csv
import io
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from functools import lru_cache, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, NamedTuple, TextIO, TypeVar

from duly.model.errors import InvalidArguments
from duly.model.units import seconds

if TYPE_CHECKING:
    from _csv import Reader

T = TypeVar("T")
MAX_JOBS = 5_000_000
MAX_BYTES = 500 * 2**20
MAX_DAYS = 92
MAX_RUNTIME = 7 * 86400
_LINES_PER_JOB = 4  # The most, on average, in a log of the greatest length.
_CHUNK = 2**20
_TITLE_LINES = 50
_COLUMNS = ("enqueued_at", "runtime", "run_at", "job")
# An empty row, a comment but not #DIV/0!, a code fence, or a SQL client's rule or row count.
_NO_JOB = re.compile(r"# .*|```|\(\d+ rows?( affected)?\)|[-+=\s]*")
_SPREADSHEET_DAYS = 36526, 73051  # How a spreadsheet stores the years 2000 to 2099.
_BLANK = ("", "null", "none", "nan", "n/a", "na", "\\n", "-")
_MONTHS_BY_NAME = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DATE_FORMATS = ("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d.%m.%Y", *_MONTHS_BY_NAME)
_DATE_AND_TIME = re.compile(r"(.+?)(?:,?[ T]+(\d\d?)(:[\d:.,]+)\s*([AP]M)?\s*(Z|[-+][\d:]+)?)?")


class LoggedJob(NamedTuple):
    """Times are seconds from the first enqueue."""

    enqueued: float
    due: float
    runtime: float
    name: str = ""


class _Header(NamedTuple):
    line: int
    separator: str
    places: dict[str, int]
    width: int


class _InvalidCell(Exception):
    pass


class _CellParser:
    """Parses one file's cells, which must all write times and decimals the same way."""

    def __init__(self, separator: str, day_first: bool) -> None:
        self._separator = separator
        self._date_order = "%d/%m/%Y" if day_first else "%m/%d/%Y"
        self._styles: dict[str, str] = {}
        self.assumed_order = False  # Whether a date such as 01/02/2027 was met.

    @property
    def times_are_numbers(self) -> bool:
        return self._styles.get("time") == "a number"

    def moment(self, text: str, *, optional: bool = False) -> float:
        if text.lower() in _BLANK and optional:
            return -math.inf
        if (value := self._number(text)) is not None:
            self._require_same("time", "a number")
            return value
        spelled = re.sub(r"\s*(UTC|GMT)$", "Z", text.upper())
        try:
            moment = datetime.fromisoformat(spelled)
        except ValueError:
            moment = self._respelled(spelled)
        self._require_same("time", "a time with a zone" if moment.tzinfo else "a time with no zone")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def runtime(self, text: str) -> float:
        value = self._number(text)
        if value is None and (clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d(\.\d+)?)", text)):
            value = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
        if value is None:
            try:
                value = seconds(text, "runtime")
            except InvalidArguments:
                raise _InvalidCell("is not a run time. Write seconds, like 2.5.") from None
        if not 0 <= value <= MAX_RUNTIME:
            raise _InvalidCell("is out of range. Write seconds, from 0 up to a week.")
        return value

    def _respelled(self, text: str) -> datetime:
        with suppress(ValueError):
            if match := _DATE_AND_TIME.fullmatch(text):
                day, hour, rest, half, zone = match.groups("")
                hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour or 0)
                if re.fullmatch(r"\d\d?[/-]\d\d?[/-]\d{4}", day):
                    self.assumed_order = True
                    found = _date(day.replace("-", "/"), (self._date_order,))
                else:
                    found = _date(day, _DATE_FORMATS)
                return datetime.fromisoformat(f"{found}T{hours:02}{rest}{zone}")
        raise _InvalidCell(
            "is not a time. Write seconds, like 12.5, or a time like 2027-03-31 09:30:00."
        )

    def _number(self, text: str) -> float | None:
        if text.lower() in _BLANK:
            raise _InvalidCell("is no value. Fill it in, or remove the row.")
        if re.fullmatch(r"-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})", text):
            text = text.replace(",", "")
        elif re.fullmatch(r"-?\d{1,3}((\.\d{3})+,\d+|(\.\d{3}){2,})", text):
            text = text.replace(".", "")
        elif re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and self._separator != ";":
            raise _InvalidCell(
                "could have a decimal comma or a thousands one. Write 1.234 or 1234."
            )
        try:
            value = float(re.sub(r"(?<=\d)\s(?=\d{3})", "", text).replace(",", "."))
        except ValueError:
            return None
        if "," in text or "." in text:  # Mixed in one file, one of them separates thousands.
            mark = "comma" if "," in text else "point"
            self._require_same("decimal", f"a number with a decimal {mark}")
        return value if math.isfinite(value) else None

    def _require_same(self, aspect: str, style: str) -> None:
        if style != (first := self._styles.setdefault(aspect, style)):
            raise _InvalidCell(f"is {style}, and the first was {first}. Write them all alike.")


def _name(text: str) -> str:
    return "" if text.lower() in _BLANK else sys.intern(text)


@lru_cache(maxsize=256)
def _date(text: str, formats: tuple[str, ...]) -> date:
    for pattern in formats:
        with suppress(ValueError):
            return datetime.strptime(text, pattern).replace(tzinfo=UTC).date()
    raise ValueError(text)


def read_log(path: Path) -> list[LoggedJob]:
    """The jobs in order of enqueue. A log that is too long is refused before any is parsed."""
    try:
        with _opened(path) as file:
            lines = _count_lines(path, file)
            header = _find_header(path, file)
            if lines - header.line > MAX_JOBS:
                _check_job_count(path, file, header)
            return _one_reading(path, file, header)
    except OSError as error:
        raise InvalidArguments(f"{path} can't be read: {error.strerror}. Check the path.") from None


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """A log is read more than once, so a pipe's is kept aside, on disk if it is long."""
    with path.open("rb") as source, SpooledTemporaryFile(16 * _CHUNK) as copy:
        size = os.fstat(source.fileno()).st_size
        if is_pipe := not path.is_file():
            size = lines = 0
            while size <= MAX_BYTES and (chunk := source.read(_CHUNK)):
                size, lines = size + copy.write(chunk), lines + chunk.count(b"\n")
                _check_line_count(path, lines)
        if size > MAX_BYTES:
            raise InvalidArguments(
                f"{path} is over 500 MB. Cut it shorter, or drop its other columns."
            )
        # Names are only compared, and all else that is read is ASCII, so any 8-bit encoding does.
        with io.TextIOWrapper(copy if is_pipe else source, "utf-8-sig", "backslashreplace") as file:
            yield file


def _count_lines(path: Path, file: TextIO) -> int:
    file.seek(0)
    lines = 1
    while chunk := file.read(_CHUNK):
        _check_line_count(path, lines := lines + chunk.count("\n"))
    return lines


def _check_line_count(path: Path, lines: int) -> None:
    if lines > _LINES_PER_JOB * MAX_JOBS:
        raise InvalidArguments(
            f"{path} has over {MAX_JOBS:,} jobs, to judge by its lines. Cut it shorter."
        )


def _check_job_count(path: Path, file: TextIO, header: _Header) -> None:
    """Lines may be empty, and a quoted cell may take several."""
    rows = map(str.strip, map("".join, _reader(file, header)))
    jobs = itertools.filterfalse(_NO_JOB.fullmatch, rows)
    with suppress(csv.Error):  # Parsing will meet it too, and name its line.
        if next(itertools.islice(jobs, MAX_JOBS, None), None):
            raise InvalidArguments(f"{path} has over {MAX_JOBS:,} jobs. Cut it shorter.")


def _reader(file: TextIO, header: _Header) -> "Reader":
    file.seek(0)
    lines = itertools.islice(file, header.line, None)
    return csv.reader(lines, delimiter=header.separator, skipinitialspace=True)


def _one_reading(path: Path, file: TextIO, header: _Header) -> list[LoggedJob]:
    # A date such as 01/02/2027 is read both ways, and accepted if only one log results.
    readings, errors = [], []
    for day_first in (False, True):
        parser = _CellParser(header.separator, day_first)
        try:
            readings.append(_jobs(path, file, header, parser))
        except InvalidArguments as error:
            errors.append(error)
        if not parser.assumed_order:
            break
    if not readings:
        raise errors[0]
    if readings[0] != readings[-1]:
        raise InvalidArguments(
            f"{path} has dates that could be day first or month first. Write them as 2027-03-31."
        )
    return readings[0]


def _jobs(path: Path, file: TextIO, header: _Header, parser: _CellParser) -> list[LoggedJob]:
    rows = sorted(_rows(path, file, header, parser))
    if not rows:
        raise InvalidArguments(f"{path} has no jobs under its header. Add a row for each.")
    origin, end = rows[0][0], max(due for _, due, _, _ in rows)
    if end - origin > MAX_DAYS * 86400:
        raise InvalidArguments(
            f"{path} spans {(end - origin) / 86400:,.0f} days, and the limit is {MAX_DAYS}. "
            "Check that its times are in seconds and share one origin, or cut it shorter."
        )
    like_days = _SPREADSHEET_DAYS[0] < origin < end < min(origin + MAX_DAYS, _SPREADSHEET_DAYS[1])
    if like_days and parser.times_are_numbers and any(round(at, 4) != at for at, *_ in rows):
        raise InvalidArguments(
            f"{path} has times such as {origin}, which look like a spreadsheet's day numbers. "
            "Format them as dates and times, or if they are seconds, count them from 0."
        )
    return [
        LoggedJob(round(at - origin, 6), round(due - origin, 6), time, name)
        for at, due, time, name in rows
    ]


def _rows(
    path: Path, file: TextIO, header: _Header, parser: _CellParser
) -> Iterator[tuple[float, float, float, str]]:
    reader = _reader(file, header)

    def refuse(problem: str) -> InvalidArguments:
        return InvalidArguments(f"{path}, line {header.line + reader.line_num}{problem}")

    def cell(row: list[str], column: str, read: Callable[[str], T]) -> T:
        place = header.places.get(column, len(row))
        text = row[place].strip() if place < len(row) else ""
        try:
            return read(text)
        except _InvalidCell as problem:
            raise refuse(f", column {place + 1} ({column}): {text!r:.40} {problem}") from None

    optional_moment = partial(parser.moment, optional=True)
    try:
        for row in reader:
            if _NO_JOB.fullmatch("".join(row).strip()):
                continue
            if "".join(row[header.width :]).strip():
                raise refuse(
                    " has more cells than the header. "
                    "Write decimals with a point, or quote any cell that holds the separator."
                )
            enqueued = cell(row, "enqueued_at", parser.moment)
            runtime = cell(row, "runtime", parser.runtime)
            due = max(enqueued, cell(row, "run_at", optional_moment))
            yield enqueued, due, runtime, cell(row, "job", _name)
    except csv.Error as error:
        raise refuse(f": {error}. Check its quotes.") from None


def _find_header(path: Path, file: TextIO) -> _Header:
    file.seek(0)
    for number, line in enumerate(itertools.islice(file, _TITLE_LINES), 1):
        if "\0" in line:
            raise InvalidArguments(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        for separator in ",;\t|":
            reader = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
            cells = next(reader, [])
            names = [re.sub(r"\(s(ec(ond)?s?)?\)|[\W_]", "", cell.lower()) for cell in cells]
            places = {c: names.index(key) for c in _COLUMNS if (key := c.replace("_", "")) in names}
            if "enqueued_at" in places and "runtime" in places:
                if twice := [c for c in places if names.count(names[places[c]]) > 1]:
                    raise InvalidArguments(f"{path} has two {twice[0]} columns. Remove one.")
                return _Header(number, separator, places, len(names))
    raise InvalidArguments(
        f"{path} has no header that names both enqueued_at and runtime. "
        "Start it with the line enqueued_at,runtime,run_at,job (the last two are optional)."
    )
