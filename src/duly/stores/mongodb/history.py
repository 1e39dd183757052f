"""History's rows in MongoDB. Their bodies are strings, which the server can search.

The totals are the sum of a few receipts, since every write updates that collection anyway.
"""

import secrets
from collections.abc import Iterable, Sequence

from pymongo import DeleteMany, InsertOne, UpdateOne

from duly.model.batches import batches
from duly.model.terms import Term
from duly.stores.mongodb.connection import Document, MongoConnection
from duly.stores.mongodb.table import MOST_IDS
from duly.stores.mongodb.terms import patterns
from duly.stores.tables.history import HistoryTable, Row, Totals, Window

_TOTALS = "history/"
_TRIMMED = {"_id": f"{_TOTALS}trimmed"}
_SLOTS = 256  # So that two writers seldom conflict over one.


class MongoHistoryTable(HistoryTable):
    def __init__(self, connection: MongoConnection) -> None:
        self._connection = connection
        self.pending: list[UpdateOne] = []  # For the writer to send with its own receipts.

    def totals(self) -> Totals:
        sums = {**_sums("entries", "size"), "dropped": {"$max": "$dropped"}}
        slots = {"_id": {"$gte": _TOTALS, "$lte": _TRIMMED["_id"]}}
        for it in self._connection.aggregate("receipts", {"$match": slots}, {"$group": sums}):
            return Totals(it["entries"], it["size"], it["dropped"] or 0)
        return Totals(0, 0, 0)

    def oldest(self, limit: int) -> Sequence[tuple[int, int, int]]:
        found = self._connection.find(
            "history", {}, ["entries", "size"], index="_id_", order="_id", limit=limit
        )
        return [(row["_id"], row["entries"], row["size"]) for row in found]

    def in_buckets(self, buckets: Sequence[str]) -> Iterable[bytes]:
        for some in batches(buckets, MOST_IDS):
            where = {"bucket": {"$in": some}}
            found = self._connection.find("history", where, ["body"], index="by_bucket")
            yield from (row["body"].encode() for row in sorted(found, key=lambda row: row["_id"]))

    def newest(self, first: int, last: int, limit: int) -> Window | None:
        sums = {**_sums("entries", "size"), "first": {"$min": "$_id"}, "rows": {"$sum": 1}}
        found = self._connection.aggregate(
            "history",
            {"$match": {"_id": {"$gte": first, "$lte": last}}},
            {"$sort": {"_id": -1}},
            {"$limit": limit},
            {"$group": sums},
        )
        return Window(*(found[0][field] for field in Window._fields)) if found else None

    def matching(self, first: int, last: int, terms: Sequence[Term]) -> Iterable[bytes]:
        tests: list[Document] = [{"body": {"$regex": pattern}} for pattern in patterns(terms)]
        where = {"$and": [{"_id": {"$gte": first, "$lte": last}}, *tests]}
        found = self._connection.find("history", where, ["body"], index="_id_", order="_id")
        return [row["body"].encode() for row in found]

    def insert(self, rows: Sequence[Row], entries: int, size: int) -> None:
        documents = [
            {"_id": key, "bucket": bucket, "entries": count, "size": own, "body": _text(body)}
            for key, bucket, count, own, body in rows
        ]
        self._connection.allow_for_documents(documents)
        self._connection.write("history", [InsertOne(document) for document in documents])
        slot = {"_id": f"{_TOTALS}{secrets.randbelow(_SLOTS)}"}
        self.pending.append(UpdateOne(slot, {"$inc": {"entries": entries, "size": size}}, True))

    def lock_for_trim(self) -> bool:
        # The loser of two trims then conflicts before it has done any work.
        self._connection.write("receipts", [UpdateOne(_TRIMMED, {"$inc": {"version": 1}}, True)])
        return True

    def delete(self, keys: Sequence[int], entries: int, size: int) -> None:
        last = max(keys, default=0)
        self._connection.allow_for_documents([{}] * len(keys))
        # The snapshot has no other rows up to that key.
        self._connection.write("history", [DeleteMany({"_id": {"$lte": last}})])
        change = {"$inc": {"entries": -entries, "size": -size}, "$max": {"dropped": last}}
        self._connection.write("receipts", [UpdateOne(_TRIMMED, change)])


def _sums(*fields: str) -> Document:
    return {"_id": None, **{field: {"$sum": f"${field}"} for field in fields}}


def _text(body: bytes) -> str:
    return body.decode(errors="replace")
