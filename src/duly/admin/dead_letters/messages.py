"""Folding the messages that differ only by an id into one, with "…" in the id's place.

A word with a few values that recur, such as a status, is no id, so its messages stay apart.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from duly.admin.dead_letters.letters import Letter, digest

_ANY = "…"
_FEW = 12  # A word with more values than this is taken for an id.
_MOST_SPLITS = 60  # The messages that one form may be split into.
_SMALL = 64  # Up to this many texts, a form keeps each apart.
# Quoted text is one word, unless it is a phrase with a number in it, as 'HTTP 503 for ride 7' is.
_QUOTED = r"{q}(?<!\w{q})(?!(?=[^{q}\d]*+\d)[^{q}]*?(?:[^\W\d] | [^\W\d]))[^{q}]*+{q}"
_BARE = r"""[^\s=,:;/?&()\[\]{}'"]+"""
_WORD = re.compile("({}|{}|{})".format(_BARE, _QUOTED.format(q="'"), _QUOTED.format(q='"')))
_ID_LIKE = re.compile(r"""[\d'"@]""")
_STATUS = re.compile(r"[1-5](?<!\w[1-5])\d\d(?![\w-])")
_BEFORE_STATUS = re.compile(
    r"(?i)(?:http(?:/[\d.]{1,3})?|status|code|\berror"
    r"|(?:http|response|status|api)\w{0,12}(?:error|exception))\W{1,4}$"
)
_AFTER_STATUS = re.compile(r"(?i) \w+ error")

Words = tuple[str | None, ...]  # None stands for any word.


class Shape(NamedTuple):
    """What messages must share to be folded.

    Ids must be in the same positions, or "no order None" would hide among "no order 17".
    """

    separators: tuple[str, ...]
    statuses: tuple[str, ...]
    ids: tuple[bool, ...]


class Folded(NamedTuple):
    text: str
    pattern: str  # Selects the same messages in any process, whatever else has died by then.
    size: int
    has_ids: bool


@lru_cache(1000)
def parse(text: str) -> tuple[Shape, Words]:
    parts = _WORD.split(text)
    words = tuple(parts[1::2])
    statuses = [
        it[0]
        for it in _STATUS.finditer(text)
        if _follows_status(text[max(it.start() - 40, 0) : it.start()])
        or _AFTER_STATUS.match(text, it.end())
    ]
    return Shape(tuple(parts[::2]), tuple(statuses), tuple(map(_is_id_like, words))), words


@lru_cache(1000)
def _follows_status(before: str) -> bool:
    return bool(_BEFORE_STATUS.search(before))


@lru_cache(1000)
def _is_id_like(word: str) -> bool:
    return bool(_ID_LIKE.search(word))


class Form:
    """The letters whose messages have one shape, by their words.

    Words that prove to be ids are dropped as letters come, so folding need not visit each letter.
    """

    __slots__ = ("_by_words", "_folded", "_ids", "_room", "shape")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._by_words: dict[Words, list[Letter]] = {}
        self._ids: tuple[int, ...] = ()
        self._room = _SMALL
        self._folded: list[Folded] | None = None

    def __iter__(self) -> Iterator[Letter]:
        return chain.from_iterable(self._by_words.values())

    def __len__(self) -> int:
        return sum(map(len, self._by_words.values()))

    def add(self, letter: Letter, words: Words) -> None:
        self._folded = None
        self._by_words.setdefault(_without(words, self._ids), []).append(letter)
        if len(self._by_words) > self._room:
            self._drop_ids()

    def only(self, keep: Callable[[Letter], bool]) -> "Form":
        """Itself, if it keeps every letter."""
        kept = {words: list(filter(keep, each)) for words, each in self._by_words.items()}
        return self if sum(map(len, kept.values())) == len(self) else self._with(kept)

    def matching(self, patterns: Collection[str]) -> "Form":
        name = digest(ascii(self.shape))
        masks = {int(it.split("-")[1], 16) for it in patterns if it.startswith(name)}
        id_lists = [[n for n in range(len(self.shape.ids)) if mask >> n & 1] for mask in masks]

        def matches(words: Words) -> bool:
            return any(_pattern(name, _without(words, ids)) in patterns for ids in id_lists)

        if all(set(ids).issuperset(self._ids) for ids in id_lists):
            return self._with({it: [*self._by_words[it]] for it in filter(matches, self._by_words)})
        return self.only(lambda letter: matches(parse(letter.error)[1]))  # By a dropped word.

    def folded(self) -> list[Folded]:
        """Each letter counts in exactly one."""
        if self._folded is None:
            counts = {words: len(letters) for words, letters in self._by_words.items()}
            branches = _split(counts, _MOST_SPLITS)
            if self._ids:
                branches = (it for branch in branches for it in self._restored(branch))
            self._folded = list(map(self._fold, branches))
        return self._folded

    def _with(self, by_words: dict[Words, list[Letter]]) -> "Form":
        form = Form(self.shape)
        form._by_words = {words: letters for words, letters in by_words.items() if letters}
        form._ids, form._room = self._ids, self._room
        return form

    def _restored(self, counts: dict[Words, int]) -> Iterable[dict[Words, int]]:
        """Where there are few texts, a word that was dropped for others' sake may be no id."""
        texts: dict[str, int] = defaultdict(int)
        for letter in chain.from_iterable(self._by_words[words] for words in counts):
            texts[letter.error] += 1
            if len(texts) > _SMALL:
                return [counts]
        return _split({parse(text)[1]: count for text, count in texts.items()}, _MOST_SPLITS)

    def _drop_ids(self) -> None:
        self._ids += tuple(n for n, values in _varying(self._by_words) if len(values) > _FEW)
        before, self._by_words = self._by_words, {}
        for words, letters in before.items():
            self._by_words.setdefault(_without(words, self._ids), []).extend(letters)
        self._room = max(2 * len(self._by_words), _SMALL)

    def _fold(self, counts: dict[Words, int]) -> Folded:
        words = _without(next(iter(counts)), [position for position, _ in _varying(counts)])
        shown = [_ANY if word is None else word for word in words]
        text = "".join(chain.from_iterable(zip(self.shape.separators, [*shown, ""], strict=True)))
        pattern = _pattern(digest(ascii(self.shape)), words)
        return Folded(text, pattern, sum(counts.values()), None in words)


def pattern_of(text: str) -> str:
    """Selects this very message."""
    shape, words = parse(text)
    return _pattern(digest(ascii(shape)), words)


def _pattern(shape: str, words: Words) -> str:
    mask = sum(1 << position for position, word in enumerate(words) if word is None)
    return f"{shape}-{mask:x}-{digest(ascii(words))}"


def _without(words: Words, positions: Iterable[int]) -> Words:
    left = list(words)
    for position in positions:
        left[position] = None
    return tuple(left)


def _split(counts: dict[Words, int], most: int) -> Iterator[dict[Words, int]]:
    letters, choices = sum(counts.values()), []
    for position, values in _varying(counts):
        if len(values) <= min(_FEW, most):
            is_id_like = all(_is_id_like(value or "") for value in values)
            if not is_id_like or letters >= 2 * len(values):
                choices.append((is_id_like, len(values), position))
    if not choices:
        yield counts
        return
    _, branch_count, position = min(choices)
    branches: dict[str | None, dict[Words, int]] = defaultdict(dict)
    for words, count in counts.items():
        branches[words[position]][words] = count
    for branch in branches.values():
        yield from _split(branch, most // branch_count)


def _varying(rows: Iterable[Words]) -> Iterator[tuple[int, set[str | None]]]:
    columns = enumerate(map(set, zip(*rows, strict=True)))
    return ((position, values) for position, values in columns if len(values) > 1)
