"""What the driver's errors mean, and what to do about each."""

import re

from pymongo.errors import OperationFailure, PyMongoError

from duly.model.errors import Error
from duly.stores.backoff import CallError
from duly.stores.server import refused, unreachable

TOO_LARGE = "Enqueue fewer large jobs at once, or raise its cacheSizeGB."
_MAKE_A_REPLICA_SET = (
    "One node is enough: start mongod with `--replSet rs0`, "
    "and run `rs.initiate()` once in mongosh."
)
_NO_TRANSACTIONS = 20
# A write conflict, a duplicate key or a lock time-out: a retry may succeed.
_CONTENDED = {112, 11000, 24}
# The server is stopping or stepping down, or it has ended this session's work.
_INTERRUPTED = {43, 91, 175, 189, 237, 262, 10107, 11600, 11601, 11602, 13435, 13436}
_ADVICE = {
    **dict.fromkeys((18, 8000), "Check the URL's user, password and authSource."),
    13: "Give the URL a user with the readWrite role on its database.",
    388: TOO_LARGE,
    14031: "Free some disk space.",
}
_DRIVER_DETAILS = re.compile(r" ?\(configured timeouts[^)]*\)|, (Timeout|full error): .*", re.S)


def standalone(server: str) -> Error:
    return Error(
        f"{server} is a standalone server, and Duly needs a replica set's transactions. "
        + _MAKE_A_REPLICA_SET
    )


def is_contention(error: PyMongoError) -> bool:
    return _cause(error)[0] in _CONTENDED


def explain(error: PyMongoError, server: str, committing: bool) -> CallError:
    code, reason = _cause(error)
    transient = error.has_error_label("TransientTransactionError")
    if code == _NO_TRANSACTIONS:
        raise standalone(server) from None
    if code in _CONTENDED:
        failure = refused("a write conflict", "Another transaction has the same documents.", True)
        failure.selective = True
    elif "CERTIFICATE_VERIFY_FAILED" in reason:
        advice = (
            "Use a name that its certificate lists, or add tlsAllowInvalidHostnames=true."
            if "mismatch" in reason
            else "Give its authority's certificate as tlsCAFile in the URL."
        )
        failure = refused(reason, advice)
    elif "RSGhost" in str(error) or "No replica set members" in reason:
        advice = f"Check replicaSet in the URL, or make it a replica set. {_MAKE_A_REPLICA_SET}"
        failure = refused("it is not a member of the replica set", advice, True)
    elif code in _ADVICE:
        failure = refused(reason, _ADVICE[code])
    elif code is None or code in _INTERRUPTED or transient or error.timeout:
        failure = unreachable(reason)
    else:
        failure = refused(reason, "Check the server's log.")
    failure.uncertain = committing and not transient
    return failure


def _cause(error: PyMongoError) -> tuple[int | None, str]:
    if not isinstance(error, OperationFailure):
        return None, _DRIVER_DETAILS.sub("", str(error))
    # The whole text of a write's error, or of a refusal, would quote jobs' arguments.
    details = error.details or {}
    cause = next(iter(details.get("writeErrors", ())), details)
    reason = str(cause.get("errmsg", "no reason given")).partition(" to execute command")[0]
    return cause.get("code", error.code), reason
