"""Finding which revision a database has, and applying those that it lacks."""

from duly.model.errors import Error
from duly.stores.migrations import FIRST_REVISION, check_format, check_revision
from duly.stores.postgres import schema
from duly.stores.postgres.connection import PostgresConnection, Request
from duly.stores.postgres.transaction import COMMIT, Read, begin_migration, query
from duly.stores.server import unmigrated

# From the function's text, since a call would be an error where there is none.
_REVISION = f"""coalesce(
    (SELECT substring(prosrc FROM '[0-9]+')::integer
        FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
        WHERE nspname = $1 AND proname = 'revision'),
    (SELECT {FIRST_REVISION} FROM pg_tables WHERE schemaname = $1 AND tablename = 'format'), 0)"""
_HAS_SCHEMA = "EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)"
LACKS_IDENTITY = """SELECT EXISTS (
    SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = $1 AND relname = 'counts' AND relreplident = 'd')"""


def revision(connection: PostgresConnection, namespace: str) -> int:
    [(found,)] = query(connection, f"SELECT {_REVISION}", schema.name_of(namespace))
    return int(found)


def check(connection: PostgresConnection, namespace: str, server: str) -> None:
    """Raises unless this release can use the store."""
    found = _usable_revision(connection, namespace, server)
    if not found:
        raise unmigrated(server, namespace)
    check_revision(found, schema.LATEST_REVISION, server)


def migrate(connection: PostgresConnection, namespace: str, server: str) -> None:
    name = schema.name_of(namespace)
    up_to_date = _usable_revision(connection, namespace, server) >= schema.LATEST_REVISION
    if up_to_date and query(connection, LACKS_IDENTITY, name) == [(False,)]:
        return
    lock: Request = b"SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [name]
    # Read again under the lock: another migration, even a later release's, may have gone first.
    state: Request = f"SELECT {_REVISION}, {_HAS_SCHEMA}, {schema.DURABLE}".encode(), [name]
    *_, result = connection.ask([*begin_migration(connection), lock, state])
    [(found, has_schema, _)] = connection.rows(result)
    statements = schema.statements(namespace, found)
    if has_schema and not found:
        # A user who was given the schema may have no right to create one, even if it exists.
        del statements[0]
    if up_to_date:  # Except for the step that a running backup can postpone.
        statements = schema.in_file("replication", namespace)
    # Sent whole with its COMMIT, so that no lock on a table is held while the server waits for us.
    connection.ask([*((sql.encode(), ()) for sql in statements), COMMIT])


def _usable_revision(connection: PostgresConnection, namespace: str, server: str) -> int:
    """Refuses an encoding or a format that no migration of this release could fix."""
    sql = f"SELECT {_REVISION}, current_setting('server_encoding')"
    [(found, encoding)] = query(connection, sql, schema.name_of(namespace))
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise Error(
            f"{server} stores text as {encoding}, which can't hold every error message. "
            "Use a database that was created with the encoding UTF8."
        )
    if found:
        check_format(Read(connection, namespace, quick=True).version, server)
    return int(found)
