import pytest


@pytest.mark.slow
def test_a_log_is_replayed_to_its_end_and_scored_in_its_own_time(project):
    rows = [f"{n * 0.5},5,,job {n % 3}" for n in range(60)] + ["1,2,70,"]
    (project.folder / "log.csv").write_text("\n".join(["enqueued_at,runtime,run_at,job", *rows]))
    flags = "--within 60s --concurrency 5 --min 0 --max 3 --start 0 --boot 30s --tick 5s --speed 10"

    result = project.json("replay", "log.csv", *flags.split(), DULY_URL=project.url)

    assert (result["jobs"], result["lost"]) == (61, 0)
    assert result["floor_hours"] == pytest.approx(302 / 5 / 3600)
    assert result["wait"]["max"] >= 30, "the first job waits for a boot"
    assert result["worker_hours"] >= result["floor_hours"] + 30 / 3600
    assert 0 <= result["on_time"] <= 1
    assert 1 <= max(workers for _, workers in result["decisions"]) <= 3


def test_a_replay_counts_late_jobs_and_leaves_nothing_behind(project_on, own_redis):
    server = own_redis("--appendonly", "no")  # Made-up jobs need no durable server.
    project = project_on(server.url)
    (project.folder / "log.csv").write_text("enqueued_at,runtime\n" + "0,30\n" * 4)
    flags = "--within 29s --concurrency 1 --min 1 --max 1 --speed 30 --url", server.url
    report = project.cli("replay", "log.csv", *flags[0].split(), flags[1]).stdout
    assert "4, 0 lost" in report
    assert "25.00% started within 29 s" in report
    assert server.client().keys() == []
