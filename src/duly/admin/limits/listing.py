"""Each limit with its keys, longest-waiting first, at a bounded cost however many there are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct

from duly.admin.limits.key_values import Values, digest_in, typed_keys, values_in
from duly.admin.limits.usage import MOST_PERMITS, Declared, Key, Usage
from duly.admin.pagination import ScanLimit, offset_in
from duly.client.core import Core
from duly.model.batches import batches
from duly.model.history import parse_record
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import LIMIT_LANE, PERMIT
from duly.model.terms import Term

MOST_LANES = 2000
_PERMITS_LISTED, _PERMITS_READ, _JOBS_COUNTED = 2000, 50_000, 30_000
_HISTORY_STEPS = 3
_FEW_KEYS, _MANY_KEYS = 10, 50  # For each limit: among the others, and on a page of its own.
_PERMIT = re.compile(r"([0-9a-f]{32})?/\d+")


class KeyStatus(Struct):
    id: str  # For the list of its waiting jobs.
    key: Values
    in_use: int
    capped: bool  # More permits may be in use than were counted.
    waiting: int = 0  # Jobs that are due, and that this key holds back.
    more_waiting: bool = False  # There may be more than were counted.
    waited: float | None = None  # The longest that one of those has.


class LimitStatus(Struct):
    id: str
    name: str | None
    count: int
    per: float | None
    key: tuple[str, ...]
    jobs: list[str]
    in_use: int = 0
    capped: bool = False
    waited: float | None = None
    keys: list[KeyStatus] = []
    key_count: int = 0  # Those that are in use, of which `keys` is a page.
    waiting_keys: int = 0
    unnamed: int = 0  # Further keys that are in use, and whose values no job that was read has.


class LimitList(Struct):
    now: float
    limits: list[LimitStatus]
    is_complete: bool  # If not, there are more keys than were read.
    next: str | None = None


def list_limits(core: Core, only: str = "", text: str = "", after: str = "") -> LimitList:
    """With `text`, only the keys that have that value, however many others there are."""
    survey, start = _Survey(core), offset_in(after)
    limits = [survey.usage.named(only)] if only else [*survey.usage.limits.values()]
    size = _MANY_KEYS if only else _FEW_KEYS
    if text := text.strip():
        rows = [row for it in limits if it.limit.key and (row := survey.find(it, text)).keys]
    else:
        survey.read_lanes()
        rows = [survey.status(it, start, size) for it in limits]
    has_more = only and rows and rows[0].key_count > start + size
    return LimitList(survey.now, rows, survey.is_complete, str(start + size) if has_more else None)


def bare_status(it: Declared) -> LimitStatus:
    limit, jobs = it.limit, [job.name for job in it.jobs]
    return LimitStatus(it.id, limit.name, limit.count, limit.per or None, limit.key, jobs)


class _Survey:
    def __init__(self, core: Core) -> None:
        self.usage = Usage(core.store, core.definitions)
        self.now = core.store.now()
        self._has_every_lane = self._has_every_permit = True
        self._store = core.store
        self._has_history = core.history is not None
        self._held: dict[Key, dict[str, float]] = defaultdict(dict)  # Lanes, oldest first.
        self._examples: dict[Key, str | StoredJob] = {}  # A lane or a job that shows its value.

    @property
    def is_complete(self) -> bool:
        return self._has_every_lane and self._has_every_permit

    def read_lanes(self) -> None:
        lanes = self._store.lanes(LIMIT_LANE, limit=MOST_LANES + 1) if self.usage.limits else {}
        if len(lanes) > MOST_LANES:  # Those came by name, so add the ones that have waited longest.
            self._has_every_lane = False
            queues = {job.queue for it in self.usage.limits.values() for job in it.jobs}
            for queue in queues:
                for job in ScanLimit(0.3 / len(queues)).scan(self._store, queue, State.BLOCKED):
                    lanes.setdefault(job.lane, job.at)
        self._attribute(lanes)

    def status(self, it: Declared, start: int, size: int) -> LimitStatus:
        row, key = bare_status(it), Key(it.id, "")
        if not it.limit.key:
            self.usage.count([key])
            row.in_use = self.usage.in_use[key]
            row.capped = row.in_use == MOST_PERMITS
            return self._with_keys(row, {key: {}}, [key])
        used = self._in_use(it, row)
        self._find_examples(it, used.keys() - self._examples.keys())
        keys = {key for key in (*self._held, *used) if key.limit == it.id and key in self._examples}
        row.unnamed = len(used.keys() - keys)
        ranked = sorted(keys, key=lambda key: (-self._waited(key), -used[key], key))
        page = {key: self._values(it, key) for key in ranked[start : start + size]}
        return self._with_keys(row, {key: it for key, it in page.items() if it}, ranked)

    def find(self, it: Declared, text: str) -> LimitStatus:
        typed = {Key(it.id, digest): values for digest, values in typed_keys(it, text).items()}
        self.usage.count(typed)
        used = {key: values for key, values in typed.items() if self.usage.in_use[key]}
        self._held.clear()
        for key in used:
            lanes = (lane for page in self.usage.lanes_of(key) for lane in page.items())
            self._attribute(found := dict(islice(lanes, MOST_LANES)))
            self._has_every_lane &= len(found) < MOST_LANES
        row = bare_status(it)
        row.in_use = sum(self.usage.in_use[key] for key in used)
        return self._with_keys(row, used, [*used])

    def _attribute(self, lanes: Mapping[str, float]) -> None:
        usage = self.usage
        for some in batches(sorted(lanes, key=lanes.__getitem__), usage.batch_size):
            if usage.permits_read > _PERMITS_READ:
                self._has_every_lane = False
                return
            due = [lane for lane in some if lanes[lane] <= self.now]
            usage.count(key for lane in due for key in usage.keys_of(lane))
            self._examples |= {key: lane for lane in some for key in usage.keys_of(lane)}
            for lane in due:
                for key in usage.holding(lane):
                    self._held[key][lane] = lanes[lane]

    def _in_use(self, it: Declared, row: LimitStatus) -> Counter[Key]:
        prefix = f"{PERMIT}{it.id} "
        records = self._store.records(prefix, limit=_PERMITS_LISTED)
        # Another limit's name may begin with this one's.
        matches = filter(None, (_PERMIT.fullmatch(key, len(prefix)) for key in records))
        used = Counter(Key(it.id, match[1]) for match in matches if match[1])
        row.in_use, row.capped = used.total(), len(records) == _PERMITS_LISTED
        self._has_every_permit &= not row.capped
        return used

    def _find_examples(self, it: Declared, missing: set[Key]) -> None:
        """For keys that have no job waiting. A rate's permits outlast the jobs that took them."""
        for job, keys in self._permit_holders(it) if missing else ():
            for key in missing.intersection(keys):
                self._examples[key] = job
                missing.remove(key)
            if not missing:
                return

    def _permit_holders(self, it: Declared) -> Iterator[tuple[StoredJob, list[Key]]]:
        for queue in {job.queue for job in it.jobs}:
            for state in (State.RUNNING, State.READY, *[State.DEAD] * bool(it.limit.per)):
                for job in ScanLimit(0.2).scan(self._store, queue, state):
                    yield job, self.usage.keys_of(meta_of(job).lane)
        for definition in it.jobs if it.limit.per and self._has_history else ():
            for job in self._ended(definition.name, self.now - it.limit.per):
                yield job, [Key(it.id, digest_in(job.payload, definition, it.limit.key) or "")]

    def _ended(self, name: str, since: float) -> Iterator[StoredJob]:
        after = ""
        for _ in range(_HISTORY_STEPS):
            step = self._store.history.search([Term(name)], since, after=after)
            records = filter(None, map(parse_record, step.entries[:_PERMITS_LISTED]))
            yield from (record.as_job() for record in records if record.name == name)
            if not (after := step.next or ""):
                return

    def _values(self, it: Declared, key: Key) -> Values | None:
        """None if its lane has emptied since it was listed."""
        example = self._examples[key]
        jobs = self._store.scan(example, limit=1) if isinstance(example, str) else [example]
        if not (jobs and (definition := self.usage.jobs.get(jobs[0].name))):
            return None
        return values_in(jobs[0], definition, it.limit.key)

    def _waited(self, key: Key) -> float:
        return round(self.now - min(lanes.values()), 3) if (lanes := self._held.get(key)) else -1

    def _with_keys(self, row: LimitStatus, page: dict[Key, Values], keys: list[Key]) -> LimitStatus:
        waits = [waited for key in keys if (waited := self._waited(key)) >= 0]
        row.key_count, row.waiting_keys, row.waited = (
            len(keys),
            len(waits),
            max(waits, default=None),
        )
        self.usage.count(page)
        sizes = self._sizes([lane for key in page for lane in self._held.get(key, ())])
        for key, values in page.items():
            used = self.usage.in_use[key]
            row.keys.append(status := KeyStatus(key.digest, values, used, used == MOST_PERMITS))
            if lanes := self._held.get(key):
                status.waiting = sum(sizes[lane][0] for lane in lanes)
                status.more_waiting = any(sizes[lane][1] for lane in lanes)
                status.more_waiting |= not self._has_every_lane
                status.waited = self._waited(key)
        return row

    def _sizes(self, lanes: list[str]) -> dict[str, tuple[int, bool]]:
        """How many jobs are due in each, and whether there may be more."""
        sizes: dict[str, tuple[int, bool]] = {}
        for most in (10, _JOBS_COUNTED):  # Most lanes are short, and leave more for the long ones.
            limit = min(most, max(_JOBS_COUNTED // max(len(lanes), 1), 10), 10_000)
            for some in batches(lanes, 200):
                for lane, jobs in zip(some, self._store.first_in_lanes(some, limit), strict=True):
                    due = sum(at <= self.now for at, _ in jobs)
                    sizes[lane] = due, due == limit
            lanes = [lane for lane in lanes if sizes[lane][1]]
        return sizes
