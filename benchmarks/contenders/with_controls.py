import duly
from benchmarks.contenders import JOBS, URL, count

app = duly.App(URL)


def noop(number: int, key: int = 0) -> None:
    count(number)


jobs = {
    name: app.job(within="5s", name=name, **options)(noop)
    for name, options in {
        "plain": {},
        "unique": {"unique": True},
        "fair": {"fair_by": "key"},
        "limited": {"limits": [duly.Concurrency(100)]},
        "keyed": {"limits": [duly.Concurrency(1, key="key")]},
        "hourly": {"limits": [duly.Rate(1, per="1h", key="key")]},
        "metered": {"limits": [duly.Rate(100, per="1s")]},
    }.items()
}


def fill(name, keys=1):
    app.enqueue_many(jobs[name].prepare(number, number % keys) for number in range(JOBS))


def fill_groups(groups):
    calls = (jobs["plain"].with_options(group=str(n % groups)).prepare(n) for n in range(JOBS))
    app.enqueue_many(calls)


def fill_twice(name):
    """Each key's second job is left waiting."""
    app.enqueue_many(jobs[name].prepare(n, n) for n in range(JOBS) for _ in range(2))


def fan_in():
    flow, job = app.workflow(), jobs["plain"]
    flow.add(job.prepare(0), after=[flow.add(job.prepare(number)) for number in range(1, JOBS)])
    flow.start()
