"""Celery's remote control: a command goes out to every worker, and each answers to one queue."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import kombu

from duly.model.ids import new_id

_COMMANDS = kombu.Exchange("celery.pidbox", "fanout", durable=False, delivery_mode="transient")
_REPLIES = kombu.Exchange("reply.celery.pidbox", durable=False, delivery_mode="transient")
_SAFE = ("json", "msgpack")  # Workers answer in their tasks' format, and a pickle can run code.


def send(connection: Any, command: str, arguments: object, nodes: object, **more: object) -> None:
    body = {"method": command, "arguments": arguments, "destination": nodes, **more}
    kombu.Producer(connection.default_channel, _COMMANDS).publish(body, serializer="json")


class Inquiry:
    def __init__(self, connection: Any) -> None:
        self.answers: dict[str, dict[str, object]] = defaultdict(dict)  # By node, then question.
        self.unreadable = ""  # The format of an answer that was not loaded.
        self._connection = connection
        self._key = new_id()

    @contextmanager
    def listening(self) -> Iterator[None]:
        queue = kombu.Queue(
            f"duly-{self._key}.{_REPLIES.name}",
            _REPLIES,
            self._key,
            durable=False,
            exclusive=True,
            auto_delete=True,
        )(self._connection.default_channel)
        consumer = kombu.Consumer(queue.channel, [queue], True, on_message=self._take, accept=_SAFE)
        consumer.consume()
        yield
        consumer.cancel()
        queue.delete()  # Redis would keep it.

    def ask(self, question: str, nodes: list[str] | None = None, **arguments: object) -> None:
        reply_to = {"exchange": _REPLIES.name, "routing_key": self._key}
        send(self._connection, question, arguments, nodes, ticket=question, reply_to=reply_to)

    def wait(self, is_over: Callable[[float], bool]) -> None:
        """`is_over` is told for how long nothing has been heard."""
        heard_at = time.monotonic()
        while not is_over(time.monotonic() - heard_at):
            with suppress(TimeoutError):
                self._connection.drain_events(timeout=0.1)
                heard_at = time.monotonic()

    def _take(self, message: Any) -> None:
        try:
            for node, answer in message.decode().items():
                self.answers[node][message.headers["ticket"]] = answer
        except Exception:  # Each format's decoder has errors of its own.
            self.unreadable = str(message.content_type)
