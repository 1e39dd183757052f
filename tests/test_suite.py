"""The suite's own promises to whoever runs it."""

import os
import subprocess
import sys
import threading

import pytest

from duly.autoscale.controller.recommender import Recommender
from duly.observe.metrics import scrape
from tests.support.manual import ROOT
from tests.support.servers import find_program
from tests.support.tasks import stopping_tasks


def make(*arguments):
    command = [find_program("make"), "--silent", "--old-file=compiled", *arguments]
    clean = {"PATH": os.environ["PATH"]}  # An outer make passes its own PART down.
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=clean, check=False)


def test_the_parts_of_test_all_hold_every_test_file_once():
    files = []
    for part in make("test-parts").stdout.split():
        for word in make("test-all", f"PART={part}", "PYTEST=echo").stdout.split():
            files += (ROOT / word).rglob("test_*.py") if (ROOT / word).is_dir() else [ROOT / word]
    assert sorted(files) == sorted((ROOT / "tests").rglob("test_*.py"))


def test_an_unknown_part_fails_and_names_the_real_ones():
    done = make("test-all", "PART=stores storse", "PYTEST=echo")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no part 'storse'" in done.stderr
    assert "interop" in done.stderr


def test_a_python_of_another_version_gets_its_own_environment(tmp_path):
    def plan():
        options = "--dry-run", "-C", tmp_path, "-f", ROOT / "Makefile", f"VPATH={ROOT}"
        return make(*options, "lint", f"PYTHON={sys.executable}").stdout

    assert ".venv/bin/ruff" in plan()
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho 3.0")
    python.chmod(0o755)
    assert f".venv-3.{sys.version_info.minor}/bin/ruff" in plan()


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_server_is_a_skip_for_a_user_and_a_failure_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="no-such-server is not installed") as stopped:
        find_program("no-such-server")
    assert stopped.type is outcome


def test_the_thread_that_a_scrape_starts_does_not_outlive_its_test(local):
    def recommenders():
        return [it for it in threading.enumerate() if it.name == "duly-autoscaler"]

    with stopping_tasks():
        scrape(local.app._core, Recommender(local.app._core))
        assert recommenders()
    assert not recommenders()
