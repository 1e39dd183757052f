"""Masking the secrets in a job's values, and cutting large ones."""

import base64
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from duly.model.codec.tags import readable
from duly.model.errors import Corrupt
from duly.model.jobs import StoredJob, meta_of
from duly.model.secrets import MASK, hides, masked, members, scrub, secrets_in, showable
from duly.model.signature import members_of

_MORE = "…"
_DEEPEST = 20
_MOST_LEARNT = 1000
_UNREADABLE = "(It can't be read. `duly jobs show` prints its bytes.)"


class Redactor:
    """For one job. A method's `limit` is roughly how many characters of the value to keep."""

    def __init__(self, job: StoredJob, show_secrets: bool = False) -> None:
        self._job = job
        self._show_secrets = show_secrets
        self._learnt: dict[str, None] = {}
        self.masked_by_run: dict[str, str] = {}  # Texts whose secrets only the job's run knew.

    @cached_property
    def _secrets(self) -> Sequence[str]:
        return secrets_in(self._job.payload, meta_of(self._job).headers)

    def learn(self, secrets: Iterable[str]) -> None:
        """These are masked from now on, like those in the job's arguments."""
        self._learnt |= dict.fromkeys(islice(secrets, _MOST_LEARNT - len(self._learnt)))

    def named(self, name: str, data: bytes, limit: int) -> Any:
        """Like `json`, for a value that its name may mark as a secret, as an argument's does."""
        shown = self.json(data, limit)
        return (
            MASK if not self._show_secrets and shown is not None and hides(name, shown) else shown
        )

    def value(self, value: object, limit: int = 0, also: Sequence[str] = ()) -> Any:
        if value is None or self._show_secrets:
            return value
        if isinstance(value, str):
            value = self.masked_by_run.get(value, value)
        plain, secrets = msgspec.to_builtins(value), [*self._secrets, *self._learnt, *also]
        return _Truncator(secrets, limit).value(plain) if limit else masked(plain, secrets)

    def json(self, data: bytes, limit: int = 0) -> Any:
        """Without a limit, JSON that has no secret is kept as stored, so no number is rounded."""
        also = () if data is self._job.payload else secrets_in(data)
        data = readable(data) if self._show_secrets else showable(data)
        try:
            value = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return _UNREADABLE if limit else self.value(data.decode(errors="backslashreplace"))
        shown = self.value(value, limit, also)
        return msgspec.Raw(data) if not limit and shown == value else shown

    def arguments(self, limit: int) -> dict[str, Any]:
        """The fields of `JobDetails` that come from the payload."""
        payload = self._job.payload
        try:
            if not limit:
                payload.decode()
                members_of(payload)
        except (Corrupt, UnicodeDecodeError):
            shown = self.value(text := payload.decode(errors="backslashreplace"))
            encoded = base64.b64encode(payload).decode() if shown == text else None
            return {"arguments": None, "payload": shown, "payload_base64": encoded}
        return {"arguments": self.json(payload, limit)}


class _Truncator:
    """Masks as it goes, so that the part of a large value that is dropped costs nothing."""

    def __init__(self, secrets: Sequence[str], limit: int) -> None:
        self._secrets = secrets
        self._left = limit

    def value(self, value: Any, depth: int = 0) -> Any:
        self._left -= 4
        if isinstance(value, str):
            return self._text(value)
        if not isinstance(value, dict | list):
            return masked(value, self._secrets)
        if depth > _DEEPEST:
            return _MORE
        shown: list[tuple[str, Any]] = []
        for name, member, hide in islice(members(value), 200):
            # The first 20 arguments always show, so that a large one can't crowd out an id.
            if self._left <= 0 and (depth or len(shown) >= 20):
                break
            shown.append((self._text(name or ""), MASK if hide else self.value(member, depth + 1)))
        shown += [(_MORE, _MORE)] if len(shown) < len(value) else []
        return dict(shown) if isinstance(value, dict) else [member for _, member in shown]

    def _text(self, text: str) -> str:
        limit = max(self._left, 40)
        text = scrub(text, self._secrets)  # Before the cut, which could drop what marks a secret.
        self._left -= min(len(text), limit)
        return text[:limit] + _MORE if len(text) > limit else text
