from huey import RedisHuey, SqliteHuey

from benchmarks.contenders import JOBS, URL, count, one_by_one

if URL.startswith("redis"):
    huey = RedisHuey(url=URL, results=False)
else:
    huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), results=False)


@huey.task()
def noop(number):
    count(number)


def fill():
    for number in range(JOBS):
        noop(number)


stream = fill


def enqueue_singly():
    one_by_one(noop)
