import duly
from benchmarks.contenders import JOBS, URL, WORK, count_across_processes, start_tally

app = duly.App(URL)
app.queue(within="5s", isolation="process", max_jobs=1 if WORK == "fresh" else None)


@app.job(within="5s")
def noop(number: int) -> None:
    count_across_processes(number)


def fill():
    start_tally()
    app.enqueue_many(noop.prepare(number) for number in range(JOBS))
