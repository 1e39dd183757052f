"""Schedules that the last release and this code edit and keep on one store."""

import os

import pytest

import duly
from tests.formats.test_rolling_upgrade import python
from tests.support import release

APP = """
    @app.job(within="5s")
    def tick(key: str) -> None:
        note("tick", key)
"""
EACH_SECOND = "* * * * * *"


@pytest.mark.slow
def test_each_release_sees_the_others_edits_and_only_this_one_keeps_an_interval(local, tmp_path):
    (tmp_path / "release").mkdir()
    released = release.unpack(tmp_path / "release")
    old = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(released)])}
    local.deploy(APP)
    veteran, tick = local.start("worker", **old), local.shop.tick
    veteran.wait_for("worker started")
    local.app.schedule("interval", tick.prepare("interval"), duly.Every("1s"))
    record = local.store.record("schedule/interval")
    local.app.schedule("line", tick.with_options(headers={"a": "b"}).prepare("line"), EACH_SECOND)
    local.wait_for("tick", "line", count=3)
    assert [it["name"] for it in local.json("cron", **old)] == ["line"]
    assert veteran.stop() == 0
    [warning] = [line["message"] for line in veteran.lines() if line["level"] != "info"]
    assert "schedule/interval is ignored" in warning
    assert local.store.record("schedule/interval") == record
    assert local.events("tick", "interval") == []

    local.worker()
    local.wait_for("tick", "interval", count=2)
    source = f"import shop; shop.app.schedule('old', shop.tick.prepare('old'), '{EACH_SECOND}')"
    python(local, source, old).communicate(timeout=60)
    local.app.unschedule("line")
    local.wait_for("tick", "old")
    assert "every 1s" in local.cli("cron").stdout
