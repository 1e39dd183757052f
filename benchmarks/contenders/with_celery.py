from celery import Celery

from benchmarks.contenders import JOBS, URL, count_across_processes, send_at, start_tally

app = Celery(broker=URL)
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64)


@app.task
def noop(number):
    count_across_processes(number)


def fill():
    start_tally()
    for number in range(JOBS):
        noop.delay(number)


def warm_up():
    start_tally()
    noop.delay(0)


def send_steadily(rate):
    send_at(rate, noop.delay)
