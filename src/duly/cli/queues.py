"""Commands about queues."""

import sys
import time
from typing import Annotated

import typer
from msgspec.structs import asdict

from duly.admin.queues import DEADLOCK, QueueStatus, set_paused
from duly.admin.queues import explained_status as read_status
from duly.cli.common import AppFlag, JsonFlag, QueueArgument, open_app
from duly.cli.foreign import CeleryFlag, PoolFlag, SidekiqFlag, WithinFlag, open_subject
from duly.cli.output import local_time, print_json, print_result, print_table, say, warn
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.model.errors import Unavailable
from duly.model.units import spell
from duly.runtime import timing
from duly.runtime.signals import stop_event

_COUNTS = ("ready", "running", "scheduled", "blocked", "dead", "workers")
_BLOCKAGES_SHOWN = 8
_ESTIMATED = (
    "Some waiting jobs carry no time, so their latency is estimated from how they drain, and is "
    "too low if they don't."
)
_UNWATCHED = "Alerts are not watched. `duly web`, `duly run` and `duly autoscale` each watch them."
_MAKE_EXACT = " docs/celery.md has the one line that makes it exact."


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it every second.")] = False,
    app: AppFlag = None,
    sidekiq: SidekiqFlag = None,
    celery: CeleryFlag = None,
    within: WithinFlag = None,
    pools: PoolFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show each queue's latency, jobs and workers."""
    core = open_subject(app, sidekiq, celery, within, pools, None, None, lasting=False).core
    if watch:
        _watch(core, json)
        return
    queues = read_status(core) if core.system.has_jobs else _sample(core, celery is not None)
    _show(core, queues, json)
    for queue in queues:
        if queue.trouble:
            warn(f"The jobs on the broker of {queue.name} are not counted. {queue.trouble}")
        if queue.deadlocked:
            warn(f"{queue.name} is stuck. {DEADLOCK}")
        if queue.expiring:
            warn(f"{queue.name} is losing jobs, or about to. {queue.expiring}")


def _sample(core: Core, is_celery: bool) -> list[QueueStatus]:
    """The status of another system's queues, whose latency may take two readings to estimate."""
    if not (queues := read_status(core)):
        warn(f"{core.system.name} has no queues here. Check the URL and its database number.")
    elif any(queue.estimated for queue in queues):
        time.sleep(2 * timing.HEARTBEAT)
        queues = read_status(core)
        warn(_ESTIMATED + _MAKE_EXACT * is_celery)
    return queues


def _watch(core: Core, json: bool) -> None:
    stop = stop_event()
    while not stop.is_set():
        try:
            queues = read_status(core)
            if not json:
                print("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n", end="")
                say(local_time(time.time()))
            _show(core, queues, json, one_line=True)
        except Unavailable as error:
            warn(str(error))
        stop.wait(1)


def _show(core: Core, queues: list[QueueStatus], json: bool, one_line: bool = False) -> None:
    from duly.observe.alerts.current import current_alerts

    current = current_alerts(core)
    if json:
        print_json({"queues": queues} | asdict(current), one_line)
        return
    rows = [
        [
            queue.name,
            "-" if queue.within is None else spell(queue.within),
            "~" * queue.estimated + spell(queue.latency),
            *(getattr(queue, count) for count in _COUNTS),
            _remarks(queue),
        ]
        for queue in queues
    ]
    numeric = ("within", "latency", *_COUNTS)
    print_table(("queue", *numeric, ""), rows, numeric)
    _print_causes(core, queues, current.alerts + current.unwatched_alerts)
    for alert in current.alerts:
        say(f"Open alert, {alert.severity}: {alert.summary}")
    for alert in current.unwatched_alerts:
        say(f"No process is watching this alert any more: {alert.summary}")
    # Another system's watcher may keep its records in a temporary store, which can't be seen here.
    if core.system.has_jobs and not current.watched:
        say(_UNWATCHED)


def _print_causes(core: Core, queues: list[QueueStatus], alerts: list[Alert]) -> None:
    """Leaves out those that an alert gives."""
    from duly.admin.overview import queue_overviews, why_late
    from duly.autoscale.controller.journal import current_decisions

    in_alerts = {(it.kind, it.queue) for it in alerts}
    late = {it.name for it in queues if it.is_late() and ("late", it.name) not in in_alerts}
    if late and core.system.has_jobs:
        for each in queue_overviews(core, core.metrics.stats()):
            if each.queue.name in late and each.queue.is_late() and not each.queue.crash:
                say(why_late(each))
    for queue in queues:
        for it in queue.blocked_by[:_BLOCKAGES_SHOWN]:
            say(f"{queue.name}: {it} {it.fix}".rstrip())
        if more := len(queue.blocked_by[_BLOCKAGES_SHOWN:]):
            say(f"{queue.name}: `duly status --json` has {more:,} more of these.")
    for queue in queues:
        if queue.failed_flow and ("failed_flow", queue.name) not in in_alerts:
            say(f"{queue.name}: {queue.failed_flow}")
    for error in dict.fromkeys(queue.crash for queue in queues if queue.crash):
        names = ", ".join(queue.name for queue in queues if queue.crash == error)
        say(f"The workers of {names} are crashing. {error}")
    for pool, decision in current_decisions(core, core.metrics.now()).items():
        if decision.trouble:
            say(f"The pool {pool} can't be scaled. {decision.trouble}")
        elif decision.limit:
            say(f"The pool {pool} is at the platform's limit. {decision.limit}")


def _remarks(queue: QueueStatus) -> str:
    remarks = {
        "held by a drill" if queue.drill else "paused": queue.paused,
        "late": queue.is_late(),
        "no workers": queue.ready and not queue.workers,
        "parked jobs": any(it.reason == "parked" for it in queue.blocked_by),
        "held workflows": any(it.reason == "held_flow" for it in queue.blocked_by),
        "overdue waits": any(it.reason == "overdue_wait" for it in queue.blocked_by),
        "a workflow failed": queue.failed_flow,
        "workers crashing": queue.crash,
        f"retries held for {' and '.join(queue.held)}": queue.held,
        "broker unavailable": queue.trouble,
        "deadlocked": queue.deadlocked,
        "jobs expiring on its broker": queue.expiring,
        "latency is an estimate": queue.estimated,
        "not in the code": not queue.declared,
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def pause(queue: QueueArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Hold a queue: it still accepts jobs, and starts none."""
    print_result(set_paused(open_app(app), queue, True), json)


def resume(queue: QueueArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Let a paused queue start jobs again."""
    print_result(set_paused(open_app(app), queue, False), json)
