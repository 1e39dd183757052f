"""The alerts that are open, as things stand now.

An incident's record keeps the words that it was opened with, and only a watcher closes it. So
each is checked against its condition here, and takes its summary from that.
"""

from msgspec import Struct
from msgspec.structs import replace

from duly.admin.blocked.queues import Blockages
from duly.admin.overview import queue_overviews
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.model.keys import ALERT_LAST_DEAD, ALERT_PROBE
from duly.observe.alerts import conditions
from duly.observe.alerts.incidents import open_alerts
from duly.stores.protocol import Stats
from duly.stores.records import parse


class CurrentAlerts(Struct):
    alerts: list[Alert]  # The critical ones first, and then the oldest.
    unwatched_alerts: list[Alert]  # Still true, but no process will send their end.
    watched: bool  # Some process is looking for trouble.


def current_alerts(core: Core, stats: Stats | None = None) -> CurrentAlerts:
    probe = core.store.record(ALERT_PROBE)
    about_store = parse(ALERT_PROBE, probe or None, list[Alert]) or []
    stored = open_alerts(core.store) + about_store
    found = _still_true(core, stats or core.metrics.stats(), stored) if stored else []
    found.sort(key=lambda alert: (alert.severity != "critical", alert.since))
    if probe is None:
        return CurrentAlerts([], found, watched=False)
    return CurrentAlerts(found, [], watched=True)


def _still_true(core: Core, stats: Stats, stored: list[Alert]) -> list[Alert]:
    store, blockages, queues = core.store, Blockages(core), {alert.queue for alert in stored}
    seen = store.all_records(ALERT_LAST_DEAD)
    active = list(conditions.of_server(store.server_metrics())) if None in queues else []
    for it in queue_overviews(core, stats):
        if it.queue.name in queues:
            active += conditions.of_queue(store, it, stats.now)
            active += conditions.of_dead(store, it, stats.now, seen)[0]
            active += conditions.of_blocked(it, blockages)
    summaries = {(each.kind, each.queue): each.masked_summary for each in active}
    # A late queue keeps its at_risk incident, but is no longer "about to be late".
    late = {alert.queue for alert in stored if ("late", alert.queue) in summaries}
    return [
        replace(alert, summary=summary)
        for alert in stored
        if (summary := summaries.get((alert.kind, alert.queue)))
        and not (alert.kind == "at_risk" and alert.queue in late)
    ]
