"""The app's alert hooks."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from duly.client.core import Core


def alert_hooks(core: Core) -> dict[str, Callable[..., Any]]:
    """By names that are the same in every process."""
    seen: Counter[str] = Counter()
    hooks = {}
    for hook in core.hooks["alert"]:
        seen[name := getattr(hook, "__name__", type(hook).__name__)] += 1
        hooks[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return hooks
