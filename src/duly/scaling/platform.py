"""What the autoscaler needs of whatever runs its workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from duly.model.queues import DEFAULT_MAX_WORKERS


class Platform(ABC):
    # False where an idle worker costs nothing, so that nothing is gained by making jobs wait.
    metered = True
    private = False  # True if each autoscaler has workers of its own, which no other can see.
    default_max_workers = DEFAULT_MAX_WORKERS

    @abstractmethod
    def workers(self, pool: str) -> list[str]:
        """The names of a pool's workers, ready or not, in the order that it would remove them."""

    @abstractmethod
    def scale(self, pool: str, count: int) -> None: ...

    def steer(self, pool: str, order: Sequence[str]) -> None:  # noqa: B027
        """Remove workers in this order from now on, if the platform can be told to."""
