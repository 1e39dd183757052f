"""Which row of the history each entry goes in.

A row for each entry would cost a busy worker too much, so entries that are written together share
rows. A row's key is a prefix of all its ids, and one that few other ids have:

- the whole id, if it has only one;
- its stem, which is all but the last two letters, and which jobs that are enqueued together share;
- its moment, which is the 32 ms in which it was made, for jobs that were enqueued one by one.

So a job's entries are under one of three keys.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from duly.model.changes import Append, Group
from duly.model.ids import made_at

ROW_BYTES = 3950  # Two such rows fit in a page, and PostgreSQL would compress a larger one.
_STEM, _MOMENT, _MILLISECOND = slice(-2), slice(8), slice(9)
_YEAR = 365 * 86400

_Line = tuple[int, str, bytes]  # The position of its group, its id, and the entry.


def keys_of(job_id: str) -> set[str]:
    return {job_id, job_id[_STEM], job_id[_MOMENT]}


def history_rows(groups: Sequence[Group]) -> Iterator[tuple[str, Sequence[int], bytes]]:
    """The rows for what these groups append: a key, the group of each line, and the lines."""
    for key, appends in _by_key(groups).items():
        places, _, entries = zip(*appends, strict=True)
        most = ROW_BYTES // (max(map(len, entries)) + 1) or 1
        for start in range(0, len(entries), most):
            yield key, places[start : start + most], b"\n".join(entries[start : start + most])


def _by_key(groups: Sequence[Group]) -> dict[str, list[_Line]]:
    by_stem: dict[str, list[_Line]] = defaultdict(list)
    for place, group in enumerate(groups):
        for change in group:
            if type(change) is Append:
                by_stem[change.id[_STEM]].append((place, change.id, change.entry))
    by_key = {stem: lines for stem, lines in by_stem.items() if len(lines) > 1}
    by_moment: dict[str, list[_Line]] = defaultdict(list)
    for line, *others in by_stem.values():
        if not others:
            by_moment[line[1][_MOMENT]].append(line)
    for moment, lines in by_moment.items():
        if _were_made_one_by_one([job_id for _, job_id, _ in lines]):
            by_key.setdefault(moment, []).extend(lines)
        else:
            for line in lines:
                by_key.setdefault(line[1], []).append(line)
    return by_key


def _were_made_one_by_one(ids: Sequence[str]) -> bool:
    """If not, any number of ids may begin as these do: a bulk enqueue's, or another system's."""
    return len({it[_MILLISECOND] for it in ids}) > 1 and abs(made_at(ids[0]) - time.time()) < _YEAR
