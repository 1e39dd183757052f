"""A transaction's view of a collection, which caches reads and buffers writes.

A thousand changes then take about as many round trips as one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pymongo import DeleteMany, InsertOne, UpdateMany, UpdateOne

from duly.model.batches import batches
from duly.stores.mongodb.connection import Document, MongoConnection

MOST_IDS = 10_000  # In one request.


class Table:
    def __init__(
        self, connection: MongoConnection, name: str, fields: Sequence[str] | None = None
    ) -> None:
        self._connection = connection
        self._name = name
        self._fields = fields
        self._cache: dict[str, Document | None] = {}
        self._removed: dict[str, Document] = {}
        self._added: dict[str, Document] = {}
        self._changed: dict[str, Document] = {}

    def load(self, keys: Iterable[str]) -> None:
        for some in batches({key for key in keys if key not in self._cache}, MOST_IDS):
            found = self._connection.find(self._name, {"_id": {"$in": some}}, self._fields)
            self._cache |= dict.fromkeys(some)
            self.remember(found)

    def get(self, key: str) -> Document | None:
        if key not in self._cache:
            self.load([key])
        return self._cache[key]

    def find(self, where: Document, **how: Any) -> list[Document]:
        self.flush()
        found = self._connection.find(self._name, where, self._fields, **how)
        self.remember(found)
        return found

    def remember(self, documents: Iterable[Document]) -> None:
        """Cache documents that were read since the last flush."""
        self._cache |= {document["_id"]: document for document in documents}

    def put(self, key: str, **fields: object) -> None:
        """Add a document with these fields, or change them in the one that is there."""
        if (document := self.get(key)) is None:
            self._cache[key] = self._added[key] = {"_id": key, "version": 1, **fields}
            return
        # A write that changed nothing would take no lock, and so conflict with nobody.
        fields = {"version": document["version"] + 1, **fields}
        document.update(fields)
        if key not in self._added:
            self._changed.setdefault(key, {}).update(fields)

    def remove(self, key: str) -> None:
        if (document := self.get(key)) is not None:
            self._cache[key] = None
            self._changed.pop(key, None)
            if self._added.pop(key, None) is None:
                self._removed[key] = document

    def flush(self, others: Sequence[UpdateOne] = ()) -> None:
        """Other updates, of documents that it doesn't cache, can share the round trip."""
        same_update: dict[str, list[str]] = defaultdict(list)
        for key, fields in self._changed.items():
            same_update[repr(fields)].append(key)
        requests: list[Any] = [
            *(DeleteMany({"_id": {"$in": some}}) for some in batches(self._removed, MOST_IDS)),
            *map(InsertOne, self._added.values()),
            *(
                UpdateMany({"_id": {"$in": some}}, {"$set": self._changed[some[0]]})
                for keys in same_update.values()
                for some in batches(keys, MOST_IDS)
            ),
            *others,
        ]
        for pending in (self._removed, self._added, self._changed):
            self._connection.allow_for_documents(list(pending.values()))
        self._connection.write(self._name, requests)
        self._removed, self._added, self._changed = {}, {}, {}
