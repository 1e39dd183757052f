import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker

from benchmarks.contenders import JOBS, URL, count

dramatiq.set_broker(RabbitmqBroker(url=URL) if URL.startswith("amqp") else RedisBroker(url=URL))


@dramatiq.actor
def noop(number):
    count(number)


def fill():
    for number in range(JOBS):
        noop.send(number)
