"""The tables, and the migrations that make them."""

import re
from functools import lru_cache

from duly.stores.caller_connection import Script
from duly.stores.migrations import FIRST_REVISION, FORMAT_VERSION

_COUNT_IN = """
    INSERT INTO $counts VALUES (new.queue, new.state, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;"""
_COUNT_OUT = """
    UPDATE $counts SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;"""
_TABLE, _INDEX, _TRIGGER = (f"CREATE {k} IF NOT EXISTS" for k in ("TABLE", "INDEX", "TRIGGER"))

TABLES = (
    *("$jobs", "$counts", "$records", "$owners"),
    *("$history", "$history_totals", "$revisions", "$format"),
)
# Each statement can be repeated, and the last marks the set-up as complete.
SET_UP = (
    f"""{_TABLE} $jobs (
    id TEXT NOT NULL,
    version INTEGER NOT NULL DEFAULT 1,
    state TEXT NOT NULL,
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    enqueued INTEGER NOT NULL,
    due INTEGER NOT NULL,
    at INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    lane TEXT NOT NULL,
    owner TEXT NOT NULL DEFAULT '',
    expires INTEGER,
    ending TEXT,
    trail TEXT NOT NULL,
    payload BLOB NOT NULL
)""",
    "CREATE UNIQUE INDEX IF NOT EXISTS $by_id ON $jobs (id)",
    f"{_INDEX} $by_state ON $jobs (queue, state, at, id)",
    f"{_INDEX} $by_turn ON $jobs (queue, priority, tenant, at, id) WHERE state = 'ready'",
    f"{_INDEX} $by_lane ON $jobs (lane, at, id) WHERE lane <> ''",
    f"{_INDEX} $by_owner ON $jobs (owner) WHERE owner <> ''",
    f"{_INDEX} $by_expiry ON $jobs (expires) WHERE expires IS NOT NULL",
    # SQLite has one writer anyway, so exact counters cost no concurrency.
    f"""{_TABLE} $counts (
    queue TEXT NOT NULL, state TEXT NOT NULL, jobs INTEGER NOT NULL, PRIMARY KEY (queue, state)
) WITHOUT ROWID""",
    f"{_TRIGGER} $on_insert AFTER INSERT ON $jobs BEGIN{_COUNT_IN}\nEND",
    f"{_TRIGGER} $on_move AFTER UPDATE OF state ON $jobs BEGIN{_COUNT_OUT}{_COUNT_IN}\nEND",
    f"{_TRIGGER} $on_delete AFTER DELETE ON $jobs BEGIN{_COUNT_OUT}\nEND",
    f"{_TABLE} $records (name TEXT PRIMARY KEY, expires INTEGER, value TEXT NOT NULL)",
    f"{_INDEX} $lapsing ON $records (expires) WHERE expires IS NOT NULL",
    f"""{_TABLE} $owners (
    id TEXT PRIMARY KEY,
    expires INTEGER NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0,
    turn INTEGER NOT NULL DEFAULT 0,
    answer TEXT NOT NULL,
    info TEXT NOT NULL
) WITHOUT ROWID""",
    f"{_TABLE} $format AS SELECT {FORMAT_VERSION} AS version",
)
_HISTORY = (
    f"""{_TABLE} $history (
    id INTEGER PRIMARY KEY,
    bucket TEXT NOT NULL,
    entries INTEGER NOT NULL,
    size INTEGER NOT NULL,
    body BLOB NOT NULL
)""",
    f"{_INDEX} $by_bucket ON $history (bucket)",
    f"""{_TABLE} $history_totals (
    slot INTEGER PRIMARY KEY,
    entries INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL DEFAULT 0,
    dropped INTEGER NOT NULL DEFAULT 0
)""",
    "INSERT OR IGNORE INTO $history_totals (slot) VALUES (0)",
)
# One for each revision. Only add to the end, and only what the last release can work beside.
MIGRATIONS: list[tuple[str, ...]] = [SET_UP, _HISTORY]


def statements(namespace: str, since: int) -> list[str]:
    found: list[str] = []
    for number, migration in enumerate(MIGRATIONS[since:], since + 1):
        found += migration
        if number > FIRST_REVISION:
            found.append(f"{_TABLE} $revisions (number INTEGER PRIMARY KEY)")
            found.append(f"INSERT INTO $revisions VALUES ({number})")
    return [for_namespace(sql, namespace) for sql in found]


def revision(namespace: str) -> Script[int]:
    names = [f"duly:{namespace}:{table}" for table in ("format", "revisions")]
    [(tables,)] = yield "SELECT count(*) FROM sqlite_master WHERE name IN (?, ?)", names
    if tables < len(names):
        return FIRST_REVISION if tables else 0
    [(latest,)] = yield for_namespace("SELECT max(number) FROM $revisions", namespace), ()
    return int(latest or FIRST_REVISION)


def upgrade(namespace: str) -> Script[None]:
    """For a transaction that has the write lock."""
    for statement in statements(namespace, (yield from revision(namespace))):
        yield statement, ()


@lru_cache(512)
def for_namespace(sql: str, namespace: str) -> str:
    sql = re.sub(r"(\$\w+)/(\w+)", r"\1 INDEXED BY $\2", sql)
    return re.sub(r"\$(\w+)", rf'"duly:{namespace}:\1"', sql)
