# ruff: noqa: E501
import os
import threading
import tracemalloc
from contextlib import suppress

import pytest

import duly
from duly.autoscale.simulation import job_log
from duly.autoscale.simulation.job_log import read_log

JOBS = [(0, 0, 2.5, ""), (1.5, 3600, 0.25, ""), (60, 60, 1200, "")]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return read_log(tmp_path / "log.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "enqueued_at,runtime,run_at\n0,2.5,\n1.5,0.25,3600\n60,1200,\n",
        "enqueued_at,runtime,run_at\r1700000060,1200,5\r1700000000,2.5\r1700000001.5,.25,1700003600",
        "\ufeffJobs in May\r\n\r\nid;Run At;Enqueued At;Runtime (s)\r\n1;;0;2,5\r\n;;;\r\n2;3600;1,5;0,25\r\n3;;60;1.200,0\r\n",
        'name\tenqueued_at\truntime\trun_at\n"a\tb"\t0\t2.5\tNULL\nc\t1.5\t250ms\t"3,600.0"\nd\t60\t20m\t\\N\n',
        """ enqueued_at              | runtime     | run_at
        --------------------------+-------------+-------
         2026-05-01 09:00:00+00   | 00:00:02.5  |
         2026-05-01 11:00:01.5+02 | 00:00:00.25 | 2026-05-01T10:00:00Z
         2026-05-01 09:01:00 UTC  | 00:20:00    |
        (3 rows)
        """,
        "enqueued_at,runtime,run_at\n2026/05/01 09:00,2.5,\n2026/05/01 09:00:01.5,0.25,2026/05/01 10:00\n2026/05/01 09:01,1200,\n",
        "enqueued_at,runtime,run_at\n5/1/2026 11:30 AM,2.5,\n5/1/2026 11:30:01.5 AM,0.25,5/1/2026 12:30 PM\n5/1/2026 11:31 AM,1200,",
        "enqueued_at,runtime,run_at\n12/05/2026 23:30,2.5,\n12.05.2026 23:30:01.5,0.25,13/05/2026 0:30\n12 May 2026 23:31,1200,",
    ],
    ids=[
        "plain",
        "unordered epoch",
        "spreadsheet",
        "tabs",
        "psql",
        "slashes",
        "one day",
        "day first",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == JOBS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_jobs_are_told_apart_by_an_optional_name(read, encoding):
    rows = ["Job,enqueued_at,runtime", " mail ,0,1", "NULL,1,1", ",2,1", "é,3,1", "è,4,1", "é,5,1"]
    names = [job.name for job in read("\n".join(rows), encoding)]
    assert names[:3] == ["mail", "", ""]
    assert names[3] == names[5] != names[4]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,1\n\n5,fast", r"line 4, column 2 \(runtime\): 'fast'"),
        ("0,-1", "line 2, column 2 .* out of range"),
        ("0,inf", "not a run time"),
        (",1", r"column 1 \(enqueued_at\): '' is no value"),
        ("01/02/2026 09:00,1\n02/02/2026 09:00,1", "day first or month first"),
        ("noon,1", "is not a time"),
        ("#DIV/0!,1", "line 2, column 1"),
        ("46143.375,1\n46143.37502,1", "day numbers"),
        ('0,"2,5"\n3.600,1', "line 3.*decimal point"),
        ("0,1\n2026-01-02,1", "line 3.*the first was a number"),
        ("2026-01-02 09:00Z,1\n2026-01-02 09:00,1", "no zone"),
        ('0,"1,234"', "decimal comma or a thousands one"),
        ("0,1,5", "more cells than the header"),
        ("0,1\n1700000000000,1", "share one origin"),
        ("", "no jobs"),
    ],
)
def test_a_bad_cell_is_reported_by_line_and_column(read, rows, message):
    with pytest.raises(duly.InvalidArguments, match=message):
        read(f"enqueued_at,runtime\n{rows}")


def test_a_file_that_is_no_log_says_what_a_log_is(read):
    with pytest.raises(duly.InvalidArguments, match="enqueued_at,runtime"):
        read("when,how_long\n0,1")
    with pytest.raises(duly.InvalidArguments, match="CSV UTF-8"):
        read("enqueued_at,runtime\n0,1", "utf-16")


@pytest.mark.parametrize("through_pipe", [False, True])
def test_fifty_million_rows_are_refused_without_being_held_in_memory(tmp_path, through_pipe):
    path = tmp_path / "log.csv"

    def write():
        with suppress(BrokenPipeError), path.open("wb") as file:
            file.write(b"enqueued_at,runtime\n")
            file.writelines([b"1,2\n" * 100_000] * 500)

    writer = threading.Thread(target=write)
    if through_pipe:
        os.mkfifo(path)
    writer.start()
    if not through_pipe:
        writer.join()
    tracemalloc.start()
    try:
        with pytest.raises(duly.InvalidArguments, match="over 5,000,000 jobs"):
            read_log(path)
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
        writer.join()
        path.unlink()


def test_a_file_that_is_too_big_is_refused_by_its_size(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(duly.InvalidArguments, match="over 500 MB"):
        read_log(tmp_path / "log.csv")


@pytest.mark.parametrize("end", ["\n", "\r", "\r\r\n"])
def test_the_limit_counts_jobs_and_is_checked_before_any_cell(read, monkeypatch, end):
    monkeypatch.setattr(job_log, "MAX_JOBS", 10)
    lines = ["Title", "enqueued_at,runtime,note", "# A comment", '0,1,"a', 'b"', *["0,1,"] * 9]
    assert len(read(end.join(lines))) == 10
    with pytest.raises(duly.InvalidArguments, match="over 10 jobs"):
        read(end.join([*lines, "never,1,"]))


def test_a_pipe_reads_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    text = "\ufeffenqueued_at,runtime\r\n31/01/2027 09:00,1\r\n31/01/2027 09:01,2\r\n"
    threading.Thread(target=pipe.write_bytes, args=[text.encode()]).start()
    assert read_log(pipe) == [(0, 0, 1, ""), (60, 60, 2, "")]
