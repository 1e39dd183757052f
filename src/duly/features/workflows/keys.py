"""A workflow's key: a record that must be absent when it starts, and that names the first flow."""

import hashlib
import time
from collections.abc import Sequence

import msgspec

from duly.model.changes import Put
from duly.model.jobs import Step
from duly.model.keys import WORKFLOW_KEY
from duly.model.signature import digest

_SHORTEST = 86400


def shape_of(names: Sequence[str], steps: Sequence[Step]) -> str:
    """Equal for two workflows that have the same jobs in the same places."""
    places = msgspec.json.encode([names, [(step.parents, step.always) for step in steps]])
    return hashlib.blake2b(places, digest_size=8).hexdigest()


def key_record(flow_id: str, name: str, key: str, shape: str, keep: float) -> Put:
    """In the form of an idempotency key, so that it follows a move to another store."""
    ttl = max(keep, _SHORTEST)
    value = f"{flow_id} {shape} {time.time() + ttl:.0f}"
    return Put(WORKFLOW_KEY + digest({"": (name, key)}, None), value, ttl, expect=None)


def key_in(records: Sequence[Put]) -> Put | None:
    """If another flow has the key, storing the records sets this one's value to that flow's."""
    return records[0] if records and records[0].key.startswith(WORKFLOW_KEY) else None


def flow_and_shape(value: str) -> tuple[str, str]:
    flow_id, _, rest = value.partition(" ")
    return flow_id, rest.partition(" ")[0]
