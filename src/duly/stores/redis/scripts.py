"""The Lua scripts, put together from their parts in lua/."""

import hashlib
import re
from functools import cache
from importlib.resources import files

_PARTS = {
    "apply": ("start", "enqueue", "common", "changes", "receipts", "history", "apply"),
    "exchange": ("start", "common", "changes", "history", "exchange"),
    "upkeep": ("start", "common", "changes", "receipts", "upkeep"),
    "reads": ("start", "common", "ranks", "reads"),
    "search": ("start", "common", "ranks", "pace", "terms", "search"),
    "history": ("start", "common", "history", "pace", "terms", "history_commands"),
    "permissions": ("permissions",),
}


@cache
def script(name: str) -> tuple[bytes, str]:
    """Its source, and the digest by which a server remembers it."""
    folder = files("duly.stores.redis") / "lua"
    source = b"".join((folder / f"{part}.lua").read_bytes() for part in _PARTS[name])
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


@cache
def commands_in_scripts() -> list[bytes]:
    source = b"".join(script(name)[0] for name in _PARTS)
    return sorted(set(re.findall(rb"\b(?:call|once)\('([A-Z]+)'", source)))
