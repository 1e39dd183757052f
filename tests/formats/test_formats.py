"""What each version stored still opens, and its jobs still run."""

import json
from contextlib import closing

import pytest

from duly.admin.jobs import run_now
from duly.model.jobs import STORED, meta_of
from duly.stores.sqlite.store import SqliteStore
from tests import conftest
from tests.formats.capture import APP, ARGUMENTS, HERE
from tests.formats.dumps import NAMESPACE, SERVED, Sqlite
from tests.support.project import Project

KINDS = [
    pytest.param(kind, marks=() if kind in ("sqlite", "redis") else pytest.mark.slow)
    for kind in ("sqlite", *SERVED)
]


def data_in(dump):
    """Its rows, keys or documents, without the statements that make their tables."""
    lines = [line for line in dump.splitlines() if line.startswith(("INSERT", "[", '{"insert"'))]
    assert len(lines) > 20
    # MongoDB records its revision in the document that has its format.
    return [line for line in lines if f'"duly_{NAMESPACE}.format"' not in line]


@pytest.mark.parametrize("version", sorted(folder.name for folder in HERE.glob("version-*")))
@pytest.mark.parametrize("kind", KINDS)
def test_an_upgrade_keeps_every_job_and_runs_those_that_wait(request, tmp_path, kind, version):
    saved = HERE / version
    contents = json.loads((saved / "contents.json").read_text())[kind]
    if kind == "sqlite":
        old, opener, place = Sqlite(tmp_path / "duly.db"), SqliteStore, str(tmp_path / "duly.db")
    else:
        old = SERVED[kind](request.getfixturevalue(f"shared_{kind}"))
        opener, place = conftest.SERVED[kind], old.url
    old.load((saved / old.file).read_text())
    ids = contents["jobs"]
    project = Project(tmp_path, old.url, NAMESPACE)
    request.addfinalizer(project.close)
    shop = project.deploy(APP)
    before = old.dump()
    assert project.json("migrate")["revision"] == project.store.latest_revision
    assert set(data_in(before)) <= set(data_in(old.dump()))

    # As of the day it was saved, since a cancelled job is kept for only one.
    with closing(opener(place, NAMESPACE, lambda: contents["now"])) as then:
        assert [then.job(ids[state]).state for state in STORED] == [*STORED]
        assert meta_of(then.job(ids["cancelled"])).cancel.reason == "withdrawn"
        counts = then.stats().queues["within_5_seconds"].counts
        assert counts == dict.fromkeys(STORED, 1) | {"ready": 2, "blocked": 2}
    assert shop.app.get(ids["done"]).result() == ARGUMENTS[0]
    assert shop.app.get_workflow(contents["flow"]).state() == "held"
    assert "no good: dead" in project.cli("dead", "show", ids["dead"]).stdout
    assert shop.ruled.enqueue("ruled").id == ids["ruled"]
    again = shop.typed.with_options(idempotency_key="once").enqueue("again", *ARGUMENTS)
    assert again.id == ids["ready"]
    assert project.queue("within_5_minutes").paused

    project.open_gate()
    project.cli("dead", "retry", "--all")
    run_now(project.app._core, ids["scheduled"])
    project.worker()
    waiting = ids.keys() - {"done", "cancelled"}
    project.wait_for("end", count=len(waiting))
    assert sorted(project.keys("end")) == sorted(waiting)
    assert project.events("end", "ready")[0]["arguments"] == repr(ARGUMENTS)
