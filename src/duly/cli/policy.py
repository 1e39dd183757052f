"""Commands that change how a pool scales, with no deploy."""

from enum import StrEnum
from typing import Annotated

import typer
from msgspec.structs import replace

from duly.autoscale.policies.rules import MOST_WORKERS, Override
from duly.cli.common import AppFlag, JsonFlag, open_app
from duly.cli.output import decision_line, print_json, print_table, say, warn
from duly.client.core import Core
from duly.model.errors import InvalidArguments
from duly.model.policies import Kind
from duly.model.units import positive_seconds, seconds, spell


class PolicyName(StrEnum):
    DEADLINE = "deadline"
    DEPTH = "depth"
    LATENCY = "latency"
    FIXED = "fixed"


group = typer.Typer(help="Change how pools scale, with no deploy.", no_args_is_help=True)
PolicyFlag = Annotated[PolicyName | None, typer.Option(help="How to scale.", case_sensitive=False)]
ThresholdFlag = Annotated[
    str | None,
    typer.Option(
        help="Waiting jobs to a worker for depth, a duration for latency, workers for fixed."
    ),
]
CooldownFlag = Annotated[
    str | None, typer.Option(help="The least time between two scale-ins.  [default: 60s]")
]
WhichFlag = Annotated[
    str | None, typer.Option("--queue", "-q", "--pool", help="A queue, or a shared pool.")
]


def read_threshold(kind: Kind, text: str | None) -> float:
    if kind == "latency" and text:
        return positive_seconds(text, "threshold")
    if kind == "deadline":
        raise InvalidArguments(
            "The deadline policy has no threshold: leave it out, or choose another --policy."
        )
    least, meaning = (1, "the waiting jobs to a worker") if kind == "depth" else (0, "the workers")
    if not (text and text.isdecimal() and least <= int(text[:20]) <= 10**9):
        raise InvalidArguments(f"The {kind} policy needs --threshold as a whole number: {meaning}.")
    return int(text)


@group.command("set", epilog="duly policy set --queue within_5_minutes --min 2 --max 40")
def set_policy(
    queue: WhichFlag = None,
    policy: PolicyFlag = None,
    least: Annotated[
        int | None, typer.Option("--min", min=0, max=MOST_WORKERS, help="The fewest workers.")
    ] = None,
    most: Annotated[
        int | None, typer.Option("--max", min=0, max=MOST_WORKERS, help="The most workers.")
    ] = None,
    threshold: ThresholdFlag = None,
    cooldown: CooldownFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Override a pool's policy or bounds. A running autoscaler follows at its next tick."""
    from duly.admin import pools
    from duly.autoscale.controller.journal import current_decisions

    if queue is None or all(flag is None for flag in (policy, least, most, threshold, cooldown)):
        raise InvalidArguments(
            "Give --queue, and at least one of --policy, --min, --max, --threshold and --cooldown."
        )
    core = open_app(app)
    [pool] = pools.find_pools(core, queue)

    def edit(before: Override) -> Override:
        override, current = replace(before), pools.kind_of(core, pool, before)
        # The deadline policy has no threshold, so giving one implies the depth policy.
        implied: Kind = "depth" if threshold and current == "deadline" else current
        kind = policy.value if policy else implied
        if kind != current:
            override.policy, override.threshold = kind, None
        if threshold is not None or (kind == "fixed" and kind != current):
            override.threshold = read_threshold(kind, threshold)
        if cooldown is not None:
            override.cooldown = seconds(cooldown, "cooldown")
        override.min = override.min if least is None else least
        override.max = override.max if most is None else most
        return override

    pools.edit_override(core, pool, edit)
    _show(core, queue, json)
    if pool.name not in current_decisions(core, core.metrics.now()):
        warn(f"No autoscaler is running for {pool.name}. Only an autoscaler or KEDA applies this.")


@group.command(epilog="duly policy show --queue within_5_minutes")
def show(queue: WhichFlag = None, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Show each pool's policy, bounds and latest decisions."""
    _show(open_app(app), queue, json, changes=queue is not None)


@group.command(epilog="duly policy reset --queue within_5_minutes")
def reset(queue: WhichFlag = None, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Go back to what the code says: for one pool, or for all."""
    from duly.admin import pools

    core = open_app(app)
    for pool in pools.find_pools(core, queue):
        pools.edit_override(core, pool, lambda _: Override())
    _show(core, queue, json)


def _show(core: Core, name: str | None, json: bool, changes: bool = False) -> None:
    from duly.admin import pools

    rows = [pools.policy_of(core, pool) for pool in pools.find_pools(core, name)]
    if json:
        print_json({"pools": rows})
        return
    table = [
        [
            *(row.pool, row.policy, row.min, row.max),
            "-" if row.threshold is None else f"{row.threshold:g}",
            spell(row.cooldown),
            "code" if row.overridden == Override() else "policy set",
            row.decision.reason if row.decision else "",
        ]
        for row in rows
    ]
    numeric = "min", "max", "threshold", "cooldown"
    print_table(("pool", "policy", *numeric, "from", "latest decision"), table, numeric)
    for entry in rows[0].changes if changes else ():
        say(decision_line(entry))
