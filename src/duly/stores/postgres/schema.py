"""The statements in sql/, made ready for a namespace."""

import re
from functools import lru_cache
from importlib.resources import files

from duly.model.keys import PAUSED
from duly.stores.migrations import FORMAT_VERSION

# Each revision's file, if it has one, in order. It is never edited once released, and only adds.
_REVISIONS = ("tables", "replication", "history_tables", "", "")
LATEST_REVISION = len(_REVISIONS)
# Every upgrade replaces all of these, so a change to one needs a new revision. Workers of the last
# release call them too: a function keeps its arguments, and what it does for them.
_FUNCTIONS = ("history", "changes", "exchange", "upkeep")

# Makes this transaction's commit wait for the disk, and for a synchronous standby if there is one.
DURABLE = """set_config('synchronous_commit', CASE current_setting('synchronous_commit')
    WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)"""
RECEIPTS = 64  # A writer deletes its old receipts once in this many calls.
# A queue's size swings faster than its statistics follow, so the planner is left no choices.
PLANNER = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off")
_SETTINGS = PLANNER | {"plan_cache_mode": "force_generic_plan", "lock_timeout": "'500ms'"}
_MACROS = {
    "$SETTINGS": "\n".join(f"SET {name} = {value}" for name, value in _SETTINGS.items()),
    "$DURABLE": DURABLE,
    "$VERSION": str(FORMAT_VERSION),
    "$RECEIPTS": str(RECEIPTS),
    "$KEPT": "3600000",  # Milliseconds until a receipt that its writer left is deleted.
    "$LOAD": str(4 * 2**20),  # A claim stops at this many bytes, so that its answer comes in time.
    "$LAST": "chr(1114111)",  # Sorts after every other character.
    "$PAUSED": f"'{PAUSED}'",
}


def name_of(namespace: str) -> str:
    return f"duly_{namespace}"


@lru_cache(512)
def for_namespace(sql: str, namespace: str) -> str:
    return re.sub(r"\$([a-z_]+)(/\w+)?", rf'"{name_of(namespace)}".\1', sql)


def statements(namespace: str, since: int = 0) -> list[str]:
    """What brings a store from that revision to the latest."""
    if since >= LATEST_REVISION:
        return []
    # A function travels with the schema, as the others do, and needs no new grant to be read.
    record = f"""CREATE OR REPLACE FUNCTION $revision() RETURNS integer LANGUAGE sql
AS 'SELECT {LATEST_REVISION}'"""
    parts = filter(None, (*_REVISIONS[since:], *_FUNCTIONS))
    return [
        *([] if since else [f'CREATE SCHEMA IF NOT EXISTS "{name_of(namespace)}"']),
        *(sql for part in parts for sql in in_file(part, namespace)),
        for_namespace(record, namespace),
    ]


def in_file(part: str, namespace: str) -> list[str]:
    source = (files("duly.stores.postgres") / "sql" / f"{part}.sql").read_text()
    source = re.sub(r"\$[A-Z]+", lambda word: _MACROS[word[0]], source)
    source = re.sub(r"(?m)^ *--.*\n", "", for_namespace(source, namespace))
    # A statement ends where the next line that is not indented begins with its verb.
    return re.split(r";\s*\n(?=CREATE|ALTER|INSERT|DO)", source.strip().removesuffix(";"))
