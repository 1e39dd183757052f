"""Settings of a queue that could lose jobs, or hold them up."""

from collections.abc import Iterator

RETENTION = 14 * 86400  # The longest that SQS allows.
_DEFAULT_RETENTION = 4 * 86400
_FEWEST_RECEIVES = 5


def of_queue(name: str, attributes: dict[str, str]) -> Iterator[str]:
    if (kept := _retention(attributes)) < _DEFAULT_RETENTION:
        yield (
            f"The SQS queue {name} deletes a job that has waited {kept:,} seconds. "
            f"Set its MessageRetentionPeriod to {RETENTION} (14 days)."
        )
    if delay := int(attributes.get("DelaySeconds", 0)):
        yield (
            f"The SQS queue {name} holds every job back for {delay} seconds. "
            "Set its DelaySeconds to 0."
        )


def of_redrive(name: str, receives: int) -> Iterator[str]:
    if receives < _FEWEST_RECEIVES:
        yield (
            f"The SQS queue {name} has a maxReceiveCount of {receives}, so a job that stopping or "
            "lost workers hand back can become a dead letter without having run. "
            f"Raise it to {_FEWEST_RECEIVES} or more."
        )


def of_dead_letters(name: str, attributes: dict[str, str], source: dict[str, str]) -> Iterator[str]:
    # A message from a standard queue keeps its age when it is moved.
    if (kept := _retention(attributes)) < _retention(source):
        yield (
            f"The SQS dead-letter queue {name} keeps a job for {kept:,} seconds, less than the "
            f"queue that feeds it. Set its MessageRetentionPeriod to {RETENTION} (14 days)."
        )


def _retention(attributes: dict[str, str]) -> int:
    return int(attributes.get("MessageRetentionPeriod", _DEFAULT_RETENTION))
