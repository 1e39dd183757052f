"""A group is named for the line of the app's own code that its error came from."""

import asyncio
import json

import pytest

import duly
from duly.admin.dead_letters.groups import Groups
from duly.admin.jobs import find
from duly.cli.dead import Filter
from duly.model.jobs import Failure, Metadata, State, StoredJob
from duly.model.tracebacks import Frame, equal_lines_before
from duly.runtime.logs import describe
from tests.support.dead_letters import PACKAGES, die, frame


def groups(*failures, name="shop.send"):
    metas = (Metadata(failures=[it]).dump() for it in failures)
    jobs = (
        StoredJob(str(n), 2, State.DEAD, "q", name, b"{}", 0, 0, n, meta=it)
        for n, it in enumerate(metas)
    )
    return [group.summary(10) for group in Groups(jobs).largest_first()]


def raised(function, *arguments):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*arguments)
    summary, traceback = describe(caught.value)
    return Failure(0, "error", summary, traceback=traceback)


def written(*frames, kind="error"):
    text = f"Traceback (most recent call last):\n{''.join(frame(*it) for it in frames)}E: no\n"
    return Failure(0, kind, "E: no", traceback=text)


def parse_both(first, second):
    json.loads(first)
    json.loads(second)


def test_two_calls_to_a_library_are_two_places():
    failures = [raised(parse_both, *it) for it in (("x", "1"), ("[", "1"), ("1", "x"))]
    assert [(it.error_type, it.code, it.count) for it in groups(*failures)] == [
        ("JSONDecodeError", "json.loads(first)", 2),
        ("JSONDecodeError", "json.loads(second)", 1),
    ]


def wrap(message):
    try:
        parse_both("x", "")
    except ValueError as error:
        raise OSError(message) from error


@pytest.mark.parametrize(
    "message",
    ["short", "long " * 6000, f"remote:\n{written(('/a/b.py', 1, 'f', 'x')).traceback}"],
    ids=["short", "cut", "quoting a traceback"],
)
def test_a_chain_goes_by_its_last_exception(message):
    [group] = groups(raised(wrap, message))
    assert (group.error_type, group.code) == ("OSError", "raise OSError(message) from error")
    assert group.place.startswith("test_places.py:")
    assert group.place.endswith(" in wrap")


async def fetch(status):
    raise OSError(f"HTTP {status}")


async def fan_out(status, depth):
    async with asyncio.TaskGroup() as tasks:
        for _ in range(2):
            tasks.create_task(fan_out(status, depth - 1) if depth else fetch(status))


@pytest.mark.parametrize("depth", [0, 2])
def test_an_exception_group_goes_by_its_first_member(depth):
    [group] = groups(*(raised(asyncio.run, fan_out(it, depth)) for it in (503, 503, 404)))
    assert (group.error_type, group.code) == ("ExceptionGroup", 'raise OSError(f"HTTP {status}")')
    assert [(it.error.partition(", first ")[2], it.count) for it in group.messages] == [
        ("OSError: HTTP 503", 2),
        ("OSError: HTTP 404", 1),
    ]


def test_a_command_finds_an_exception_group_by_the_message_that_it_shows(local):
    ids = die(local.store, [raised(asyncio.run, fan_out(it, 0)) for it in (503, 404)])
    found = Filter(None, None, "HTTP 503", None).jobs(local.app._core)
    assert [job.id for job in found] == ids[:1]


@pytest.mark.parametrize(
    ("job", "own", "library"),
    [
        ("shop.send", "/srv/7/shop/mail.py", "/usr/lib/python3.12/ssl.py"),
        ("shop.send", "/srv/7/shop/mail.py", "asyncpg/protocol/protocol.pyx"),
        ("shop.send", "/srv/7/shop/mail.py", "/home/duly/src/duly/client/handle.py"),
        ("shop.send", f"{PACKAGES}/shop/mail.py", f"{PACKAGES}/httpx/_client.py"),
        ("welcome", f"{PACKAGES}/shop/mail.py", f"{PACKAGES}/shopify/api.py"),
        ("shop.send", r"C:\app\shop\mail.py", r"C:\Python312\Lib\ssl.py"),
    ],
)
def test_the_app_is_told_from_its_libraries_wherever_it_is_installed(job, own, library):
    [group] = groups(written((own, 7, "send", "call()"), (library, 9, "read", "x")), name=job)
    assert group.place == "mail.py:7 in send"


def test_failures_with_no_place_go_by_their_type():
    stuck = [written(("/a/b.py", n, "f", f"step({n})"), kind="timeout") for n in range(4)]
    crashes = [
        Failure(0, "crash", it) for it in ("Crashed: SIGSEGV", "Crashed: SIGKILL", "It went")
    ]
    corrupt = [Failure(0, "unreadable", "The stored job is corrupt: no name")] * 2
    found = groups(*stuck, *crashes, *corrupt, Failure(0, "error", "It returned a coroutine."))
    assert [(it.error_type, it.place, it.count) for it in found] == [
        ("E", "", 4),
        ("Crashed", "", 3),
        ("Unreadable", "", 2),
        ("", "", 1),
    ]


def charge_then_send(fails_at):
    if fails_at == "charge":
        raise OSError("HTTP 503")
    raise OSError("HTTP 503")


def test_equal_lines_of_one_function_are_different_places(desk):
    job = desk.job(retry=duly.Retry(attempts=1))
    for step in ("charge", "send", "send"):
        job.enqueue()
        with pytest.raises(OSError, match="503") as caught:
            charge_then_send(step)
        desk.run(error=caught.value)
    found = [it.summary(1) for it in Groups(find(desk.store, [State.DEAD])).largest_first()]
    first = charge_then_send.__code__.co_firstlineno
    assert [(it.place, it.count) for it in found] == [
        (f"test_places.py:{first + 3} in charge_then_send", 2),
        (f"test_places.py:{first + 2} in charge_then_send", 1),
    ]


def test_an_equal_line_keeps_its_place_when_other_code_changes(tmp_path):
    own = "async def send():\n    check()\n    post()\n    check()\n"
    for release, source in enumerate([own, f"def other():\n    check()\n\n{own}"]):
        (path := tmp_path / f"{release}.py").write_text(source)
        assert equal_lines_before(Frame("", "send", "check()", source.count("\n"), str(path))) == 1


def test_only_source_files_are_read_for_equal_lines(tmp_path):
    (path := tmp_path / "notes.txt").write_text("check()\ncheck()\n")
    assert equal_lines_before(Frame("", "send", "check()", 2, str(path))) == 0
