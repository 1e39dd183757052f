"""One job, as the `jobs` and `dead` commands show it."""

import base64
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import msgspec

from duly.cli.output import local_time, print_json, say, warn
from duly.flow.control import progress_of
from duly.model.errors import Corrupt
from duly.model.jobs import StoredJob, trail_of
from duly.model.signature import members_of
from duly.stores.protocol import Store

T = TypeVar("T")
TABLE_ROWS = 50


def summary(job: StoredJob) -> dict[str, Any]:
    trail = trail_of(job)
    return {
        "id": job.id,
        "job": job.name,
        "queue": job.queue,
        "state": job.state,
        "error": trail.error,
        "attempts": trail.attempts,
        "crashes": trail.crashes,
        "enqueued": job.enqueued,
        "due": job.due,
        "since": job.at,
    }


def listed(jobs: Iterable[StoredJob], limit: int | None, json: bool) -> list[dict[str, Any]]:
    return first(map(summary, jobs), limit, json)


def first(rows: Iterator[T], limit: int | None, json: bool) -> list[T]:
    """A program gets them all, and a person a screenful, unless either asks for a number."""
    shown = list(islice(rows, limit or (None if json else TABLE_ROWS)))
    if next(rows, None):
        warn(f"these are the first {len(shown):,}; raise --limit to see more.")
    return shown


def show(store: Store, job: StoredJob, json: bool) -> None:
    trail = trail_of(job)
    record: dict[str, Any] = summary(job) | {
        "priority": job.priority,
        "worker": job.owner or None,
        "blocked_in": job.lane or None,
        "progress": progress_of(store, job.id),
        "cancelled": trail.cancel.reason if trail.cancel else None,
        "result": trail.result and msgspec.Raw(trail.result),
        **_arguments(job.payload),
        "traceback": trail.failures[-1].traceback if trail.failures else None,
        "history": [msgspec.structs.asdict(failure) for failure in trail.failures],
    }
    if json:
        print_json(record)
        return
    for key, value in record.items():
        if value is not None and key not in ("traceback", "history", "payload_base64"):
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            say(f"{key:11}{local_time(value) if key in ('enqueued', 'due', 'since') else text}")
    for failure in trail.failures:
        say(f"\n{local_time(failure.at)}  attempt {failure.attempt} on {failure.worker}")
        say(failure.traceback.rstrip() or failure.error)


def _arguments(payload: bytes) -> dict[str, object]:
    try:
        payload.decode()
        return {"arguments": members_of(payload)}
    except (Corrupt, UnicodeDecodeError):
        text = payload.decode(errors="backslashreplace")
        return {
            "arguments": None,
            "payload": text,
            "payload_base64": base64.b64encode(payload).decode(),
        }
