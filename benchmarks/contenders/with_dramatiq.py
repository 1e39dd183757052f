import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO

from benchmarks.contenders import JOBS, URL, WORK, count, one_by_one, send_at

dramatiq.set_broker(RabbitmqBroker(url=URL) if URL.startswith("amqp") else RedisBroker(url=URL))

if WORK == "async":
    dramatiq.get_broker().add_middleware(AsyncIO())

    @dramatiq.actor
    async def noop(number):
        count(number)
else:

    @dramatiq.actor
    def noop(number):
        count(number)


def fill():
    for number in range(JOBS):
        noop.send(number)
    # RabbitMQ confirms nothing by default, so exiting at once would drop the last messages.
    dramatiq.get_broker().close()


stream = fill


def enqueue_singly():
    one_by_one(noop.send)


def warm_up():
    noop.send(0)


def send_steadily(rate):
    send_at(rate, noop.send)
