"""Learning how the transaction of a SQLAlchemy session or connection ends."""

from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

from sqlalchemy import event
from sqlalchemy.engine import Transaction as CoreTransaction
from sqlalchemy.engine.util import TransactionalContext
from sqlalchemy.orm import Session, SessionTransaction

from duly.testing.eager import Eager
from duly.testing.transactions.transaction import Pending, Transaction


class SqlAlchemy:
    """A session's commit counts even where a test's own transaction keeps it from the database."""

    def __init__(self, eager: Eager, stack: ExitStack) -> None:
        self._eager = eager
        self._stack = stack
        self._open: dict[object, Transaction] = {}  # By SQLAlchemy's outermost transaction.
        # Its events come too early: before the commit, or while a job could not use the session.
        for kind in CoreTransaction, SessionTransaction:
            stack.enter_context(patch.object(kind, "commit", self._committing(kind.commit)))
        leave = eager.after(TransactionalContext.__exit__, self._catch_up)
        stack.enter_context(patch.object(TransactionalContext, "__exit__", leave))

    def join(self, holder: Any, pending: Pending) -> list[Transaction]:
        connection = holder.connection() if isinstance(holder, Session) else holder
        if connection._is_autocommit_isolation():
            return []
        if (root := holder.get_transaction() or holder.begin()) not in self._open:
            self._open[root] = transaction = Transaction()

            def before_statement(_: object, cursor: object, sql: str, *rest: object) -> None:
                transaction.follow_savepoints(sql)

            for name, listener in (
                ("before_cursor_execute", before_statement),
                ("rollback", lambda _: transaction.rollback()),
            ):
                event.listen(connection, name, listener)
                self._stack.callback(event.remove, connection, name, listener)
        self._open[root].add(pending)
        return [self._open[root]]

    def _committing(self, commit: Any) -> Any:
        @wraps(commit)
        def call(root: object, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            commit(root, *args, **kwargs)
            if transaction := self._open.pop(root, None):
                transaction.commit()

        return self._eager.after(call, self._catch_up)

    def _catch_up(self) -> None:
        __tracebackhide__ = True
        if self._eager.is_behind() and _is_awaited():
            from sqlalchemy.util import await_only

            await_only(self._eager.acatch_up())
        else:
            self._eager.catch_up()


def _is_awaited() -> bool:
    """SQLAlchemy's async classes run the plain ones in a greenlet, from which they can await."""
    from sqlalchemy.util.concurrency import in_greenlet

    try:
        return in_greenlet()
    except (ImportError, ValueError):  # Greenlet is not installed.
        return False
