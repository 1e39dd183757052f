"""Learning how the transactions of Django's connections end.

A `TestCase` never commits. There, the outermost block of the code under test stands for the
transaction that it would be in production.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic

from duly.client.core import CALLER_COMMITS
from duly.testing.eager import Eager
from duly.testing.transactions.transaction import Pending, Transaction


class Django:
    def __init__(self, eager: Eager, stack: ExitStack) -> None:
        self._stack = stack
        self._open: dict[Any, Transaction] = {}  # By connection.
        for owner, name, then in (
            (Atomic, "__exit__", self._left_block),
            (BaseDatabaseWrapper, "commit", partial(self._end, Transaction.commit)),
            (BaseDatabaseWrapper, "rollback", partial(self._end, Transaction.rollback)),
            (BaseDatabaseWrapper, "close", partial(self._end, Transaction.rollback)),
        ):
            watched = eager.after(_followed(getattr(owner, name), then))
            stack.enter_context(patch.object(owner, name, watched))

    def join(self, given: Any, pending: Pending) -> list[Transaction]:
        """Given no connection, it waits for each of this thread's that is in a transaction."""
        if given is None:
            joined = [it for it in connections.all(initialized_only=True) if _is_in_block(it)]
            if not joined and CALLER_COMMITS.get() and _is_manual(connections[DEFAULT_DB_ALIAS]):
                joined = [connections[DEFAULT_DB_ALIAS]]
        else:
            if not isinstance(given, BaseDatabaseWrapper):  # A proxy.
                given = given._connections[given._alias]
            joined = [given] if _is_in_block(given) or _is_manual(given) else []
        for connection in joined:
            if connection not in self._open:
                self._watch(connection)
            self._open[connection].add(pending)
        return [self._open[connection] for connection in joined]

    def _watch(self, connection: Any) -> None:
        self._open[connection] = transaction = Transaction()

        def execute(proceed: Callable[..., Any], sql: str, *rest: object) -> Any:
            transaction.follow_savepoints(sql)
            return proceed(sql, *rest)

        # First, since `execute_wrapper` takes its own off the end.
        connection.execute_wrappers.insert(0, execute)
        self._stack.callback(connection.execute_wrappers.remove, execute)

    def _end(self, how: Callable[[Transaction], None], connection: Any) -> None:
        if transaction := self._open.get(connection):
            how(transaction)

    def _left_block(self, block: Any) -> None:
        connection = connections[block.using or DEFAULT_DB_ALIAS]
        if connection.atomic_blocks and not _is_in_block(connection):
            has_failed = connection.needs_rollback  # In a block that had no savepoint.
            self._end(Transaction.rollback if has_failed else Transaction.commit, connection)


def _followed(method: Callable[..., Any], then: Callable[[Any], None]) -> Callable[..., Any]:
    @wraps(method)
    def call(owner: object, *args: object) -> Any:
        __tracebackhide__ = True
        result = method(owner, *args)
        then(owner)
        return result

    return call


def _is_in_block(connection: Any) -> bool:
    return not all(block._from_testcase for block in connection.atomic_blocks)


def _is_manual(connection: Any) -> bool:
    if connection.connection is None:
        return not connection.settings_dict["AUTOCOMMIT"]
    return not (connection.in_atomic_block or connection.autocommit)
