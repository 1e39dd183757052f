"""What the autoscaler needs of whatever runs its workers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from duly.model.errors import Error
from duly.model.queues import DEFAULT_MAX_WORKERS


class Fleet(Struct, frozen=True):
    """A pool's workers, ready or not, in the order that the platform would remove them."""

    names: Sequence[str]
    booting: Collection[str] = ()  # Those that the platform itself knows not to be ready.
    grace: float | None = None  # From its TERM to its KILL.
    shortage: str = ""  # Why it is not starting all that it was asked for.
    awaits_machine: bool = False  # The shortage is only the usual wait for one, as part of a boot.
    stopping: Sequence[str] = ()  # Removed, so not in `names`, but not yet told to stop.
    # Those of `names` that exited and wait to be restarted, each with the platform's own words.
    crashed: Mapping[str, str] = {}
    is_order_known: bool = True  # If not, it is a guess, and any of them may be removed instead.


class PlatformError(Error):
    """A call failed, or may have. Its message is safe to log."""


class Busy(PlatformError):
    """The platform is in the middle of another change, so this one must be asked for again."""


class Capped(PlatformError):
    def __init__(self, most: int, why: str) -> None:
        super().__init__(why)
        self.most = most


class ChangeFailed(PlatformError):
    """A change that the platform had accepted has failed since, so any count may be left."""


class SharedCap(Capped):
    """The limit is shared with other pools, so it moves whenever they do."""


class Platform(ABC):
    """Each pool's calls come one at a time, and different pools' from different threads."""

    # False where an idle worker costs nothing, so that nothing is gained by making jobs wait.
    metered = True
    private = False  # True if each autoscaler has workers of its own, which no other can see.
    remote = True  # If so, `look` has a cost, and others can change the count or name workers.
    delays_restarts = False  # True if a crashed worker may wait minutes, and still be counted.
    default_max_workers = DEFAULT_MAX_WORKERS

    @abstractmethod
    def look(self, pool: str) -> Fleet: ...

    @abstractmethod
    def scale(self, pool: str, count: int) -> None: ...

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        """Asks the platform to remove these first, in order. Returns whether that changed it."""
        return False

    def close(self) -> None:  # noqa: B027
        """The autoscaler is stopping."""


def placeholders(count: int) -> list[str]:
    """Names for workers that were asked for, and do not exist yet."""
    return [f"(unborn {number})" for number in range(count)]
