"""Running a store's statements on the caller's own connection, inside the caller's transaction.

Nothing here ends that transaction or closes anything, and a driver's errors reach the caller as
they are. A library is looked at only if it is loaded already, since the connection came from one.
"""

import itertools
import os
import re
import sys
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar, cast

from msgspec import Struct

from duly.model.errors import InvalidArguments

T = TypeVar("T")
Statement = tuple[str, Sequence[object]]  # With a question mark for each value.
Rows = Sequence[Sequence[Any]]
# A script yields a statement and is sent its rows, or yields a blocking call and is sent its
# result. That lets one script serve plain and async connections.
Script = Generator[Statement | Callable[[], object], Any, T]

SAVEPOINT = "SAVEPOINT duly_enqueue"
RELEASE = f"RELEASE {SAVEPOINT}"
_DATABASES = {"postgresql": "PostgreSQL", "mysql": "MySQL", "mariadb": "MySQL", "sqlite": "SQLite"}


class CallerConnection(Struct, frozen=True):
    database: str
    execute: Callable[[Statement], Rows]

    def run(self, script: Script[T]) -> T:
        try:
            step = next(script)
            while True:
                try:
                    answer = step() if callable(step) else _as_text(self.execute(step))
                except BaseException as error:  # An interrupted script must still clean up.
                    step = script.throw(error)
                else:
                    step = script.send(answer)
        except StopIteration as end:
            return cast(T, end.value)


class AsyncCallerConnection(Struct, frozen=True):
    database: str
    execute: Callable[[Statement], Awaitable[Rows]]

    async def run(
        self, script: Script[T], call: Callable[[Callable[[], object]], Awaitable[object]]
    ) -> T:
        """`call` makes a blocking call away from the event loop."""
        try:
            step = next(script)
            while True:
                try:
                    if callable(step):
                        answer = await call(step)
                    else:
                        answer = _as_text(await self.execute(step))
                except BaseException as error:  # An interrupted script must still clean up.
                    step = script.throw(error)
                else:
                    step = script.send(answer)
        except StopIteration as end:
            return cast(T, end.value)


def in_savepoint(writes: Script[None]) -> Script[None]:
    yield SAVEPOINT, ()
    yield from undone_on_error(writes)
    yield RELEASE, ()


def undone_on_error(steps: Script[None]) -> Script[None]:
    """For steps that follow `SAVEPOINT`."""
    try:
        yield from steps
    except BaseException as error:
        try:
            yield f"ROLLBACK TO {SAVEPOINT}", ()
            yield RELEASE, ()
        except Exception as second:  # A deadlock or a lost connection takes the savepoint too.
            error.add_note(f"Duly could not roll back to its savepoint: {second}")
        raise


def wrap_connection(connection: Any) -> CallerConnection | AsyncCallerConnection:
    def is_a(module: str, *names: str) -> bool:
        library = sys.modules.get(module)
        return bool(library) and any(isinstance(connection, getattr(library, n)) for n in names)

    if is_a("sqlite3", "Connection"):
        return wrap_sqlite(connection)
    if is_a("psycopg", "Connection"):
        return CallerConnection("PostgreSQL", partial(_on_psycopg, connection))
    if is_a("psycopg", "AsyncConnection"):
        return AsyncCallerConnection("PostgreSQL", partial(_on_async_psycopg, connection))
    if is_a("pymysql.connections", "Connection"):
        tuple_cursor = partial(connection.cursor, sys.modules["pymysql.cursors"].Cursor)
        return CallerConnection("MySQL", partial(_on_cursor, tuple_cursor))
    if is_a("sqlalchemy.orm", "scoped_session") or is_a(
        "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        return wrap_connection(connection())
    if is_a("sqlalchemy.orm", "Session") or is_a("sqlalchemy.engine", "Connection"):
        database = _sqlalchemy_database(connection)
        return CallerConnection(database, partial(_on_sqlalchemy, connection))
    if is_a("sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        database = _sqlalchemy_database(connection)
        return AsyncCallerConnection(database, partial(connection.run_sync, _on_sqlalchemy))
    if is_a("django.utils.connection", "ConnectionProxy") or is_a(
        "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        database = _DATABASES.get(connection.vendor, connection.vendor)
        return CallerConnection(database, partial(_on_cursor, connection.cursor))
    kind = type(connection)  # Its repr could show a password.
    raise InvalidArguments(
        f"connection= can't be a {kind.__module__}.{kind.__qualname__}. Pass the one that holds "
        "your transaction: a psycopg, PyMySQL, sqlite3 or Django connection, or a SQLAlchemy "
        "session or connection."
    )


def wrap_sqlite(connection: Any) -> CallerConnection:
    return CallerConnection("SQLite", partial(_on_sqlite, connection))


def _on_sqlite(connection: Any, statement: Statement) -> Rows:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        return _fetch(cursor, *statement)


def _on_psycopg(connection: Any, statement: Statement) -> Rows:
    from psycopg import Cursor, rows

    with Cursor(connection, row_factory=rows.tuple_row) as cursor:
        # Unprepared, in case there is a pooler that doesn't support prepared statements.
        cursor.execute(*_in_style("format", statement), prepare=False)
        return cursor.fetchall() if cursor.description else []


async def _on_async_psycopg(connection: Any, statement: Statement) -> Rows:
    from psycopg import AsyncCursor, rows

    async with AsyncCursor(connection, row_factory=rows.tuple_row) as cursor:
        await cursor.execute(*_in_style("format", statement), prepare=False)
        return await cursor.fetchall() if cursor.description else []


def _on_cursor(open_cursor: Callable[[], Any], statement: Statement) -> Rows:
    with open_cursor() as cursor:
        return _fetch(cursor, *_in_style("format", statement))


def _on_sqlalchemy(session: Any, statement: Statement) -> Rows:
    connection = session.connection() if hasattr(session, "get_bind") else session
    result = connection.exec_driver_sql(*_in_style(connection.dialect.paramstyle, statement))
    return list(result) if result.returns_rows else []


def _sqlalchemy_database(session: Any) -> str:
    from sqlalchemy.exc import UnboundExecutionError

    try:
        name = str((session.get_bind() if hasattr(session, "get_bind") else session).dialect.name)
    except UnboundExecutionError:
        raise InvalidArguments(
            "connection= is a session with no one engine of its own. Pass the connection to "
            "Duly's database, like session.connection(bind_arguments={'mapper': Order})."
        ) from None
    return _DATABASES.get(name, name)


def _as_text(rows: Rows) -> Rows:
    """A connection may be set to return text as bytes."""
    return [tuple(os.fsdecode(v) if isinstance(v, bytes) else v for v in row) for row in rows]


def _fetch(cursor: Any, sql: str, values: Sequence[object]) -> Rows:
    cursor.execute(sql, values)
    return list(cursor.fetchall()) if cursor.description else []


def numbered(sql: str) -> str:
    """From question marks to PostgreSQL's own $1, $2."""
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _in_style(style: str, statement: Statement) -> Statement:
    sql, values = statement
    if style != "qmark":
        sql = numbered(sql) if style == "numeric_dollar" else sql.replace("?", "%s")
    return sql, tuple(values)
