"""What a job may declare about when it runs: uniqueness, debouncing and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from duly.model.errors import Error, InvalidJob
from duly.model.units import Duration, optional_seconds, positive_seconds, spell

MOST_PERMITS = 1_000_000
Key = str | Sequence[str]


def check_printable_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        raise InvalidJob(f"{name!r:.60} can't name a {what}. Use 1 to 200 printable characters.")


def argument_names(key: object, what: str) -> tuple[str, ...]:
    names = (key,) if isinstance(key, str) else key
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise InvalidJob(f"{what}={key!r:.60} must name arguments, like {what}='order_id'.")
    return tuple(names)


@dataclass(frozen=True, init=False)
class Unique:
    """While a job is unfinished, an equal enqueue returns its handle.

    Equal means in every argument, or in those that `key` names. With `until="start"`, an enqueue
    during a run makes a new job.
    """

    key: tuple[str, ...] | None
    until: Literal["start", "end"]

    def __init__(self, key: Key | None = None, until: Literal["start", "end"] = "end") -> None:
        if until not in ("start", "end"):
            raise InvalidJob(f"until={until!r:.60} must be 'start' or 'end'.")
        vars(self).update(key=None if key is None else argument_names(key, "key"), until=until)


@dataclass(frozen=True, init=False)
class Debounce:
    """Equal calls make one run, with the last one's arguments, once none has come for `quiet`.

    Equal means in every argument, or in those that `key` names. The run is due no later than
    `max_wait` after the first call, which is ten quiet times by default.
    """

    quiet: float
    key: tuple[str, ...] | None
    max_wait: float

    def __init__(
        self, quiet: Duration, *, key: Key | None = None, max_wait: Duration | None = None
    ) -> None:
        span = positive_seconds(quiet, "quiet", InvalidJob)
        longest = optional_seconds(max_wait, "max_wait") or 10 * span
        if longest < span:
            raise InvalidJob(
                f"max_wait={max_wait!r} is shorter than the quiet time of {spell(span)}, which "
                "would then never pass. Make it at least as long."
            )
        names = None if key is None else argument_names(key, "key")
        vars(self).update(quiet=span, key=names, max_wait=longest)

    def _check_expiry(self, job: str, expires: float | None, error: type[Error]) -> None:
        if expires is not None and expires <= self.quiet:
            raise error(
                f"{job} would expire after {spell(expires)}, before it could start: its quiet time "
                f"is {spell(self.quiet)}. Make expires= longer than that."
            )


@dataclass(frozen=True)
class Limit:
    count: int
    per: float  # How long a permit stays taken after its job starts. Zero means until it ends.
    key: tuple[str, ...]
    name: str | None

    def __post_init__(self) -> None:
        if type(self.count) is not int or not 1 <= self.count <= MOST_PERMITS:
            raise InvalidJob(
                f"A limit of {self.count!r:.60} must be a whole number from 1 to "
                f"{MOST_PERMITS:,}. To stop jobs altogether, use `duly pause`."
            )
        if self.name is not None:
            check_printable_name(self.name, "limit")

    def _identity(self, job: str) -> str:
        """It leaves the count out, so that a deploy which changes it keeps the permits in use."""
        return self.name or f"{job}({','.join(self.key)}) {self.per:g}"


class Rate(Limit):
    """At most `count` jobs start in any span of `per`, across all workers.

    With `key`, each value of that argument has a limit of its own. Jobs share a limit by `name`.
    """

    def __init__(
        self, count: int, per: Duration, *, key: Key = (), name: str | None = None
    ) -> None:
        span = positive_seconds(per, "per", InvalidJob)
        super().__init__(count, span, argument_names(key, "key"), name)


class Concurrency(Limit):
    """At most `count` jobs run at once, across all workers. `key` and `name` are as for `Rate`."""

    def __init__(self, count: int, *, key: Key = (), name: str | None = None) -> None:
        super().__init__(count, 0, argument_names(key, "key"), name)
