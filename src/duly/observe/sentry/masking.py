"""Masking an event. The SDK goes only by names, and knows nothing of a job's secrets."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import sentry_sdk
from sentry_sdk.utils import current_stacktrace

from duly.model.secrets import (
    MASK,
    hides,
    masked,
    members,
    scrub,
    secrets_in_environment,
    showable,
)

Event = dict[str, Any]
IS_VERSION_2 = sentry_sdk.VERSION.startswith("2.")
# The other parts are the SDK's own, and hold nothing from the app.
_PARTS = (
    *("exception", "threads", "breadcrumbs", "message", "logentry", "fingerprint"),
    *("extra", "tags", "user", "request", "spans", "transaction"),
)
_CALLERS = ("duly.worker.", "duly.runtime.", "duly.testing.", "contextlib")
_DEEPEST = 20
_LONGEST_ARGUMENT = 8192
_SHORTEST_LOCAL = 8  # A name is weak evidence, and a short value may be an ordinary word.


def mask(event: Event, secrets: Sequence[str]) -> None:
    try:
        _attach_stack(event)
        _drop_own_frames(event)
        secrets = [*secrets, *secrets_in_environment(_secret_locals(event))]
        for part in event.keys() & _PARTS:
            event[part] = _masked(event[part], secrets)
        contexts = event.get("contexts", {})
        for name in contexts.keys() - {"trace"}:
            contexts[name] = _masked(contexts[name], secrets)
    except Exception as error:  # The SDK would send it as it is, or drop it in silence.
        for part in (*_PARTS, "contexts"):
            event.pop(part, None)
        event["threads"] = {"values": []}
        event["message"] = f"An event could not be masked: {type(error).__name__}"


def shown_arguments(payload: bytes, secrets: Sequence[str]) -> object:
    try:
        arguments = masked(json.loads(showable(payload)), secrets)
    except (ValueError, RecursionError):
        return "(they can't be read)"
    if isinstance(arguments, dict):
        return {name: _short(value) for name, value in arguments.items()}
    return _short(arguments)


def _short(value: object) -> object:
    """Sentry refuses a large event."""
    text = json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _LONGEST_ARGUMENT else f"{text[:_LONGEST_ARGUMENT]} [...]"


def _stacks(event: Event) -> Iterator[list[dict[str, Any]]]:
    for part in ("exception", "threads"):
        for value in event.get(part, {}).get("values", ()):
            yield (value.get("stacktrace") or {}).get("frames", [])


def _attach_stack(event: Event) -> None:
    """The SDK would otherwise add it, variables and all, after the event has been masked."""
    options = sentry_sdk.get_client().options
    if options["attach_stacktrace"] and not event.keys() & {"exception", "threads", "type"}:
        names = ("include_local_variables", "include_source_context") if IS_VERSION_2 else ()
        stack = current_stacktrace(**{name: options[name] for name in names})
        while str(stack["frames"][-1]["module"]).startswith("duly.observe.sentry"):
            stack["frames"].pop()
        event["threads"] = {"values": [{"stacktrace": stack, "crashed": False, "current": True}]}


def _drop_own_frames(event: Event) -> None:
    """Their variables hold the arguments without the names that show which are secret."""
    for frames in _stacks(event):
        while len(frames) > 1 and str(frames[0].get("module")).startswith(_CALLERS):
            del frames[0]
        for frame in frames:
            if str(frame.get("module")).startswith(("duly.", "contextlib")):
                frame.pop("vars", None)


def _secret_locals(event: Event) -> Iterator[str]:
    """Such as a token that the job fetched, which may be quoted under another name."""
    for frames in _stacks(event):
        for frame in frames:
            for name, value in frame.get("vars", {}).items():
                if isinstance(value, str) and value[-1:] in ("'", '"') and hides(name, value):
                    text = value.removeprefix("b")[1:-1]
                    yield from [text] if len(text) >= _SHORTEST_LOCAL else ()


def _masked(value: Any, secrets: Sequence[str], depth: int = 0) -> Any:
    """Unlike `masked`, it takes any object, which the SDK will send as its repr."""
    if value is None or isinstance(value, str | int | float | datetime):
        return masked(value, secrets)
    if depth > _DEEPEST:
        return MASK
    if isinstance(value, Mapping | list | tuple):
        shown = [
            (masked(name, secrets), MASK if hide else _masked(member, secrets, depth + 1))
            for name, member, hide in members(value)
        ]
        return dict(shown) if isinstance(value, Mapping) else [member for _, member in shown]
    try:
        return scrub(repr(value), secrets)
    except Exception:  # The app's own __repr__ failed.
        return f"<{type(value).__name__}>"
