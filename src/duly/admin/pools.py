"""Reading and overriding how a pool scales."""

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from duly.admin.results import InvalidField, Result
from duly.autoscale.controller import journal
from duly.autoscale.policies.rules import Override, Rules, change_override, read_override, rules_for
from duly.client.core import Core
from duly.model.policies import Kind
from duly.model.queues import DEFAULT_MAX_WORKERS, Pool


class PoolPolicy(Struct):
    pool: str
    queues: tuple[str, ...]
    policy: Kind
    min: int
    max: int
    threshold: float | None
    cooldown: float
    overridden: Override
    decision: journal.Entry | None
    changes: list[journal.Entry]


class Bounds(Struct):
    """The operator's bounds beside the code's."""

    min: int | None
    max: int | None
    code_min: int
    code_max: int | None
    queues: tuple[str, ...]  # All that share them.


class BoundsChanged(Result):
    min: int | None
    max: int | None


def find_pools(core: Core, name: str | None) -> list[Pool]:
    """The pool that has this name or serves this queue, or with no name all of them."""
    if name is None:
        return core.catalog.pools()
    return [core.catalog.shared.get(name) or core.catalog.pool_of(name)]


def policy_of(core: Core, pool: Pool) -> PoolPolicy:
    override = read_override(core.store, pool.name)
    rules = _rules(core, pool, override)
    return PoolPolicy(
        pool=pool.name,
        queues=pool.queues,
        policy=rules.policy.kind,
        min=rules.min_workers,
        max=rules.max_workers,
        threshold=rules.policy.threshold,
        cooldown=rules.policy.cooldown,
        overridden=override,
        decision=next(iter(journal.latest(core.store, pool.name, 1, changes_only=False)), None),
        changes=journal.latest(core.store, pool.name, 10, changes_only=True),
    )


def bounds_of(core: Core, pool: Pool) -> Bounds:
    override = read_override(core.store, pool.name)
    least = _rules(core, pool, Override()).min_workers
    return Bounds(override.min, override.max, least, pool.sizing.max_workers, pool.queues)


def kind_of(core: Core, pool: Pool, override: Override) -> Kind:
    return _rules(core, pool, override).policy.kind


def edit_override(
    core: Core, pool: Pool, edit: Callable[[Override], Override]
) -> tuple[Override, Override]:
    """Returns it before and after. What `edit` leaves alone keeps any change made meanwhile."""

    def checked(before: Override) -> Override:
        after = edit(before)
        least, most = after.min or 0, _rules(core, pool, after).max_workers
        if least > most and after.min == before.min and after.max != before.max:
            problem = f"A maximum of {most} is below the minimum of {least}: lower the min too."
            raise InvalidField("max", problem)
        if least > most:
            problem = f"A minimum of {least} is above the maximum of {most}: raise the max too."
            raise InvalidField("min", problem)
        return after

    return change_override(core.store, pool.name, checked)


def set_bounds(core: Core, pool: Pool, wanted: Mapping[str, int | None]) -> BoundsChanged:
    """`wanted` has "min", "max", both or neither. None goes back to the code's."""
    before, after = edit_override(core, pool, lambda override: replace(override, **wanted))
    changes = [
        f"its {name} is now {_spelled(new)}, and was {_spelled(old)}"
        for name, old, new in (
            ("minimum", before.min, after.min),
            ("maximum", before.max, after.max),
        )
        if old != new
    ]
    message = f"Saved {_named(pool)}: {'; '.join(changes)}."
    if not changes:
        message = f"Nothing was changed in the bounds of {_named(pool)}."
    return BoundsChanged(message, after.min, after.max)


def reset_bounds(core: Core, pool: Pool) -> BoundsChanged:
    before, after = edit_override(core, pool, lambda it: replace(it, min=None, max=None))
    if before == after:
        return BoundsChanged(f"The bounds of {_named(pool)} were already the code's.", None, None)
    return BoundsChanged(f"Reset the bounds of {_named(pool)} to the code's.", None, None)


def _rules(core: Core, pool: Pool, override: Override) -> Rules:
    return rules_for(core.catalog, pool, DEFAULT_MAX_WORKERS, override)


def _named(pool: Pool) -> str:
    return f"the pool {pool.name}" + (f" ({', '.join(pool.queues)})" if pool.queues[1:] else "")


def _spelled(bound: int | None) -> str:
    return "the code's" if bound is None else f"{bound:,}"
