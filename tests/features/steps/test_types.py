"""What a type checker, and so an editor, knows of the calls."""

import re
import subprocess
import sys

import pytest

from tests.support.servers import find_program

SOURCE = """
from collections.abc import AsyncIterator
from typing import assert_type

import duly

app = duly.App()

def charge(order: int, *, name: str = "") -> float: return 1
async def acharge(order: int) -> float: return 1
def users(after: int | None) -> list[str]: return []
async def page(after: int | None) -> list[str]: return []
async def stream(after: int | None) -> AsyncIterator[str]: yield ""

@app.job(within="5s")
def render(page: int) -> str: return ""

@app.job(within="5s")
async def lasting() -> None:
    run = duly.current()
    assert_type(run.step("a", charge, 1, name="x"), float)
    assert_type(await run.astep("b", charge, 1), float)
    assert_type(await run.astep("c", acharge, order=1), float)
    assert_type(run.receive("d", bool), bool)
    assert_type(await run.areceive("e", list[int], timeout="1h"), list[int])
    for user in run.iterate("f", users, key=lambda user: user.upper()):
        assert_type(user, str)
    async for user in run.aiterate("g", page):
        assert_type(user, str)
    async for user in run.aiterate("h", stream):
        assert_type(user, str)
    maybe: int | None = run.receive("i", int | None)
    pages: list[str] = run.gather("j", [render.prepare(1)])
    calls = [render.prepare(1)]
    calls.append(lasting.prepare())
    run.step("k", charge, "1")  # Wrong
    run.step("l", charge)  # Wrong
    await run.astep("m", acharge, "1")  # Wrong
    run.gather("n", [render])  # Wrong
    run.sleep("o", None)  # Wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_the_calls_keep_their_arguments_and_results_types(tmp_path, checker):
    (tmp_path / "typed.py").write_text(SOURCE)
    command = [sys.executable, "-m", "mypy", "--strict"]
    if checker == "pyright":
        command = [find_program("pyright"), "--pythonpath", sys.executable]
    report = subprocess.run([*command, "typed.py"], cwd=tmp_path, capture_output=True, text=True)
    wrong = {str(n) for n, line in enumerate(SOURCE.splitlines(), 1) if line.endswith("# Wrong")}
    assert {*re.findall(r"typed\.py:(\d+).* error: ", report.stdout)} == wrong, report.stdout
