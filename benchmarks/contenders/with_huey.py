from huey import SqliteHuey

from benchmarks.contenders import JOBS, URL, count

huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), results=False)


@huey.task()
def noop(number):
    count(number)


def fill():
    for number in range(JOBS):
        noop(number)
