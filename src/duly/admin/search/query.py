"""What a search asks for, and the exact test of a job against it."""

from collections.abc import Sequence
from datetime import tzinfo

from msgspec import Struct

from duly.admin.jobs import states_named
from duly.admin.search import conditions
from duly.admin.search.conditions import Condition, Subject
from duly.admin.search.times import read_moment
from duly.admin.search.values import terms_in
from duly.model.errors import InvalidArguments
from duly.model.history import Record
from duly.model.jobs import ENDED, STORED, State, StoredJob, storable
from duly.model.terms import Term

MOST_CONDITIONS = 20
MOST_CHARACTERS = 1500
_MOST_TERMS = 6


class Query(Struct, frozen=True):
    """A job must meet every part."""

    conditions: Sequence[Condition] = ()
    states: tuple[State, ...] = STORED
    queue: str = ""
    job: str = ""
    since: float = 0
    until: float | None = None

    @property
    def is_narrow(self) -> bool:
        """Whether it asks for more than a state and a queue."""
        return bool(self.conditions or self.job) or self.has_period

    @property
    def has_period(self) -> bool:
        return bool(self.since) or self.until is not None

    @property
    def is_limited(self) -> bool:
        """Whether a job could meet its conditions and still be left out."""
        return self.states != STORED or bool(self.queue or self.job) or self.has_period

    @property
    def may_be_in_history(self) -> bool:
        """A plain list of dead jobs is of the dead letters, without those that were deleted."""
        if self.states == (State.DEAD,):
            return bool(self.conditions) or self.has_period
        return not ENDED.isdisjoint(self.states)

    def terms(self, sees_ids: bool = False) -> list[Term]:
        """Text that every match has, the rarest first. A store's filter may not see a job's id."""
        usable = [it for it in self.conditions if sees_ids or not it.is_start_of_id]
        rare = [term for it in usable if not it.value.is_common for term in it.value.terms]
        terms = sorted(rare, key=lambda term: -len(term.text))
        terms += [term for it in usable if it.value.is_common for term in it.value.terms]
        terms += [term for it in usable for term in it.name_terms] + terms_in(self.job)
        return list(dict.fromkeys(terms))[:_MOST_TERMS]

    def may_match(self, record: Record) -> bool:
        """The tests that need none of it decoded."""
        return (
            record.outcome in self.states
            and self.queue in ("", record.queue)
            and self.job in ("", record.name)
            and self.covers(record.ended / 1000)
        )

    def matches(self, job: StoredJob, now: float) -> bool:
        if job.state not in self.states or self.queue not in ("", job.queue):
            return False
        if not self.is_narrow:
            return True
        subject = Subject(job)
        return (
            self.job in ("", job.name)
            and self.covers(_last_event(subject, now))
            and all(it.holds(subject) for it in self.conditions)
        )

    def covers(self, moment: float) -> bool:
        return self.since <= moment and (self.until is None or moment <= self.until)


def read_query(
    now: float,
    zone: tzinfo | None,
    *,
    line: str = "",
    where: Sequence[str] = (),
    state: str = "",
    queue: str = "",
    job: str = "",
    since: str = "",
    until: str = "",
) -> Query:
    """Each of `where` is one condition, and `line` may hold several."""
    if (length := sum(map(len, (line, *where, since, until)))) > MOST_CHARACTERS:
        raise InvalidArguments(
            f"A search may have {MOST_CHARACTERS:,} characters, and this has {length:,}. "
            "Search for a shorter value, like an id."
        )
    texts = [_safe(it).strip() for it in (*conditions.split(line), *where)]
    found = [condition for text in texts if text for condition in conditions.read(text)]
    if len(found) > MOST_CONDITIONS:
        raise InvalidArguments(
            f"A search may have {MOST_CONDITIONS} conditions, and this has {len(found)}."
        )
    start = read_moment(since, "since", now, zone, is_end=False) if since.strip() else 0
    end = read_moment(until, "until", now, zone, is_end=True) if until.strip() else None
    if end is not None and end < start:
        raise InvalidArguments(
            f"since={since!r:.60} is later than until={until!r:.60}, so nothing could match. "
            "A duration counts back from now."
        )
    return Query(found, states_named(state), _safe(queue), _safe(job), start, end)


def _safe(text: str) -> str:
    return storable(text, MOST_CHARACTERS)


def _last_event(subject: Subject, now: float) -> float:
    """When it ended, started or became due. If it is due later, when it was enqueued or failed."""
    job = subject.job
    if job.at <= now or job.state not in (State.SCHEDULED, State.BLOCKED):
        return job.at
    return max([job.enqueued, *(it.at for it in subject.meta.failures)])
