"""Reading jobs, records and leases."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from duly.model.batches import batches
from duly.model.jobs import StoredJob
from duly.model.terms import Term
from duly.stores.mongodb.connection import Document, MongoConnection
from duly.stores.mongodb.table import MOST_IDS, Table
from duly.stores.mongodb.terms import containing
from duly.stores.protocol import ALL
from duly.stores.tables.transaction import LARGE_JOB, PageQuery, Reader, Span

_job_values = itemgetter(
    *("_id", "version", "state", "queue", "name", "payload", "enqueued", "due", "at"),
    *("priority", "tenant", "lane", "owner", "trail"),
)
_SIZE = {"$add": [{"$binarySize": "$payload"}, {"$binarySize": "$trail"}]}


class MongoReader(Reader):
    tests_terms = False  # Whether the server can.

    def __init__(self, connection: MongoConnection, now: int) -> None:
        self.connection = connection
        self.now = now
        self.records = Table(connection, "records")
        self._unexpired = {"expires": {"$not": {"$lte": now}}}

    def job(self, row: Document) -> StoredJob:
        return super().job(_job_values(row))

    def value(self, key: str) -> str | None:
        record = self.records.get(key)
        return record["value"] if record and not self.is_past(record["expires"]) else None

    def find_jobs(self, ids: Sequence[str]) -> Iterable[StoredJob]:
        return self.find_matching(ids, ())

    def find_matching(self, ids: Sequence[str], terms: Sequence[Term]) -> Iterable[StoredJob]:
        test = {"$expr": containing(terms)} if terms and self.tests_terms else {}
        for some in batches(ids, MOST_IDS):
            found = self.connection.find("jobs", {"_id": {"$in": some}, **test})
            yield from (self.job(job) for job in found if not self.is_past(job["expires"]))

    def states_between(self, start: str, stop: str) -> Iterable[tuple[str, bool, int]]:
        fits = {"$eq": [{"$strLenCP": "$_id"}, len(start)]}
        where = {"_id": {"$gte": start, "$lt": stop}, "$expr": fits}
        kind = {"state": "$state", "is_due": {"$lte": ["$at", self.now]}}
        group = {"_id": kind, "jobs": {"$sum": 1}}
        found = self.connection.aggregate("jobs", {"$match": where}, {"$group": group})
        return [(it["_id"]["state"], it["_id"]["is_due"], it["jobs"]) for it in found]

    def jobs_of(self, owner: str) -> list[StoredJob]:
        found = self.connection.find("jobs", {"owner": owner}, index="by_owner")
        return [self.job(job) for job in found]

    def job_versions(self, owners: Sequence[str]) -> dict[str, dict[str, int]]:
        versions: dict[str, dict[str, int]] = {owner: {} for owner in owners}
        if owners:
            where = {"owner": {"$in": owners, "$gt": ""}}
            for job in self.connection.find("jobs", where, ["owner", "version"], index="by_owner"):
                versions[job["owner"]][job["_id"]] = job["version"]
        return versions

    def page(self, query: PageQuery, sizes: bool) -> list[tuple[int, str, Any]]:
        index, where = _range(query)
        if query.terms and self.tests_terms:
            where["$expr"] = {"$or": [{"$gt": [_SIZE, LARGE_JOB]}, containing(query.terms)]}
        found = self.connection.find(
            "jobs",
            where | self._unexpired,
            {"at": 1, "size": _SIZE} if sizes else None,
            index=index,
            order="at _id",
            backwards=query.backwards,
            limit=query.limit,
        )
        return [(job["at"], job["_id"], job["size"] if sizes else self.job(job)) for job in found]

    def keys(self, query: PageQuery, skip: int = 0) -> list[tuple[int, str]]:
        index, where = _range(query)
        found = self.connection.find(
            "jobs",
            where,
            ["at"],
            index=index,
            order="at _id",
            backwards=query.backwards,
            skip=skip,
            limit=query.limit - skip,
        )
        return [(job["at"], job["_id"]) for job in found]

    def count_page(self, query: PageQuery) -> int:
        index, where = _range(query)
        found = self.connection.aggregate("jobs", {"$match": where}, {"$count": "n"}, index=index)
        return found[0]["n"] if found else 0

    def lane_heads(self, start: str, stop: str, limit: int) -> list[tuple[str, int]]:
        if limit < ALL:  # The aggregation below would visit every lane before it gave any.
            return list(islice(self._each_lane(start, stop), limit))
        # In this form the server skips from each lane to the next.
        heads = self.connection.aggregate(
            "jobs",
            {"$match": {"lane": {"$gte": start, "$lt": stop}}},
            {"$sort": {"lane": 1, "at": 1}},
            {"$group": {"_id": "$lane", "at": {"$first": "$at"}}},
            index="by_lane",
        )
        return [(head["_id"], head["at"]) for head in heads]

    def _each_lane(self, start: str, stop: str) -> Iterator[tuple[str, int]]:
        names = {"$gte": start, "$lt": stop}
        while found := self.connection.find(
            "jobs", {"lane": names}, ["lane", "at"], index="by_lane", order="lane at", limit=1
        ):
            yield found[0]["lane"], found[0]["at"]
            names["$gt"] = found[0]["lane"]

    def find_records(self, start: str, stop: str, after: str, limit: int) -> dict[str, str]:
        where = {"_id": {"$gte": start, "$gt": after, "$lt": stop}, **self._unexpired}
        found = self.connection.find("records", where, index="_id_", order="_id", limit=limit)
        return {record["_id"]: record["value"] for record in found}

    def existing_records(self, keys: Sequence[str]) -> dict[str, str]:
        self.records.load(keys)
        return {key: value for key in keys if (value := self.value(key)) is not None}

    def find_owners(self, with_info: bool) -> list[list[Any]]:
        fields = ["_id", "revoked", "expires", *(["info"] if with_info else [])]
        found = self.connection.find("owners", {}, fields, order="_id")
        return [[owner[field] for field in fields] for owner in found]

    def has_due_jobs(self, queues: Sequence[str]) -> bool:
        waiting = {"queue": {"$in": queues}, "state": {"$in": ["ready", "scheduled"]}}
        due = {**waiting, "at": {"$lte": self.now}}
        return bool(self.connection.find("jobs", due, ["_id"], index="by_state", limit=1))

    def queue_counts(self) -> tuple[Iterable[tuple[str, str, int]], int]:
        # Only receipts that have expired can be folded.
        expired = {"$lte": [{"$ifNull": ["$expires", self.now + 1]}, self.now]}
        group = {
            "_id": {"queue": "$counts.queue", "state": "$counts.state"},
            "jobs": {"$sum": "$counts.jobs"},
            "expired": {"$sum": {"$toInt": expired}},
        }
        sums = self.connection.aggregate("receipts", {"$unwind": "$counts"}, {"$group": group})
        counts = [(total["_id"]["queue"], total["_id"]["state"], total["jobs"]) for total in sums]
        return counts, max((total["expired"] for total in sums), default=0)

    def owner_counts(self) -> dict[str, int]:
        owners = self.connection.aggregate(
            "jobs", {"$match": {"owner": {"$gt": ""}}}, {"$sortByCount": "$owner"}, index="by_owner"
        )
        return {owner["_id"]: owner["count"] for owner in owners}

    def count(self, span: Span, limit: int) -> int:
        stages: list[Document] = [{"$match": _filter(span)}, {"$limit": limit}, {"$count": "jobs"}]
        found = self.connection.aggregate("jobs", *stages, index="by_state")
        return found[0]["jobs"] if found else 0

    def dates(self, span: Span, ranks: Sequence[int]) -> list[int]:
        at_ranks = {"$map": {"input": ranks, "in": {"$arrayElemAt": ["$at", "$$this"]}}}
        found = self.connection.aggregate(
            "jobs",
            {"$match": _filter(span)},
            {"$sort": {"at": 1}},
            {"$limit": ranks[-1] + 1},
            {"$group": {"_id": None, "at": {"$push": "$at"}}},
            {"$project": {"at": at_ranks}},
            index="by_state",
        )
        return [at for dates in found for at in dates["at"] if at is not None]


def _range(query: PageQuery) -> tuple[str, Document]:
    """The index, and the conditions on it."""
    where: Document = {"at": {"$gte": query.first, "$lte": query.last}}
    beyond, within = ("$lt", "$gte") if query.backwards else ("$gt", "$lte")
    ids = {beyond: query.after_id, within: query.end_id}
    if ids := {test: job_id for test, job_id in ids.items() if job_id is not None}:
        where = {"at": query.first, "_id": ids}
    if isinstance(query.where, str):
        return "by_lane", where | {"lane": query.where}
    queue, state = query.where
    return "by_state", where | {"queue": queue, "state": state}


def _filter(span: Span) -> Document:
    queue, state, first, last = span
    return {"queue": queue, "state": state, "at": {"$gte": first, "$lte": last}}
