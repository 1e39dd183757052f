"""An incident and the messages about it are one write, so however many watch, each is made once."""

import logging
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from duly.api.extensions import Alert
from duly.model.ids import new_id
from duly.observe.conditions import Trouble
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Store
from duly.worker import timing
from duly.worker.logs import log

OPEN, MAIL, SENT = "alert/", "alert-mail/", "alert-sent/"
MAIL_KEPT = 86400


class Letter(Struct):
    alert: Alert
    tries: int = 0
    next_try: float = 0


def open_alerts(store: Store) -> list[Alert]:
    return [msgspec.json.decode(text, type=Alert) for text in store.all_records(OPEN).values()]


def sent_key(alert: Alert, hook: str = "") -> str:
    return f"{SENT}{alert.key} {alert.since:.3f} {hook}"


def dump(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Incidents:
    def __init__(self, store: Store, namespace: str, hooks: Sequence[str]) -> None:
        self._store = store
        self._namespace = namespace
        self._hooks = hooks
        self._calm_since: dict[str, float] = {}

    def update(self, troubles: Iterable[Trouble], now: float) -> None:
        found = {self._key(trouble): trouble for trouble in troubles}
        stored = {key.removeprefix(OPEN): v for key, v in self._store.all_records(OPEN).items()}
        self._calm_since = {k: self._calm_since.get(k, now) for k in stored if k not in found}
        for key, it in found.items():
            if it.opens and key not in stored:
                alert = Alert(
                    key, it.kind, "firing", it.severity, it.summary.strip(), it.queue, now
                )
                self._announce(Put(OPEN + key, dump(alert), expect=None), alert, now)
        for key, since in self._calm_since.items():
            if now - since >= timing.ALERT_CALM:  # So that trouble which comes and goes is one.
                alert = replace(msgspec.json.decode(stored[key], type=Alert), status="resolved")
                self._announce(Drop(OPEN + key, stored[key]), alert, now)

    def _key(self, trouble: Trouble) -> str:
        return "/".join(["duly", self._namespace, trouble.kind, trouble.queue or "store"])

    def _announce(self, change: Put | Drop, alert: Alert, now: float) -> None:
        name, letter = f"{now:015.3f} {new_id()}", dump(Letter(alert))
        mail = [Put(f"{MAIL}{hook}/{name}", letter, MAIL_KEPT) for hook in self._hooks]
        if self._store.apply([change, *mail]):
            level = logging.WARNING if alert.status == "firing" else logging.INFO
            log(level, f"alert {alert.status}", key=alert.key, summary=alert.summary)
