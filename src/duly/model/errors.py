"""Everything that Duly raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that Duly raises."""


class InvalidJob(Error, ValueError):
    """A job, queue or pool is defined or named wrongly."""


class InvalidArguments(Error, ValueError):
    """A call's arguments or options were refused, and nothing was stored."""


class Unavailable(Error):
    """The store could not be reached, or could not take the write.

    `job_ids` is empty when nothing was stored. Otherwise it names the jobs that may or may not
    have been, and `job_id` is the first of them.
    """

    job_ids: tuple[str, ...] = ()

    def __init__(self, message: str, *, uncertain: bool = False) -> None:
        super().__init__(message)
        self.uncertain = uncertain

    @property
    def job_id(self) -> str | None:
        return self.job_ids[0] if self.job_ids else None


class Refused(Unavailable):
    """The server took none of a write, for the sake of a part that is locked or too large."""


class Timeout(Error, TimeoutError):
    """A job ran past its time-out, or a result did not arrive in time."""


class SoftTimeout(Exception):
    """Raised once in a job that has run for its `soft_timeout`, so that it can clean up.

    It is no `TimeoutError`, which a network library would take for its socket's, and hide.
    """


class JobFailed(Error):
    """A result was asked of a job that ended without one."""


class JobEnded(Error):
    """A signal was not sent, since its job has ended or was never stored."""


class LeaseLost(Error):
    """The store no longer recognises this owner, so its jobs belong to others now."""


class Corrupt(Error):
    """A stored job that no release of Duly could have written."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The second half of an error about a name that matches nothing."""
    import difflib

    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The app has {', '.join(choices[:20]) or 'none'}."


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(
            f"{what} needs the package {error.name}. Install Duly with its extra: duly[{extra}]."
        ) from None
