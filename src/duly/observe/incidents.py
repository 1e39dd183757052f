"""Opening and closing incidents, and writing to hooks about them.

Each step is one conditional write, so it happens once however many processes watch. Each process
writes only to its own hooks, since another may have none.
"""

import logging
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from duly.api.extensions import Alert
from duly.flow.records import dump, parse
from duly.model.ids import new_id
from duly.observe.conditions import Trouble
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Store
from duly.worker import timing
from duly.worker.logs import log

OPEN, TOLD, MAIL, SENT = "alert/", "alert-told/", "alert-mail/", "alert-sent/"
MAIL_KEPT = 86400


class Letter(Struct):
    alert: Alert
    tries: int = 0
    next_try: float = 0


def open_alerts(store: Store) -> list[Alert]:
    found = (parse(key, text, Alert) for key, text in store.all_records(OPEN).items())
    return [alert for alert in found if alert]


def sent_key(alert: Alert, hook: str = "") -> str:
    return f"{SENT}{alert.key} {alert.since:.3f} {hook}"


class Incidents:
    def __init__(self, store: Store, namespace: str, hooks: Sequence[str]) -> None:
        self._store = store
        self._namespace = namespace
        self._hooks = hooks
        self._seen_since: dict[str, float] = {}
        self._calm_since: dict[str, float] = {}

    def update(self, troubles: Iterable[Trouble], now: float) -> None:
        found, stored = {self._key(trouble): trouble for trouble in troubles}, self._under(OPEN)
        self._seen_since = {key: self._seen_since.get(key, now) for key in found}
        self._calm_since = {k: self._calm_since.get(k, now) for k in stored if k not in found}
        for key, it in found.items():
            if key not in stored and now - self._seen_since[key] >= it.patience:
                alert = Alert(
                    key, it.kind, "firing", it.severity, it.summary.strip(), it.queue, now
                )
                if self._store.apply([Put(OPEN + key, dump(alert), expect=None)]):
                    log(logging.WARNING, "alert firing", key=key, summary=alert.summary)
        for key, since in self._calm_since.items():
            # Trouble that comes and goes is one incident.
            if now - since >= timing.ALERT_CALM and self._store.apply(
                [Drop(OPEN + key, stored[key])]
            ):
                log(logging.INFO, "alert resolved", key=key)
        for hook in self._hooks:
            self._write_to(hook, now)

    def _write_to(self, hook: str, now: float) -> None:
        def letter(alert: Alert) -> Put:
            return Put(f"{MAIL}{hook}/{now:015.3f} {new_id()}", dump(Letter(alert)), MAIL_KEPT)

        # In this order, or an incident that opened in between would seem to be over.
        told, still_open = self._under(mark := f"{TOLD}{hook}/"), self._under(OPEN)
        for key, text in told.items():
            if still_open.get(key) != text:
                alert = parse(mark + key, text, Alert)
                over = [letter(replace(alert, status="resolved"))] if alert else []
                self._store.apply([Drop(mark + key, text), *over])
        for key, text in still_open.items():
            if key not in told and (alert := parse(OPEN + key, text, Alert)):
                unchanged = Put(OPEN + key, text, expect=text)
                self._store.apply([unchanged, Put(mark + key, text, expect=None), letter(alert)])

    def _under(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): v for key, v in self._store.all_records(prefix).items()}

    def _key(self, trouble: Trouble) -> str:
        return "/".join(["duly", self._namespace, trouble.kind, trouble.queue or "store"])
