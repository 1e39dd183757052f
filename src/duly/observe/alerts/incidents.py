"""Opens and closes incidents, and queues their alerts for delivery.

Each step is one conditional write, so it happens once however many processes watch. Each process
queues alerts only for its own hooks, since another may have none.

An incident's record is named for its kind and queue. Its alerts carry the key that it was opened
with, which also tells this app from others, so its end always matches its start.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from duly.client.extensions import Alert
from duly.model.changes import Drop, Put
from duly.model.ids import new_id
from duly.model.keys import ALERT_PENDING, ALERT_SENT, INCIDENT, INCIDENT_NOTIFIED
from duly.observe.alerts.conditions import Condition
from duly.observe.alerts.identity import Identity
from duly.runtime import logs, timing
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse


class Delivery(Struct):
    alert: Alert
    tries: int = 0
    next_try: float = 0


def open_alerts(store: RecordStore) -> list[Alert]:
    found = (parse(key, text, Alert) for key, text in store.all_records(INCIDENT).items())
    return [alert for alert in found if alert]


def sent_key(alert: Alert, hook: str = "") -> str:
    return f"{ALERT_SENT}{alert.key} {alert.since:.3f} {hook}"


class Incidents:
    def __init__(self, store: RecordStore, identity: Identity, hooks: Sequence[str]) -> None:
        # By record, the key under which a process that is gone may have raised the same incident.
        self.earlier_keys: dict[str, str] = {}
        self._identity = identity
        self._store = store
        self._hooks = hooks
        self._seen_since: dict[str, float] = {}
        self._clear_since: dict[str, float] = {}

    def update(self, active: Iterable[Condition], now: float) -> None:
        found, stored = {self.record_of(it): it for it in active}, self._under(INCIDENT)
        self._seen_since = {key: self._seen_since.get(key, now) for key in found}
        self._clear_since = {k: self._clear_since.get(k, now) for k in stored if k not in found}
        for key, it in found.items():
            if key not in stored and now - self._seen_since[key] >= it.delay:
                alert = self._alert(it, now)
                if self._store.apply([Put(INCIDENT + key, dump(alert), expect=None)]):
                    logs.warning("alert firing", key=alert.key, summary=alert.summary)
        for key, since in self._clear_since.items():
            # A condition that comes and goes is one incident.
            if now - since >= timing.ALERT_CALM and self._store.apply(
                [Drop(INCIDENT + key, stored[key])]
            ):
                ended = parse(INCIDENT + key, stored[key], Alert)
                logs.info("alert resolved", key=ended.key if ended else key)
        for hook in self._hooks:
            self._notify(hook, now)
        for key in [it for it in self.earlier_keys if it not in found and it not in stored]:
            self.earlier_keys.pop(key)

    def record_of(self, condition: Condition) -> str:
        return f"{self._identity.prefix}/{condition.kind}/{condition.queue or 'store'}"

    def key_of(self, condition: Condition) -> str:
        return self._identity.key(f"{condition.kind}/{condition.queue or 'store'}")

    def _alert(self, it: Condition, now: float) -> Alert:
        summary, app = it.masked_summary, self._identity.name
        return Alert(self.key_of(it), it.kind, "firing", it.severity, summary, it.queue, now, app)

    def _notify(self, hook: str, now: float) -> None:
        def delivery(alert: Alert) -> Put:
            app = alert.app or self._identity.name
            alert = replace(alert, app=app, summary=f"[{app}] {alert.summary}")
            return Put(
                f"{ALERT_PENDING}{hook}/{now:015.3f} {new_id()}",
                dump(Delivery(alert)),
                timing.ALERT_KEPT,
            )

        # In this order, or an incident that opened in between would seem to be over.
        mark = f"{INCIDENT_NOTIFIED}{hook}/"
        notified, still_open = self._under(mark), self._under(INCIDENT)
        for key, text in notified.items():
            if still_open.get(key) != text:
                over = []
                if alert := parse(mark + key, text, Alert):
                    keys = dict.fromkeys([alert.key, self.earlier_keys.get(key, alert.key)])
                    over = [delivery(replace(alert, key=it, status="resolved")) for it in keys]
                self._store.apply([Drop(mark + key, text), *over])
        for key, text in still_open.items():
            if key not in notified and (alert := parse(INCIDENT + key, text, Alert)):
                unchanged = Put(INCIDENT + key, text, expect=text)
                self._store.apply([unchanged, Put(mark + key, text, expect=None), delivery(alert)])

    def _under(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): v for key, v in self._store.all_records(prefix).items()}
