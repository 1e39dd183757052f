"""Most lanes have a limit of one to themselves, as every group has. Those need no admission."""

from collections import Counter
from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

from duly.features.limits import permits
from duly.features.limits.lanes import DeclaredLimits
from duly.stores.protocol import JobStore


class Shortcut(NamedTuple):
    released: bool
    others: dict[str, float]  # The lanes that it could not settle, with their lags.


def take_shortcut(
    store: JobStore, declared: DeclaredLimits, lags: Mapping[str, float], now: float
) -> Shortcut:
    """If such a lane's permit is free it gets it. If its own job has it, that will pass it on."""
    lanes = [*filter(None, map(declared.needs, lags))]
    users = Counter([prefix for needs in lanes for prefix in needs.limits])
    alone = [
        (needs, [permits.key_of(prefix, 0) for prefix in needs.limits])
        for needs in lanes
        if needs.is_simple and all(it.count == users[at] == 1 for at, it in needs.limits.items())
    ]
    taken = store.read_records([keys[0] for _, keys in alone]) if alone else {}
    ticket, admits, others = permits.new_ticket(), [], dict(lags)
    for needs, keys in alone:
        if (holder := taken.get(keys[0])) is None:
            admits.append(permits.admit_unread(needs, keys, ticket, lags[needs.lane], now))
        elif permits.went_to(needs.lane, holder):
            del others[needs.lane]
    applied = store.apply_each([[admit] for admit in admits]) if admits else []
    for admit in compress(admits, applied):
        del others[admit.lane]
    return Shortcut(any(applied), others)
