"""The tables, as numbered migrations.

Names are binary, since each collation that both servers have treats some different names as equal.
"""

import re
from functools import lru_cache

from duly.stores.migrations import FIRST_REVISION, FORMAT_VERSION

CLOCK = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"
_OPTIONS = "ENGINE = InnoDB ROW_FORMAT = DYNAMIC DEFAULT CHARSET = utf8mb4"

TABLES = (
    *("$format", "$jobs", "$counts", "$records", "$owners", "$receipts"),
    *("$history", "$history_totals"),
)
# Each can be repeated, and the last marks the set-up as complete.
_SET_UP = (
    f"""CREATE TABLE IF NOT EXISTS $jobs (
    id VARBINARY(100) PRIMARY KEY,
    version INT NOT NULL DEFAULT 1,
    state VARBINARY(10) NOT NULL,
    queue VARBINARY(255) NOT NULL,
    name VARBINARY(1024) NOT NULL,
    enqueued BIGINT NOT NULL,
    due BIGINT NOT NULL,
    at BIGINT NOT NULL,
    priority SMALLINT NOT NULL,
    tenant VARBINARY(1024) NOT NULL,
    lane VARBINARY(2048) NOT NULL,
    owner VARBINARY(512) NOT NULL DEFAULT '',
    expires BIGINT,
    ending LONGTEXT,
    trail LONGTEXT NOT NULL,
    payload LONGBLOB NOT NULL,
    INDEX by_state (queue, state, at, id),
    INDEX by_turn (queue, state, priority, tenant, at, id),
    INDEX by_lane (lane, at, id),
    INDEX by_owner (owner),
    INDEX by_expiry (expires)
) {_OPTIONS}""",
    # Writers only add rows here, so that they share no counter. Readers sum and compact them.
    # Triggers would need privileges that hosted servers don't give.
    f"""CREATE TABLE IF NOT EXISTS $counts (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    queue VARBINARY(255) NOT NULL,
    state VARBINARY(10) NOT NULL,
    jobs BIGINT NOT NULL
) {_OPTIONS}""",
    f"""CREATE TABLE IF NOT EXISTS $records (
    name VARBINARY(2048) PRIMARY KEY,
    expires BIGINT,
    value LONGTEXT NOT NULL,
    INDEX lapsing (expires)
) {_OPTIONS}""",
    f"""CREATE TABLE IF NOT EXISTS $owners (
    id VARBINARY(512) PRIMARY KEY,
    expires BIGINT NOT NULL,
    revoked BOOLEAN NOT NULL DEFAULT FALSE,
    turn BIGINT NOT NULL DEFAULT 0,
    answer LONGTEXT NOT NULL,
    info LONGTEXT NOT NULL
) {_OPTIONS}""",
    # The last answer given to each writer, in case it retries.
    f"""CREATE TABLE IF NOT EXISTS $receipts (
    sender VARBINARY(100) PRIMARY KEY,
    number BIGINT NOT NULL DEFAULT 0,
    expires BIGINT NOT NULL,
    answer LONGTEXT
) {_OPTIONS}""",
    f"""CREATE TABLE IF NOT EXISTS $format (
    version INT PRIMARY KEY,
    created BIGINT NOT NULL
) {_OPTIONS}""",
    f"INSERT IGNORE INTO $format VALUES ({FORMAT_VERSION}, {CLOCK})",
)
_HISTORY = (
    f"""CREATE TABLE IF NOT EXISTS $history (
    id BIGINT PRIMARY KEY,
    bucket VARBINARY(255) NOT NULL,
    entries INT NOT NULL,
    size INT NOT NULL,
    body LONGBLOB NOT NULL,
    INDEX by_bucket (bucket)
) {_OPTIONS}""",
    f"""CREATE TABLE IF NOT EXISTS $history_totals (
    slot INT PRIMARY KEY,
    entries BIGINT NOT NULL DEFAULT 0,
    size BIGINT NOT NULL DEFAULT 0,
    dropped BIGINT NOT NULL DEFAULT 0
) {_OPTIONS}""",
    "INSERT IGNORE INTO $history_totals (slot) VALUES (0)",
)
# The first is revision 1. Add to the end, and never change one that has been released. MySQL
# commits each CREATE and ALTER alone, so put those first, with one change in each. The statements
# after them are committed with the revision's number.
MIGRATIONS: tuple[tuple[str, ...], ...] = (_SET_UP, _HISTORY)

# The revision is a receipt that never expires. Callers' transactions lock the row of $format for
# as long as they like, and this table is in every store, so reading it takes no extra round trip.
REVISION = f"""coalesce(
    (SELECT number FROM $receipts WHERE sender = 'revision'), {FIRST_REVISION})"""


def record_revision(revision: int) -> tuple[str, ...]:
    """The statements that end a migration."""
    if revision == FIRST_REVISION:
        return ()
    return (
        f"INSERT INTO $receipts (sender, number, expires) VALUES ('revision', {revision}, {2**62})"
        f"\n    ON DUPLICATE KEY UPDATE number = greatest(number, {revision})",
    )


@lru_cache(512)
def for_namespace(sql: str, namespace: str) -> str:
    # A scan by the wrong index would lock, or wait for, every row that it passed.
    sql = re.sub(r"(\$\w+)/(\w+)", r"\1 FORCE INDEX (\2)", sql).replace("(by_id)", "(PRIMARY)")
    return re.sub(r"\$(\w+)", rf"`duly_{namespace}_\1`", sql)
