"""Why a call failed, whether a retry could work, and what the reader should do."""

import re
from functools import partial

import redis
from redis import exceptions

from duly.stores import server
from duly.stores.backoff import CallError
from duly.stores.tls import certificate_problem

GRANT = "Give the user the ACL rule in Duly's docs/redis.md."
IS_REPLICA = "It is a replica: wait out the failover, or name the primary."
DISK = "Free some space on its disk, or fix what its log reports."

# Older drivers leave these codes at the start of a plain error. Newer ones swap them for a class.
_CODES: dict[type, str] = {
    exceptions.MovedError: "MOVED",
    exceptions.AskError: "ASK",
    exceptions.TryAgainError: "TRYAGAIN",
    exceptions.ClusterDownError: "CLUSTERDOWN",
    exceptions.MasterDownError: "MASTERDOWN",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.ReadOnlyError: "READONLY",
}
_TRANSIENT = {
    "NOREPLICAS": "Bring back as many replicas as its min-replicas-to-write.",
    "CLUSTERDOWN": "Check the cluster with `redis-cli --cluster check`.",
    "MOVED": "Another node of its cluster holds this namespace. "
    "If that lasts, check that the user may run INFO and CLUSTER SLOTS.",
    "BUSY": "Wait for that script to end.",
}


def unreachable(reason: str, *, tls: bool) -> CallError:
    problem = str(server.unreachable(reason))
    # A client sees no more than this if only one end speaks TLS, or if it lacks a certificate.
    if re.search(r"(?i)reset|closed|pipe|EOF|SSL|timeout|timed out", reason):
        problem += (
            " If it is, check that the port speaks TLS and whether it wants a client certificate."
            if tls
            else " A port that speaks TLS needs rediss://."
        )
    return CallError(problem, transient=True)


def is_from_primary(error: redis.RedisError) -> bool:
    """Whether the right server gave this error, so that reconnecting would only add load."""
    return _has_code(error, "OOM", "MISCONF", "ASK", "TRYAGAIN")


def has_made_room(reply: object) -> bool:
    """Whether a full server has dropped some history for a call, which it may now take."""
    return isinstance(reply, redis.ResponseError) and "history has made room" in str(reply)


def may_have_acted(error: redis.RedisError) -> bool:
    """A server that answers with an error has not acted, unless a script failed halfway."""
    if not isinstance(error, redis.ResponseError):
        return not isinstance(error, exceptions.BusyLoadingError)
    # These refuse a script's first write, which changes nothing.
    at_once = _has_code(error, "OOM", "READONLY", "MISCONF", "NOREPLICAS", "MASTERDOWN")
    return "user_script" in str(error) and not at_once


def _has_code(error: redis.RedisError, *codes: str) -> bool:
    # Redis 6 puts the code of an error inside a script in the middle of its own message.
    pattern = rf"(^|\s-)({'|'.join(codes)}) "
    return _CODES.get(type(error)) in codes or bool(re.search(pattern, _reason(error)))


def _reason(error: redis.RedisError) -> str:
    # An unknown command is echoed with its arguments, which may be a password or a job's.
    return re.split(r" script: |, with args beginning", str(error))[0].rstrip(". ")


def diagnose(error: redis.RedisError, *, tls: bool, sentinel: bool = False) -> CallError:
    reason = _reason(error)
    refused = partial(server.refused, reason)
    if certificate := certificate_problem(error):
        return CallError(certificate)
    if isinstance(error, redis.AuthenticationError) or reason.startswith("AUTH "):
        names = "sentinel_username and sentinel_password" if sentinel else "user and password"
        return refused(f"Check the URL's {names}.")
    if isinstance(error, exceptions.NoPermissionError) or re.search(
        "ACL failure|user executing the script", reason
    ):
        return refused(GRANT)
    if _has_code(error, "OOM"):
        return refused("It is full: raise its maxmemory, or let workers drain it.")
    if isinstance(error, exceptions.BusyLoadingError):
        return refused("Wait for it to finish starting.", transient=True)
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return unreachable(reason, tls=tls)
    if _has_code(error, "READONLY", "MASTERDOWN", "UNBLOCKED") or "used with replica" in reason:
        return refused(IS_REPLICA, transient=True)
    if _has_code(error, "MISCONF"):
        return CallError(f"refuses writes, since it failed to write to its disk (MISCONF). {DISK}")
    for code, advice in _TRANSIENT.items():
        if _has_code(error, code):
            return refused(advice, transient=True)
    # ASK is not followed: while a slot moves, neither node has all the keys that a script needs.
    if _has_code(error, "ASK", "TRYAGAIN"):
        return CallError(
            "is moving this namespace's slot to another node. "
            "If that has stalled, finish it with `redis-cli --cluster fix`.",
            transient=True,
        )
    if re.match("unknown command .SENTINEL", reason):
        return refused("It is no sentinel: list the sentinels in the URL, not the servers.")
    if re.match("unknown command .EVAL", reason):
        return refused("If it is a sentinel, start the URL with redis+sentinel.")
    if "No such master" in reason:
        return refused("Check the service's name in the URL.")
    if "SELECT is not allowed" in reason or "DB index" in reason:
        return refused("End the URL with /0.")
    return refused("Check the server's log.")
