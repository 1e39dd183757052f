"""What the manual says to type works, and what it lists is complete."""

import re
import sys
from contextlib import closing
from pathlib import Path

import pytest

import duly
import duly.testing
from tests.support import release
from tests.support.forking import run_python
from tests.support.manual import CLEAN, DOCS, ROOT, blocks, follow_tutorial
from tests.support.project import Project


def examples():
    """A page that waits for no result has a quick test without a worker, too."""
    for page in sorted(DOCS.glob("*.md")):
        if source := "\n".join(blocks(page, "python")):
            needs_worker = "result(" in source
            marks = () if needs_worker else pytest.mark.slow
            yield pytest.param(source, True, marks=marks, id=page.name)
            if not needs_worker:
                yield pytest.param(source, False, id=f"{page.name} alone")


@pytest.mark.parametrize(("source", "has_worker"), list(examples()))
def test_a_pages_examples_run(source, has_worker, local):
    """They run as one module, beside a worker that has imported that module."""

    def python(*arguments, **environment):
        done = run_python(*arguments, cwd=local.folder, env=CLEAN | environment)
        assert done.returncode == 0, done.stdout + done.stderr

    (local.folder / "example.py").write_text(source)
    settings = {"DULY_APP": "example:app", "DULY_URL": local.url}
    if has_worker:
        worker = local.start("worker", **settings)
        worker.wait_for("worker started")
    python("example.py", **settings)
    if "def test_" in source:
        # Only Duly's plugin: the others that are installed here take a second to load.
        plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "duly.testing.plugin"}
        python("-m", "pytest", "example.py", **plugins)
    if has_worker:
        assert worker.stop() == 0
        assert not [line for line in worker.lines() if line["level"] != "info"]


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_no_page_installs_duly_by_name():
    """Duly is not on PyPI, so pip would get whatever somebody else has put there."""
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for command in re.findall(r"pip install [^`\n]*\bduly\b.*", page.read_text()):
            assert " @ " in command, page.name


def test_the_tutorial_works_step_by_step(tmp_path):
    follow_tutorial(tmp_path, Path(sys.executable).parent)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_last_releases_manual_still_works(tmp_path, namespace):
    docs = release.unpack(tmp_path, "docs")
    sources = ["\n".join(blocks(page, "python")) for page in sorted(docs.glob("*.md"))]
    assert any(sources)
    for number, source in enumerate(filter(None, sources)):
        (folder := tmp_path / str(number)).mkdir()
        with closing(Project(folder, f"sqlite:///{folder}/duly.db", namespace)) as project:
            test_a_pages_examples_run(source, True, project)
    (home := tmp_path / "home").mkdir()
    follow_tutorial(home, Path(sys.executable).parent, docs)


def test_the_api_reference_has_every_public_name():
    owners = {"app": duly.App, "job": duly.Job, "handle": duly.Handle, "flow": duly.Workflow}
    names = [f"{it.__name__}.{name}" for it in (duly, duly.testing) for name in it.__all__]
    names += [f"{it}.{name}" for it in owners for name in dir(owners[it]) if name[0] != "_"]
    listed = set(re.findall(r"`([\w.]+)", (DOCS / "api.md").read_text()))
    assert set(names) - listed == set()
