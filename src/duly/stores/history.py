"""What a store keeps of jobs after they have left it: a log of entries, bounded by age and size.

Entries are added by the change `Append`, in the same write as the outcome that they tell of. A
store does not read them, and dates each by when it was written.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Struct

from duly.model.terms import Term


class HistoryStep(Struct):
    entries: list[bytes]  # Newest first.
    looked: int  # How many entries were tested, or an estimate.
    next: str | None  # Where the next step starts, unless this was the last.


class Extent(Struct):
    since: float | None  # Every entry written from then on is still there. None if none ever was.
    entries: int
    size: int  # In bytes, with what the store spends on keeping them.
    limit: int  # The size beyond which the oldest are dropped.


class History(ABC):
    """Within one write, only the entries of the same job are sure to keep their order."""

    limit = 2**30  # Bytes. A store may keep to less, as its extent then says.
    # If set, a store that writes in steps has this trim instead, in a process that can't stall.
    remote_trim: Callable[[float], bool] | None = None

    @abstractmethod
    def read(self, ids: Sequence[str]) -> dict[str, list[bytes]]:
        """The entries of those jobs that have any, oldest first. Its cost is that of a look-up."""

    @abstractmethod
    def search(
        self, terms: Sequence[Term], since: float = 0, until: float | None = None, after: str = ""
    ) -> HistoryStep:
        """One step of a search from the newest entry back, short enough to hold up no claim.

        Like its terms, its times may pass more than they should. Raises `InvalidArguments` if
        `after` is not the `next` of a step.
        """

    @abstractmethod
    def extent(self) -> Extent:
        """Its cost does not grow with the number of entries."""

    @abstractmethod
    def trim(self, before: float) -> bool:
        """Drop some of the entries that are older, or beyond the limit. Says whether more are.

        Entries go in batches, so one may outlive `before`. None that is newer goes for its age.
        It may say no while another process is trimming.
        """
