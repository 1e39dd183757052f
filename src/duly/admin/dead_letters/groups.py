"""Dead letters in groups, by job, exception type and the place where it was raised.

A key selects a group, or some of its messages: the group's own key, and then their patterns.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from msgspec import UNSET, Struct, UnsetType

from duly.admin.dead_letters.letters import Cause, Letter, digest, examine
from duly.admin.dead_letters.messages import Folded, Form, Shape, parse, pattern_of
from duly.admin.job_details import JobPreview
from duly.model.batches import batches
from duly.model.errors import InvalidArguments
from duly.model.jobs import StoredJob

_KEY = re.compile(r"[0-9a-f]{16}(?:\.[0-9a-f]{16}-[0-9a-f]{1,160}-[0-9a-f]{16})*")
_MOST_PATTERNS = 8  # In one key, which must fit in a URL.


class Message(Struct):
    error: str
    count: int
    group: str  # The key that selects only this message.
    folded: bool  # It stands for several, which differ where it has "…".


class GroupSummary(Struct):
    group: str
    label: str  # Its message if it has only one, and otherwise its exception type.
    job: str
    error_type: str
    place: str
    code: str
    queues: list[str]
    count: int
    first_died: float
    last_died: float
    message_count: int
    messages: list[Message]  # The commonest first.
    latest: list[JobPreview] | UnsetType = UNSET


class Group:
    def __init__(self, cause: Cause) -> None:
        self.cause = cause
        self.key = digest(ascii(tuple(cause)))
        self.forms: dict[Shape, Form] = {}
        self.size = 0
        self.line = 0.0, 0  # When its latest letter died, and the line's number in that deploy.

    def __iter__(self) -> Iterator[Letter]:
        return chain.from_iterable(self.forms.values())

    def latest(self, count: int) -> list[Letter]:
        # They are nearly in order already, which is a sort's best case and a heap's worst.
        return sorted(self, key=attrgetter("at"))[: -count - 1 : -1]

    def summary(self, most: int, skip: int = 0, unfolded: bool = False) -> GroupSummary:
        """With at most this many of its messages."""
        count, messages = (self._texts if unfolded else self._messages)(slice(skip, skip + most))
        cause, times = self.cause, [it.at for it in self]
        return GroupSummary(
            group=self.key,
            label=messages[0].error if count == len(messages) == 1 else cause.error_type,
            job=cause.job[:200],
            error_type=cause.error_type,
            place=cause.file and f"{cause.file}:{self.line[1]} in {cause.function}",
            code=cause.code,
            queues=sorted({it.queue for it in self}),
            count=self.size,
            first_died=min(times),
            last_died=max(times),
            message_count=count,
            messages=messages,
        )

    def _messages(self, shown: slice) -> tuple[int, list[Message]]:
        # Random ids may or may not have a digit, so several forms can fold into the same text.
        alike: dict[str, list[Folded]] = defaultdict(list)
        for form in self.forms.values():
            for each in form.folded():
                alike[each.text].append(each)
        rows = [
            (-sum(it.size for it in some), text, some)
            for text, every in alike.items()
            for some in (batches(every, _MOST_PATTERNS) if every[1:] else [every])
        ]
        return len(rows), [
            Message(text, -size, self._key(it.pattern for it in some), some[0].has_ids)
            for size, text, some in sorted(rows)[shown]
        ]

    def _texts(self, shown: slice) -> tuple[int, list[Message]]:
        counts = Counter(it.error for it in self)
        rows = counts.most_common(shown.stop)[shown]
        return len(counts), [Message(it, n, self._key([pattern_of(it)]), False) for it, n in rows]

    def _key(self, patterns: Iterable[str]) -> str:
        return ".".join([self.key, *sorted(patterns)])


class Groups:
    """A narrowed copy shares parts with its source, so it holds only until that is added to."""

    def __init__(self, jobs: Iterable[StoredJob] = ()) -> None:
        self._groups: dict[Cause, Group] = {}
        for job in jobs:
            self.add(job)

    def __iter__(self) -> Iterator[Letter]:
        return chain.from_iterable(self._groups.values())

    def __len__(self) -> int:
        return sum(group.size for group in self._groups.values())

    def add(self, job: StoredJob, reading: int = 0) -> None:
        letter, cause, line = examine(job, reading)
        if (group := self._groups.get(cause)) is None:
            group = self._groups[cause] = Group(cause)
        shape, words = parse(letter.error)
        if (form := group.forms.get(shape)) is None:
            form = group.forms[shape] = Form(shape)
        form.add(letter, words)
        group.size += 1
        group.line = max(group.line, (letter.at, line))

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: (-group.size, group.cause))

    def only(self, keep: Callable[[Letter], bool]) -> "Groups":
        return _narrowed(self._groups.values(), lambda form: form.only(keep))

    def selected(self, key: str | None) -> "Groups":
        if key is None:
            return self
        name, *patterns = checked(key).split(".")
        named = [group for group in self._groups.values() if group.key == name]
        return _narrowed(named, lambda form: form.matching(patterns) if patterns else form)


def checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidArguments(
            f"{key!r:.60} is not the key of a group or a message. "
            "Take one from `duly dead groups` or from /api/dead."
        )
    return key


def is_message(key: str | None) -> bool:
    return "." in (key or "")


def _narrowed(groups: Iterable[Group], narrow: Callable[[Form], Form]) -> Groups:
    narrowed = Groups()
    for group in groups:
        if forms := {it.shape: it for it in map(narrow, group.forms.values()) if it}:
            kept = narrowed._groups[group.cause] = Group(group.cause)
            kept.forms, kept.size, kept.line = forms, sum(map(len, forms.values())), group.line
    return narrowed
