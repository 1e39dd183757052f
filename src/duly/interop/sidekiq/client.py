"""Pushes jobs to Sidekiq's Redis, as its own client does."""

from collections.abc import Sequence

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from duly.interop.foreign.lists import Lists, reason_of
from duly.interop.sidekiq.pushing import Push
from duly.model.errors import Unavailable
from duly.runtime.greenlets import adapt_drivers
from duly.runtime.sending import about_to_send


class SidekiqClient:
    def __init__(self, url: str, shown: str) -> None:
        self._shown = shown
        self._client = Lists(url, lambda _: None).client
        self._client.set_retry(Retry(NoBackoff(), 0))  # A second try could push it twice.

    def push(self, pushes: Sequence[Push]) -> list[Unavailable | None]:
        """In one round trip. Returns the error of each that Redis refused."""
        adapt_drivers()
        batch, pool = self._client.pipeline(), self._client.connection_pool
        for job in pushes:
            if job.due is None:
                batch.sadd("queues", job.queue).lpush(f"queue:{job.queue}", job.body)
            else:
                batch.zadd("schedule", {job.body: job.due})
        is_connected = False
        try:
            pool.release(pool.get_connection())
            is_connected = True
            about_to_send()
            replies = iter(batch.execute(raise_on_error=False))
        except (redis.RedisError, OSError) as error:
            in_doubt = is_connected and not isinstance(error, redis.ResponseError)
            raise self._failure(error, in_doubt) from None
        errors = []
        for job in pushes:
            own = [next(replies) for _ in range(2 if job.due is None else 1)]
            errors.append(
                next((self._failure(it) for it in own if isinstance(it, Exception)), None)
            )
        return errors

    def _failure(self, error: Exception, uncertain: bool = False) -> Unavailable:
        return Unavailable(
            f"Sidekiq's Redis at {self._shown} failed: {reason_of(error)}. "
            "Check the URL, and that Redis is up and takes writes.",
            uncertain=uncertain,
        )
