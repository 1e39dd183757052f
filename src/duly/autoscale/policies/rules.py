"""A pool's policy and bounds: the defaults, then the code, then what an operator has set."""

from collections.abc import Callable, Mapping

from msgspec import UNSET, Struct, UnsetType

from duly.model.changes import Drop, Put
from duly.model.keys import POOL_OVERRIDE
from duly.model.policies import Deadline, Depth, Kind, Policy
from duly.model.queues import Catalog, Pool
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse

MOST_WORKERS = 10_000
URGENT = 60  # A target shorter than this leaves no time to boot a worker.


class Rules(Struct, frozen=True):
    policy: Policy
    min_workers: int
    max_workers: int
    concurrency: int
    cost_aware: bool = True  # Whether it is worth making jobs wait to save a worker's time.
    budget: int | None = None  # The workers that the app's connection budget has room for.
    cap: int | None = None  # The most that the platform will run.


class Override(Struct, omit_defaults=True):
    """None leaves a setting to the code."""

    policy: Kind | None = None
    threshold: float | None = None
    cooldown: float | None = None
    min: int | None = None
    max: int | None = None


def rules_for(catalog: Catalog, pool: Pool, default_max: int, override: Override) -> Rules:
    sizing, within = pool.sizing, catalog.tightest(pool).within
    coded = sizing.scaling or (Depth() if within is None else Deadline())
    kind = override.policy or coded.kind
    threshold = _first(override.threshold, coded.threshold if kind == coded.kind else None)
    policy = Policy(kind, _first(override.cooldown, coded.cooldown) or 0, threshold)

    urgent = within is not None and within < URGENT
    least = int(_first(override.min, sizing.min_workers, int(urgent)) or 0)
    usual = default_most(default_max, least, policy)
    most = int(_first(override.max, sizing.max_workers, usual) or 0)
    return Rules(policy, min(least, most), most, pool.concurrency)


def default_most(usual: int, least: int, policy: Policy) -> int:
    """The default maximum rises to fit a minimum or a fixed count that was set."""
    fixed = int(policy.threshold or 0) if policy.kind == "fixed" else 0
    return max(usual, least, min(fixed, MOST_WORKERS))


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def read_override(store: RecordStore, pool: str) -> Override:
    return override_in(store.read_records([POOL_OVERRIDE + pool]), pool)


def override_in(records: Mapping[str, str], pool: str) -> Override:
    key = POOL_OVERRIDE + pool
    return parse(key, records.get(key), Override) or Override()


def write_override(
    store: RecordStore, pool: str, override: Override, expect: str | UnsetType | None = UNSET
) -> bool:
    key, text = POOL_OVERRIDE + pool, dump(override)
    return store.apply([Drop(key, expect) if text == "{}" else Put(key, text, expect=expect)])


def change_override(
    store: RecordStore, pool: str, edit: Callable[[Override], Override]
) -> tuple[Override, Override]:
    """Returns it before and after. If somebody else writes first, `edit` is applied to theirs."""
    key = POOL_OVERRIDE + pool
    while True:
        text = store.record(key)
        before = parse(key, text, Override) or Override()
        if write_override(store, pool, after := edit(before), expect=text):
            return before, after
