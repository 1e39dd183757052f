"""Which of a broker's queues a pool could be scaled for."""

_STARTS = ("bcast.", "celeryev.", "celery_delayed_")
_ENDS = (".pidbox", ".dq2")


def is_shared(queue: str) -> bool:
    """Not one of Celery's own, nor one that comes and goes with a single worker."""
    return not (queue.startswith(_STARTS) or queue.endswith(_ENDS))
