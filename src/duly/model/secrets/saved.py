"""The secrets in what a job has been given since it began: results and signals."""

import threading
from collections.abc import Callable, Mapping, Sequence

import msgspec

from duly.model.secrets import is_secret, secrets_in, showable
from duly.model.secrets.screening import may_hold_secret
from duly.model.steps import Saved, decode_page

Learnt = Callable[[], Sequence[str]]


def known_secrets(
    payload: bytes, headers: Mapping[str, str], learnt: Learnt | None
) -> Sequence[str]:
    """Those in a job's arguments and headers, and those that its run has learnt."""
    own = secrets_in(payload, headers)
    return (*own, *learnt()) if learnt else own


def secrets_in_value(name: str, text: str) -> Sequence[str]:
    """The name of its step or signal may mark all of it as a secret, as an argument's does."""
    data = text.encode()
    found = secrets_in(data) if may_hold_secret(data) else ()
    if text and is_secret(name):
        return (*found, *secrets_in(b"{%b:%b}" % (msgspec.json.encode(name), showable(data))))
    return found


class SavedSecrets:
    """Those of one run. Each value is searched once, when there is next some text to mask."""

    def __init__(self) -> None:
        self._values: list[tuple[str, str]] = []
        self._searched = 0
        self._found: Sequence[str] = ()
        self._lock = threading.RLock()  # A signal's handler may log.

    def add(self, name: str, text: str) -> None:
        self._values.append((name, text))

    def add_saved(self, saved: Saved) -> None:
        if saved.part == "page":
            for _, text in decode_page(saved.value):
                self.add(saved.step.name, text)
        elif saved.part == "result" and saved.value:
            self.add(saved.step.name, saved.value)

    def __call__(self) -> Sequence[str]:
        with self._lock:
            new = self._values[self._searched :]
            if found := [secret for it in new for secret in secrets_in_value(*it)]:
                self._found = tuple(dict.fromkeys([*self._found, *found]))
            self._searched += len(new)  # Last, since a time-out may interrupt the search.
            return self._found
