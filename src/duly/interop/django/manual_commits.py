"""Tracks the commits of a connection whose autocommit is off, as `on_commit` can't."""

import weakref
from collections.abc import Callable
from typing import Any

from duly.runtime.logs import logger

_WRAPPED = ("commit", "rollback", "close", "set_autocommit")
_POSTGRES_FAILED = 3  # libpq's PQTRANS_INERROR.


def is_manual(connection: Any) -> bool:
    """Under `AUTOCOMMIT: False`, or after `set_autocommit(False)`."""
    if connection.connection is None:  # Not get_autocommit(), which would connect.
        return not connection.settings_dict["AUTOCOMMIT"]
    return not (connection.commit_on_exit if connection.in_atomic_block else connection.autocommit)


def has_begun(connection: Any) -> bool:
    """Whether the driver has a transaction open. If it can't tell, assume so."""
    driver = connection.connection
    if driver is None:
        return False
    if connection.vendor == "sqlite":
        return bool(driver.in_transaction)
    if connection.vendor == "postgresql":
        return bool(driver.info.transaction_status)
    return bool(getattr(driver, "server_status", 1) & 1)


def has_written(connection: Any) -> bool | None:
    """Whether its open transaction has changed anything. None if the database doesn't say."""
    if not has_begun(connection):
        return False
    if connection.vendor == "sqlite" or is_pending(connection):  # SQLite begins at the first write.
        return True
    if connection.vendor != "postgresql":
        return None
    if connection.connection.info.transaction_status == _POSTGRES_FAILED:
        return None
    with connection.cursor() as cursor:
        cursor.execute("SELECT txid_current_if_assigned() IS NOT NULL")
        return bool(cursor.fetchone()[0])


def is_pending(connection: Any) -> bool:
    """Whether it may have enqueued jobs that are neither committed nor rolled back."""
    return bool(connection.in_atomic_block or "commit" in vars(connection))


def expect_commit(connection: Any, then: Callable[[], None] | None = None) -> None:
    """Calls `then` after this transaction's commit, and logs an error if it is just abandoned."""
    if "commit" in vars(connection):
        connection.commit.then = then or connection.commit.then
        return
    abandoned = weakref.finalize(
        connection,
        logger.error,
        "Jobs or signals were dropped: they were written with autocommit off on "
        f"{connection.alias!r}, and its transaction was never committed. "
        "Call transaction.commit() after enqueueing or sending.",
    )

    def wrap(name: str) -> Callable[..., None]:
        def end(*args: object, **kwargs: object) -> None:
            getattr(type(connection), name)(connection, *args, **kwargs)
            if name == "set_autocommit" and not connection.autocommit:  # Turning it on commits.
                return
            after = connection.commit.then
            for each in _WRAPPED:
                delattr(connection, each)
            if name == "close":
                abandoned()
            abandoned.detach()
            if after and name in ("commit", "set_autocommit"):
                after()

        return end

    # Django has no signal for these, so this one connection's methods are wrapped until one runs.
    vars(connection).update({name: wrap(name) for name in _WRAPPED})
    connection.commit.then = then
