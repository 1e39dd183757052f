"""The arguments of the job that an event is about."""

from typing import Any

import msgspec

from duly.model.codec import tags
from duly.model.definition import Definition
from duly.model.errors import Corrupt
from duly.model.secrets import MASK
from duly.model.secrets.saved import Learnt
from duly.model.signature import members_of
from duly.runtime import logs


class StoredArguments:
    """They are decoded at first use, since a codec may query a database."""

    learnt: Learnt | None = None  # By the run that the event ends. A hook may quote its exception.

    def __init__(self, job: Definition | None, payload: bytes) -> None:
        self.payload = payload
        self._job = job
        self._values: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return "<arguments>"

    @property
    def may_block(self) -> bool:
        return self._values is None and tags.has_codec(self.payload)

    def load(self) -> dict[str, Any]:
        """Call it before an async hook runs, or a codec's `decode` would block the loop."""
        if self._values is None:  # Python 3.11's cached_property has one lock for all instances.
            self._values = self._decode_all()
        return self._values

    def _decode_all(self) -> dict[str, Any]:
        """One that can't be decoded is given as plain data, so that a hook can still use it."""
        try:
            members = members_of(self.payload)
            tagged = msgspec.json.decode(members.pop(tags.TAGGED, b"[]"), type=set[str])
            found = {name: self._decode(name, it, name in tagged) for name, it in members.items()}
        except (Corrupt, ValueError, LookupError, TypeError, RecursionError):
            logs.warning("a hook gets no arguments: the stored ones are damaged")
            return {}
        if not self._job:
            return found
        values = self._job.signature.defaults() | found
        return {it: values[it] for it in self._job.signature.parameters if it in values} | values

    def _decode(self, name: str, data: msgspec.Raw, is_tagged: bool) -> Any:
        if (job := self._job) and name in job.signature.parameters:
            try:
                codec = job.signature.codec_of(name)
                return codec.decode(tags.PREFIX + bytes(data) if is_tagged else data)
            except Exception as error:  # An app's own `decode` may raise anything.
                message = "a hook gets an argument as plain data: it can't be decoded"
                logs.warning(message, job=job.name, argument=name, error=type(error).__name__)
        plain = msgspec.json.decode(data)
        return tags.untag(plain, lambda _: MASK) if is_tagged else plain
