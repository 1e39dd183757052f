"""Duly as a newcomer meets it."""

import re
import shutil
import sys

import pytest

from tests.support.manual import ROOT, blocks, follow_tutorial, run, run_commands


@pytest.mark.slow
def test_the_demo_loses_nothing():
    report = run(sys.executable, "-m", "examples.shop.demo", cwd=ROOT)
    assert "kill -9" in report
    assert re.search(r"enqueued (\d{3,}), done \1, lost 0", report)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_and_the_tutorial_work_from_a_clean_install(tmp_path, source):
    copy, home, tools = tmp_path / "copy", tmp_path / "home", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=copy)
        [wheel] = copy.glob("dist/*.whl")
        target = wheel.as_uri()
    else:
        git = "git -c user.name=test -c user.email=test@localhost"
        run("sh", "-c", f"git init -q && git add . && {git} commit -qm copy", cwd=copy)
        target = f"git+file://localhost{copy}"  # With an extra, older pips want a host.
    run(sys.executable, "-m", "venv", tools.parent, cwd=tmp_path)
    install = tools / "pip", "install", "-c", ROOT / "constraints.txt"
    run(*install, target, cwd=tmp_path)
    copy.rename(away := tmp_path / "away")  # Nothing may need the checkout.

    home.mkdir()
    (home / "tasks.py").write_text(blocks(ROOT / "README.md", "python")[0])
    [commands] = [block for block in blocks(ROOT / "README.md", "sh") if "tasks" in block]
    output = run_commands(commands, home, tools)
    assert "Welcome, Ada" in output
    assert "within_5_seconds" in output
    run(tools / "python", "-c", "import duly_shop.demo", cwd=home)
    run(
        tools / "python",
        "-c",
        "from duly.stores.postgres.schema import *; statements('a')",
        cwd=home,
    )

    away.rename(copy)
    run(*install, f"duly[web] @ {target}", "pytest", cwd=tmp_path)
    shutil.rmtree(copy)
    (empty := tmp_path / "tutorial").mkdir()
    follow_tutorial(empty, tools)
