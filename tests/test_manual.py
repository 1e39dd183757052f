"""What the manual says to type works, and what it lists is complete."""

import os
import re
import sys
from pathlib import Path

import pytest

import duly
import duly.testing
from tests.support.manual import DOCS, ROOT, blocks, run


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, local):
    """They run as one module, beside a worker that has imported that module."""
    (local.folder / "example.py").write_text("\n".join(blocks(page, "python")))
    settings = {"DULY_APP": "example:app", "DULY_URL": local.url}
    worker = local.start("worker", **settings)
    worker.wait_for("worker started")
    run(sys.executable, "example.py", cwd=local.folder, **settings)
    if "def test_" in page.read_text():
        run(sys.executable, "-m", "pytest", "example.py", cwd=local.folder)
    assert worker.stop() == 0
    assert not [line for line in worker.lines() if line["level"] != "info"]


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_tutorial_works_step_by_step(tmp_path):
    script = "set -e; trap 'kill $(jobs -p); wait' EXIT\n"
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / "tutorial.md").read_text()):
        if kind == "sh":
            script += block
        elif kind != "console":
            script += f"cat > {block.split()[1]} <<'END'\n{block}END\n"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = run("bash", "-c", script, cwd=tmp_path, PATH=path, DULY_WEB_PORT="0")
    for shown in ("Each pays 33.33", "within_1_hour", "Purged 1 job", "1 passed"):
        assert shown in output


def test_the_api_reference_has_every_public_name():
    owners = {"app": duly.App, "job": duly.Job, "handle": duly.Handle, "flow": duly.Workflow}
    names = [f"{it.__name__}.{name}" for it in (duly, duly.testing) for name in it.__all__]
    names += [f"{it}.{name}" for it in owners for name in dir(owners[it]) if name[0] != "_"]
    listed = set(re.findall(r"`([\w.]+)", (DOCS / "api.md").read_text()))
    assert set(names) - listed == set()
