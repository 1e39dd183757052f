"""The document pipeline in examples/, as its README says to run it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.manual import ROOT, blocks, run

EXAMPLE = ROOT / "examples" / "documents"
pytestmark = pytest.mark.slow


def test_the_pipeline_repeats_nothing_through_a_kill_and_a_deploy():
    report = run(sys.executable, EXAMPLE / "demo.py", cwd=ROOT)
    assert "kill -9" in report
    assert report.index("1 x translate report.6") < report.index("1 x scan report")
    assert report.endswith(blocks(EXAMPLE / "README.md", "text")[0])


def test_its_readmes_commands_publish_a_document(tmp_path):
    shutil.copy(EXAMPLE / "pipeline.py", tmp_path)
    script = "set -e; trap 'kill $(jobs -p); wait' EXIT\n" + blocks(EXAMPLE / "README.md", "sh")[1]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert "published\nONE\n\nTWO" in run("bash", "-c", script, cwd=tmp_path, PATH=path)
