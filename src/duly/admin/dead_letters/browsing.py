"""The dashboard's dead letters, where showing jobs and changing them are separate requests.

What was shown is remembered in memory, since the store may be full just when some must be deleted.
"""

import threading
from functools import lru_cache
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec import Struct

from duly.admin.dead_letters.actions import Action, Changed, change
from duly.admin.dead_letters.groups import Group, Groups, GroupSummary, is_message
from duly.admin.dead_letters.index import Index
from duly.admin.dead_letters.letters import Letter, by_death, fingerprint
from duly.admin.job_details import JobPreview, preview
from duly.admin.jobs import get_job
from duly.client.core import Core
from duly.model.errors import Error
from duly.model.jobs import State
from duly.runtime import logs
from duly.stores.protocol import JobStore, Stats

K = TypeVar("K")
V = TypeVar("V")
_GROUPS, _MESSAGES, _EXAMPLES = 50, 100, 5  # On one page.
_SHARED_MESSAGES, _FEWEST_MESSAGES = 40, 5  # Among a page's groups, and for each.
_MOST_LISTS, _MOST_CONFIRMATIONS = 500, 20
READ_AT_ONCE = 5000  # These take a fraction of a second.
_MOST_READ_AHEAD = 250_000  # More take too much memory for a page that nobody may open.


class Scope(Struct, frozen=True):
    queue: str | None
    group: str | None
    until: float  # Only jobs that died before this.


class GroupList(Struct):
    now: float
    until: float
    total: int
    looked: int  # How many jobs the groups are made from, which is all of them.
    group_count: int
    groups: list[GroupSummary]
    next: int | None  # Where the next page starts: of groups, or of one group's messages.


class Confirmation(Struct):
    now: float
    count: int
    until: float | None
    fingerprint: str
    example: JobPreview | None
    groups: list[GroupSummary]  # The largest.
    group_count: int
    exact: bool = True


class _Listed(Struct):
    reading: int
    counts: dict[str | None, int]  # By key.


class _Memory:
    def __init__(self) -> None:
        self.index = Index()
        self.lists: dict[Scope, _Listed] = {}
        self.confirmed: dict[Scope, tuple[str, list[Letter]]] = {}  # With their fingerprints.
        self.preview = lru_cache(2 * _GROUPS * _EXAMPLES)(_preview)

    def list_that_counted(self, scope: Scope) -> _Listed | None:
        for queue in (scope.queue, None):
            for key in (scope.group, None):
                if listed := self.lists.get(Scope(queue, key, scope.until)):
                    return listed if queue == scope.queue else _Listed(listed.reading, {})
        return None


_memories: WeakKeyDictionary[Core, _Memory] = WeakKeyDictionary()
_lock = threading.Lock()


def list_groups(core: Core, queue: str | None, key: str | None = None, skip: int = 0) -> GroupList:
    """A page of groups. With a key, that group alone, and a page of its messages."""
    memory = _memory_of(core)
    with memory.index.current(core.store, queue) as snapshot:
        groups = snapshot.groups.selected(key)
        total, ranked = len(groups), groups.largest_first()
        if key:
            shown, rows = ranked, [it.summary(_MESSAGES, skip, is_message(key)) for it in ranked]
            end, length = skip + _MESSAGES, sum(row.message_count for row in rows)
        else:
            shown = ranked[skip : skip + _GROUPS]
            end, length, rows = skip + _GROUPS, len(ranked), _summaries(shown)
        latest = [group.latest(_EXAMPLES) for group in shown]
    counts = {key: total}
    for row, letters in zip(rows, latest, strict=True):
        row.latest = [job for it in letters if (job := memory.preview(core.store, it))]
        counts |= {it.group: it.count for it in row.messages}
        counts[key or row.group] = row.count
    scope = Scope(queue, key, snapshot.until)
    _remember(memory.lists, scope, _Listed(snapshot.reading, counts), _MOST_LISTS)
    more = end if end < length else None
    return GroupList(snapshot.now, snapshot.until, total, total, len(ranked), rows, more)


def unread(core: Core, queue: str | None) -> int:
    return _memory_of(core).index.unread(core.store.stats(), queue)


