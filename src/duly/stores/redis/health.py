"""What a Redis server says of itself. It is all from INFO, since hosted services block CONFIG."""

import re
from contextlib import suppress

from duly.model.errors import Unavailable
from duly.stores.protocol import Vitals
from duly.stores.redis.server import Server

_STRAYS = 10
_VITALS = "used_memory", "maxmemory", "evicted_keys", "connected_clients", "maxclients"


def _info(server: Server, *section: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+):(\S*)", server.call("INFO", *section).decode()))


def warnings(server: Server) -> list[str]:
    try:
        policy = _info(server, "memory").get("maxmemory_policy", "noeviction")
    except Unavailable as error:
        return [f"Duly can't read the eviction policy. {error} Check that it is noeviction."]
    if policy == "noeviction":
        return []
    return [
        f"{server.name} has the eviction policy {policy}, so it CAN DROP JOBS when memory runs "
        "short. Set maxmemory-policy to noeviction."
    ]


def advice(server: Server) -> list[str]:
    found = []
    with suppress(Unavailable):
        info = _info(server)
        if info.get("aof_enabled") == "0":
            found.append(
                f"{server.name} has no append-only file for persistence, so a restart loses every "
                "job since its last snapshot. Set appendonly to yes."
            )
        if _expiring_keys(info) > _receipts(server) + _STRAYS:
            found.append(
                f"{server.name} looks shared with a cache: it holds other keys that expire, and "
                "they compete with jobs for memory. Give Duly a server of its own."
            )
    return found


def _expiring_keys(info: dict[str, str]) -> int:
    return sum(map(int, re.findall(r"expires=(\d+)", " ".join(info.values()))))


def _receipts(server: Server) -> int:
    """They are the only keys of Duly's that expire. On a crowded server it counts just some."""
    cursor, count = b"0", 0
    for _ in range(100):
        cursor, keys = server.call("SCAN", cursor, "MATCH", "duly:*:receipt:*", "COUNT", 1000)
        count += len(keys)
        if cursor == b"0":
            break
    return count


def vitals(server: Server) -> Vitals:
    with suppress(Unavailable):  # A user who may not ask.
        info = _info(server)
        found = Vitals(*(int(info[name]) if name in info else None for name in _VITALS))
        found.memory_limit = found.memory_limit or None
        return found
    return Vitals()
