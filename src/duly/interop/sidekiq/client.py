"""Enqueues a job to Sidekiq, as its own client does."""

import os
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from duly.interop.foreign.lists import Lists, reason_of
from duly.interop.sidekiq.formats import WRAPPERS
from duly.model.codec import Codec, SerializationError, tags
from duly.model.errors import InvalidArguments, Unavailable
from duly.model.units import LONGEST, Duration, seconds

_JSON = Codec(Any)


class SidekiqClient:
    def __init__(self, url: str, shown: str) -> None:
        self._shown = shown
        self._client = Lists(url, lambda _: None).client
        self._client.set_retry(Retry(NoBackoff(), 0))  # A second try could push it twice.

    def push(
        self,
        name: str,
        args: Sequence[object],
        queue: str,
        delay: Duration | None,
        at: datetime | None,
        active_job: bool,
    ) -> str:
        now, jid = time.time(), os.urandom(12).hex()
        due, job = _due(delay, at, now), _job(name, args, queue, active_job)
        # Sidekiq 8 writes milliseconds, but like 6 and 7 it reads a float as seconds.
        job |= {"queue": queue, "retry": True, "jid": jid, "created_at": now}
        batch, pool = self._client.pipeline(), self._client.connection_pool
        if due > now:
            batch.zadd("schedule", {msgspec.json.encode(job): due})
        else:
            batch.sadd("queues", queue)
            batch.lpush(f"queue:{queue}", msgspec.json.encode(job | {"enqueued_at": now}))
        is_connected = False
        try:
            pool.release(pool.get_connection())
            is_connected = True
            batch.execute()
        except (redis.RedisError, OSError) as error:
            in_doubt = is_connected and not isinstance(error, redis.ResponseError)
            outcome = (
                f"was sent as {jid}, but may not be stored" if in_doubt else "was not enqueued"
            )
            failure = Unavailable(
                f"{name} {outcome}. Sidekiq's Redis at {self._shown} failed: {reason_of(error)}. "
                "Check the URL, and that Redis is up and takes writes.",
                uncertain=in_doubt,
            )
            failure.job_ids = (jid,) if in_doubt else ()
            raise failure from None
        return jid


def _job(name: str, args: Sequence[object], queue: str, active_job: bool) -> dict[str, object]:
    for what, text in (("class", name), ("queue", queue)):
        if not isinstance(text, str) or not text or not text.isprintable():
            raise InvalidArguments(f"{text!r:.60} can't name a Sidekiq {what}. Give it as text.")
    try:
        if (data := _JSON.encode(list(args))).startswith(tags.PREFIX):
            raise SerializationError("one of these would not arrive as it was sent")
        arguments = msgspec.Raw(data)
    except SerializationError as error:
        raise InvalidArguments(
            f"{name} was not enqueued: Sidekiq takes only plain JSON, and {error}. "
            "Pass strings, numbers, booleans, None, lists and dicts."
        ) from None
    if not active_job:
        return {"class": name, "args": arguments}
    inner = {"job_class": name, "job_id": str(uuid.uuid4()), "queue_name": queue}
    rest = {"executions": 0, "exception_executions": {}, "arguments": arguments}
    sent = {"enqueued_at": datetime.now(UTC).isoformat()}
    return {"class": WRAPPERS[0], "wrapped": name, "args": [inner | rest | sent]}


def _due(delay: Duration | None, at: datetime | None, now: float) -> float:
    if at is None:
        return now + seconds(0 if delay is None else delay, "delay")
    if delay is not None:
        raise InvalidArguments("Both delay= and at= say when the job is due. Give only one.")
    if not isinstance(at, datetime) or at.utcoffset() is None or at.timestamp() > now + LONGEST:
        raise InvalidArguments(
            f"at={at!r} needs to be a datetime with a time zone, and under 100 years away. "
            "Add a zone, like tzinfo=datetime.UTC, or use a duration, like delay='1h'."
        )
    return at.timestamp()