def read_ahead(core: Core, stats: Stats) -> None:
    """Starts a long read in the background, so that the first visit need not wait for it."""
    index = _memory_of(core).index

    def read() -> None:
        try:
            with index.current(core.store, None):
                pass
        except Error as error:  # A visit will try again, and show it.
            logs.warning("The dead letters could not be read ahead", error=str(error))

    dead = sum(it.count(State.DEAD) for it in stats.queues.values())
    if dead <= _MOST_READ_AHEAD and not index.is_busy and index.unread(stats, None) > READ_AT_ONCE:
        threading.Thread(target=read, name="duly-dead-letters", daemon=True).start()


def confirm(core: Core, scope: Scope) -> Confirmation:
    """Exactly what an action in this scope would change, however many jobs that is."""
    memory = _memory_of(core)
    with memory.index.current(core.store, scope.queue, is_thorough=True) as snapshot:
        groups = _within(snapshot.groups, scope)
        letters, ranked = list(groups), groups.largest_first()
        rows = _summaries(ranked[:_GROUPS])
    mark = fingerprint(letters)
    _remember(memory.confirmed, scope, (mark, letters), _MOST_CONFIRMATIONS)
    example = memory.preview(core.store, max(letters, key=by_death)) if letters else None
    return Confirmation(snapshot.now, len(letters), scope.until, mark, example, rows, len(ranked))


def confirm_one(core: Core, job_id: str) -> Confirmation:
    job = get_job(core, job_id)
    groups = Groups([job] if job.state is State.DEAD else [])
    rows, now = _summaries(groups.largest_first()), core.store.now()
    return Confirmation(now, len(groups), None, fingerprint(groups), preview(job), rows, len(rows))


def change_confirmed(core: Core, action: Action, scope: Scope, mark: str) -> Changed:
    """`mark` is a confirmation's fingerprint. Without it, this process must have counted them."""
    memory, counted = _memory_of(core), None
    confirmed = memory.confirmed.get(scope)
    if confirmed and mark in ("", confirmed[0]):
        letters = confirmed[1]
    elif mark:
        # Another process showed them, so this one can only check that they are still the same.
        letters = _letters(core, scope)
        _check(letters, mark)
    elif listed := memory.list_that_counted(scope):
        letters = [it for it in _letters(core, scope) if it.reading <= listed.reading]
        counted = listed.counts.get(scope.group)
    else:
        raise Error(
            "These dead letters have not been confirmed, so nothing was changed. Get "
            "/api/dead/confirm with the same parameters, and send its fingerprint= too."
        )
    result = change(core, action, sorted(letters, key=by_death), counted)
    memory.index.forget(letters)
    return result


def change_one_confirmed(core: Core, action: Action, job_id: str, mark: str) -> Changed:
    letters = list(Groups([get_job(core, job_id)]))
    _check(letters, mark)
    return change(core, action, letters)


def _check(letters: list[Letter], mark: str) -> None:
    if fingerprint(letters) != mark:
        raise Error(
            "These dead letters are no longer the ones that the confirmation showed, so "
            "nothing was changed. Confirm them again."
        )


def _letters(core: Core, scope: Scope) -> list[Letter]:
    with _memory_of(core).index.current(core.store, scope.queue, is_thorough=True) as snapshot:
        return list(_within(snapshot.groups, scope))


def _within(groups: Groups, scope: Scope) -> Groups:
    return groups.selected(scope.group).only(lambda letter: letter.at < scope.until)


def _summaries(groups: list[Group]) -> list[GroupSummary]:
    return [it.summary(max(_FEWEST_MESSAGES, _SHARED_MESSAGES // len(groups))) for it in groups]


def _preview(store: JobStore, letter: Letter) -> JobPreview | None:
    job = store.job(letter.id)
    return preview(job) if job and letter.is_of(job) else None


def _memory_of(core: Core) -> _Memory:
    with _lock:
        return _memories.get(core) or _memories.setdefault(core, _Memory())


def _remember(recent: dict[K, V], key: K, value: V, most: int) -> None:
    with _lock:
        recent.pop(key, None)
        recent[key] = value
        if len(recent) > most:
            del recent[next(iter(recent))]
