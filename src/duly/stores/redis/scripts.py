"""The Lua scripts, put together from their parts in lua/."""

import hashlib
import re
from functools import cache
from importlib.resources import files

_APPLY = "request", "common", "indexes", "changes", "receipts", "history", "apply"
_PARTS = {
    "apply": ("start", *_APPLY),
    "enqueue": ("start", "enqueue", *_APPLY),
    "exchange": ("start", "request", "common", "indexes", "outcomes", "history", "exchange"),
    "upkeep": ("start", "request", "common", "indexes", "changes", "receipts", "upkeep"),
    "reads": ("start", "request", "common", "ranks", "reads"),
    "search": ("start", "request", "common", "ranks", "pace", "terms", "search"),
    "history": ("start", "request", "common", "history", "pace", "terms", "history_commands"),
    "permissions": ("permissions",),
}


def _part(name: str) -> bytes:
    source = (files("duly.stores.redis") / "lua" / f"{name}.lua").read_bytes()
    # A script makes its functions at each call, and most need none of these.
    if name == "outcomes":
        return b"local function outcomes(...)\n%b%bend\n" % (_part("changes"), source)
    return source


@cache
def script(name: str) -> tuple[bytes, str]:
    """Its source, and the digest by which a server remembers it."""
    source = b"".join(map(_part, _PARTS[name]))
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


@cache
def commands_in_scripts() -> list[bytes]:
    source = b"".join(script(name)[0] for name in _PARTS)
    return sorted(set(re.findall(rb"\b(?:call|once)\('([A-Z]+)'", source)))
