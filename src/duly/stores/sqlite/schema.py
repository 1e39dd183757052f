"""The tables. Statements write `$name` for the namespace's table, index or trigger of that name.

Times are whole milliseconds. A job that is due later is stored as scheduled, and a claim moves
it to ready once its time has come, so the index that claims use holds only work that can start.
"""

from duly.stores.protocol import FORMAT_VERSION

_COUNT_IN = """
    INSERT INTO $counts VALUES (new.queue, new.state, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;"""
_COUNT_OUT = "UPDATE $counts SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;"

TABLES = ("$jobs", "$counts", "$records", "$owners", "$format")
STATEMENTS = (
    """CREATE TABLE $jobs (
        id TEXT NOT NULL UNIQUE,
        version INTEGER NOT NULL,
        state TEXT NOT NULL,
        queue TEXT NOT NULL,
        name TEXT NOT NULL,
        enqueued INTEGER NOT NULL,
        due INTEGER NOT NULL,
        at INTEGER NOT NULL,
        priority INTEGER NOT NULL,
        tenant TEXT NOT NULL,
        lane TEXT NOT NULL,
        owner TEXT NOT NULL,
        expires INTEGER,
        ending TEXT,
        trail TEXT NOT NULL,
        payload BLOB NOT NULL
    )""",
    "CREATE INDEX $by_state ON $jobs (queue, state, at, id)",
    "CREATE INDEX $by_turn ON $jobs (queue, priority, tenant, at, id) WHERE state = 'ready'",
    "CREATE INDEX $by_lane ON $jobs (lane, at, id) WHERE state = 'blocked'",
    "CREATE INDEX $by_owner ON $jobs (owner) WHERE state = 'running'",
    "CREATE INDEX $by_expiry ON $jobs (expires) WHERE expires IS NOT NULL",
    # SQLite has one writer anyway, so exact counters cost no concurrency.
    """CREATE TABLE $counts (
        queue TEXT NOT NULL, state TEXT NOT NULL, jobs INTEGER NOT NULL, PRIMARY KEY (queue, state)
    ) WITHOUT ROWID""",
    f"CREATE TRIGGER $on_insert AFTER INSERT ON $jobs BEGIN {_COUNT_IN} END",
    f"CREATE TRIGGER $on_move AFTER UPDATE OF state ON $jobs BEGIN {_COUNT_OUT} {_COUNT_IN} END",
    f"CREATE TRIGGER $on_delete AFTER DELETE ON $jobs BEGIN {_COUNT_OUT} END",
    "CREATE TABLE $records (key TEXT PRIMARY KEY, expires INTEGER, value TEXT NOT NULL)",
    "CREATE INDEX $lapsing ON $records (expires) WHERE expires IS NOT NULL",
    """CREATE TABLE $owners (
        id TEXT PRIMARY KEY,
        expires INTEGER NOT NULL DEFAULT 0,
        revoked INTEGER NOT NULL DEFAULT 0,
        turn INTEGER NOT NULL DEFAULT 0,
        answer TEXT NOT NULL DEFAULT '[[],[]]',
        info TEXT NOT NULL DEFAULT ''
    ) WITHOUT ROWID""",
    "CREATE TABLE $format (version INTEGER NOT NULL)",
    f"INSERT INTO $format VALUES ({FORMAT_VERSION})",
)
