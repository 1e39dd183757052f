"""What about the server could lose jobs or slow them."""

from duly.stores.protocol import Vitals
from duly.stores.sql.transaction import Transaction

# Only a privileged user sees when another user's transaction began. Anyone sees its age.
_HOLDERS = """
    SELECT 'process ' || pid || ' (' || usename || ', ' || application_name || ')'
    FROM pg_stat_activity, greatest(age(backend_xmin), age(backend_xid)) AS behind
    WHERE usename IS NOT NULL AND coalesce(datname = current_database(), true)
        AND (behind > ? OR behind > 1000 AND xact_start < now() - interval '2 minutes')
    UNION ALL SELECT 'the replication slot ' || slot_name FROM pg_replication_slots
    WHERE age(xmin) > ?
    UNION ALL SELECT 'the prepared transaction ' || gid FROM pg_prepared_xacts
    WHERE database = current_database() AND age(transaction) > ?"""
_OLD = 100_000  # Transactions.
_NEEDED = {
    "fsync": "it CAN LOSE JOBS in a power cut",
    "synchronous_commit": "a crash CAN LOSE the last jobs enqueued",
    "autovacuum": "Duly's tables will grow and slow down without end",
}


def warnings(db: Transaction, server: str) -> list[str]:
    return [
        f"{server} has {setting} off, so {harm}. Turn it on."
        for setting, harm in _NEEDED.items()
        if db.value("SELECT current_setting(?)", setting) == "off"
    ] + [
        f"{server} can't clear away finished jobs, because {holder} holds an old snapshot. "
        "Duly's tables will grow and claims will slow until it ends. End it."
        for holder in db.column(_HOLDERS, _OLD, _OLD, _OLD)
    ]


def vitals(db: Transaction, schema: str) -> Vitals:
    clients, limit, disk = db.row(
        """SELECT (SELECT sum(numbackends)::integer FROM pg_stat_database),
        current_setting('max_connections')::integer,
        (SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
            WHERE relkind = 'r' AND relnamespace = quote_ident(?)::regnamespace)""",
        schema,
    )
    return Vitals(clients=clients, client_limit=limit, disk=disk)
