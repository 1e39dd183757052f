"""The collections and their indexes, as numbered migrations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pymongo
from pymongo import IndexModel, UpdateOne
from pymongo.errors import OperationFailure

from duly.stores.migrations import FIRST_REVISION, FORMAT_VERSION
from duly.stores.mongodb.connection import Document, MongoConnection

_NAMESPACE_EXISTS = 48
_LONGEST_DROP = 10  # Seconds. Then stalled transactions are ended again, and it is retried.
_NOT_EMPTY = {"$gt": ""}


class Migration(NamedTuple):
    collections: dict[str, list[IndexModel]]  # Each is added if it is absent, as are its indexes.
    # Changes documents. It runs in the transaction that records the revision, and so only once.
    rewrite: Callable[[MongoConnection], None] | None = None


def _index(name: str, fields: str, **only: Any) -> IndexModel:
    partial = {"partialFilterExpression": only} if only else {}
    return IndexModel([(field, 1) for field in fields.split()], name=name, **partial)


_BY_EXPIRY = _index("by_expiry", "expires", expires={"$gte": 0})
_SET_UP = Migration(
    {
        "format": [],
        "jobs": [
            _index("by_state", "queue state at _id"),
            _index("by_turn", "queue priority tenant at _id", state="ready"),
            _index("by_lane", "lane at _id", lane=_NOT_EMPTY),
            _index("by_owner", "owner _id", owner=_NOT_EMPTY),
            _BY_EXPIRY,
        ],
        "records": [_BY_EXPIRY],
        "owners": [],
        "receipts": [],
    }
)
_HISTORY = Migration({"history": [_index("by_bucket", "bucket")]})
# The first is revision 1. Add to the end, and never change one that has been released.
MIGRATIONS: tuple[Migration, ...] = (_SET_UP, _HISTORY)


def revision_of(header: Document) -> int:
    """Takes the one document of the format collection."""
    return int(header.get("revision", FIRST_REVISION))


def apply(connection: MongoConnection, revision: int, migration: Migration) -> None:
    """Safe to repeat, and to run several times at once: all but one lose the write conflict."""
    for name, indexes in migration.collections.items():
        with connection.limit():
            _create(connection, name, indexes)
    with connection.transaction(writes=True):
        if any(revision_of(header) >= revision for header in connection.find("format", {})):
            return
        record = {"$setOnInsert": {"version": FORMAT_VERSION}, "$set": {"revision": revision}}
        connection.write("format", [UpdateOne({"_id": "format"}, record, upsert=True)])
        if migration.rewrite:
            migration.rewrite(connection)


def drop(connection: MongoConnection) -> None:
    for name in dict.fromkeys(name for step in MIGRATIONS for name in step.collections):
        with connection.limit(), pymongo.timeout(_LONGEST_DROP):
            connection.collection(name).drop()


def _create(connection: MongoConnection, name: str, indexes: list[IndexModel]) -> None:
    if indexes:
        connection.collection(name).create_indexes(indexes)
        return
    try:
        connection.database.create_collection(connection.collection(name).name, check_exists=False)
    except OperationFailure as error:
        if error.code != _NAMESPACE_EXISTS:
            raise
