import duly
from tests.features.test_cron_middleware import Noting


def test_an_interval_ticks_through_middleware_from_when_it_is_started(jobs):
    app, runs = duly.App("sqlite:///unused.db"), []
    app.use(Noting())

    @app.job(within="5m", cron=duly.Every("90s"))
    def poll() -> None:
        runs.append(((jobs.now - started).total_seconds(), duly.current().headers["tenant"]))

    jobs.advance("17s")
    started = jobs.now
    jobs.start_cron(poll)
    jobs.drain(over="5m")
    assert [(round(at), tenant) for at, tenant in runs] == [(n, "acme") for n in (90, 180, 270)]
