"""The row operations of a transaction that writes.

MongoDB has no locking read. A transaction reads from a snapshot, and fails if it writes a document
that another has written since. So a condition holds at the commit only if its document is written.
"""

from collections.abc import Sequence
from itertools import zip_longest
from operator import itemgetter

from msgspec.structs import asdict

from duly.model.changes import Contents, CountDown, Drop, Group, OnJob, Put
from duly.model.ids import new_id
from duly.model.jobs import StoredJob
from duly.stores.mongodb.connection import Document, MongoConnection
from duly.stores.mongodb.history import MongoHistoryTable
from duly.stores.mongodb.reader import MongoReader
from duly.stores.mongodb.table import Table
from duly.stores.tables import interpreter
from duly.stores.tables.transaction import NEW_COLUMNS, JobRow, NewRow, Writer

# The ids of receipts, besides each sender's: an owner's last exchange, and the folded counts.
EXCHANGE_RECEIPT = "turn/"
_FOLDED_RECEIPT = "upkeep"

_ROW_FIELDS = ("_id", "version", "state", "queue", "owner", "due", "at", "expires", "ending")
_row_values = itemgetter(*_ROW_FIELDS)
_NEW_FIELDS = NEW_COLUMNS.split(", ")[1:]


class MongoWriter(MongoReader, Writer):
    READS_SNAPSHOT = True

    def __init__(self, connection: MongoConnection, now: int) -> None:
        super().__init__(connection, now)
        self.jobs = Table(connection, "jobs", _ROW_FIELDS)
        self.owners = Table(connection, "owners")
        self.receipts = Table(connection, "receipts")

    def apply_each(self, groups: Sequence[Group], owner: str = "") -> list[bool]:
        """Reads all the jobs that the groups name in one request, and their records in another."""
        changes = [change for group in groups for change in group]
        ids = [change.id for change in changes if isinstance(change, OnJob)]
        for job in self.lock_jobs(ids).values():
            changes += interpreter.parse_finalizers(job.finalizers)
        self.records.load(c.key for c in changes if isinstance(c, Put | Drop | CountDown))
        return [interpreter.apply(self, group, owner) for group in groups]

    def write_receipt(self, key: str, **fields: object) -> None:
        """Each holds its writer's share of the counts, so that writers share no counter."""
        self._add_counts(self.receipts.get(key) or {})
        changes = self.count_changes.items()
        counts = [{"queue": queue, "state": state, "jobs": n} for (queue, state), n in changes if n]
        self.receipts.put(key, counts=counts, **fields)
        self.count_changes.clear()

    def fold_receipts(self, limit: int) -> None:
        """Delete some that have expired. Their counts, and this transaction's, go into one."""
        # Through an index, since a server can be set to forbid table scans.
        expired = self.receipts.find({"expires": {"$lte": self.now}}, index="_id_", limit=limit)
        for receipt in expired:
            self._add_counts(receipt)
            self.receipts.remove(receipt["_id"])
        if expired or self.count_changes:
            self.write_receipt(_FOLDED_RECEIPT)

    def flush(self) -> None:
        for table in (self.records, self.owners, self.jobs):
            table.flush()
        history = MongoHistoryTable(self.connection)
        if self.appended:
            history.append(self.appended, self.now)
        self.receipts.flush(history.pending)

    def first_jobs(self, lanes: Sequence[str], limit: int) -> list[list[tuple[int, str]]]:
        self.jobs.flush()
        return super().first_jobs(lanes, limit)

    def first_records(self, spans: Sequence[tuple[str, str]], limit: int) -> list[dict[str, str]]:
        self.records.flush()
        return super().first_records(spans, limit)

    def lock_jobs(self, ids: Sequence[str], wait: bool = True) -> dict[str, JobRow]:
        self.jobs.load(ids)
        return {job["_id"]: JobRow(*_row_values(job)) for job in map(self.jobs.get, ids) if job}

    def lock_lane(self, lane: str, limit: int, wait: bool = True) -> list[JobRow]:
        found = self.jobs.find({"lane": lane}, index="by_lane", order="at _id", limit=limit)
        return [JobRow(*_row_values(job)) for job in found]

    def lock_expired(self, limit: int) -> tuple[list[JobRow], list[str]]:
        expired = {"expires": {"$gte": 0, "$lte": self.now}}
        jobs = self.jobs.find(expired, index="by_expiry", limit=limit)
        records = self.records.find(expired, index="by_expiry", limit=limit)
        return [JobRow(*_row_values(job)) for job in jobs], [record["_id"] for record in records]

    def lock_lease(self, owner: str) -> int | None:
        found = self.owners.get(owner)
        return found["expires"] if found and not found["revoked"] else None

    def lock_record(self, key: str, wait_for_insert: bool = True) -> str | None:
        return self.value(key)

    def insert_jobs(self, rows: Sequence[NewRow]) -> None:
        for job_id, *values in rows:
            fields = dict(zip(_NEW_FIELDS, values, strict=True))
            self.jobs.put(job_id, owner="", expires=None, **fields)

    def update_job(self, job: JobRow, lane: str, meta: str | None) -> None:
        fields = {"state": job.state, "due": job.due, "at": job.at, "lane": lane}
        if (stored := self.jobs.get(job.id)) and stored["ending"] != job.finalizers:
            fields["ending"] = job.finalizers
        if meta is not None:
            fields["trail"] = meta
        if job.state == "running":  # So that this conflicts with the revoking of the lease.
            self.receipts.put(EXCHANGE_RECEIPT + job.owner)
        self.jobs.put(job.id, owner=job.owner, expires=job.expires, **fields)

    def rewrite_job(self, job: JobRow, contents: Contents) -> None:
        stored = self.jobs.get(job.id) or {}
        self.jobs.put(job.id, version=stored["version"], **asdict(contents))

    def unblock_jobs(self, ids: Sequence[str]) -> None:
        for job_id in ids:
            self.jobs.put(job_id, state="ready", lane="", due=self.now, at=self.now)

    def transfer_jobs(self, ids: Sequence[str], lane: str) -> None:
        for job_id in ids:
            self.jobs.put(job_id, lane=lane)

    def delete_job(self, job_id: str) -> None:
        self.jobs.remove(job_id)

    def put_record(self, key: str, value: str, expires: int | None, absent: bool) -> None:
        self.records.put(key, value=value, expires=expires)

    def update_record(self, key: str, value: str) -> None:
        self.records.put(key, value=value)

    def delete_record(self, key: str, absent: bool = False) -> None:
        if absent:  # Only a write keeps others from adding it before the commit.
            self.records.put(key)
            self.records.flush()
        self.records.remove(key)

    def delete_records(self, start: str, stop: str) -> Sequence[str]:
        self.records.flush()
        where = {"_id": {"$gte": start, "$lt": stop}}
        self.records.remember(
            found := self.connection.find("records", where, ["_id"], index="_id_")
        )
        keys = [record["_id"] for record in found]
        for key in keys:
            self.records.remove(key)
        return keys

    def keep_lock(self, job: JobRow) -> None:
        self.jobs.put(job.id, version=job.version, lock=new_id())

    def revoke_lease(self, owner: str) -> None:
        if not self.owners.get(owner):
            return
        # An exchange only reads the lease, so write its receipt to conflict with one under way.
        receipt = EXCHANGE_RECEIPT + owner
        if self.jobs.find({"owner": owner}, index="by_owner", limit=1):
            self.owners.put(owner, revoked=True)
            self.receipts.put(receipt)
        else:
            self.owners.remove(owner)
            self.receipts.put(receipt, number=0, held=[], claimed=[], expires=self.now)

    def promote(self, queue: str, limit: int) -> None:
        due = {"queue": queue, "state": "scheduled", "at": {"$lte": self.now}}
        for job in self.jobs.find(due, index="by_state", order="at _id", limit=limit):
            # It keeps its version, since it already read as ready.
            self.jobs.put(job["_id"], state="ready", version=job["version"])
            self.track(queue, "scheduled", "ready")
        self.jobs.flush()

    def top_priority(self, queue: str, below: int) -> tuple[int, str] | None:
        ready = {"queue": queue, "state": "ready", "priority": {"$lt": below}}
        return self._lowest(ready, backwards=True)

    def start_jobs(
        self, owner: str, queue: str, top: tuple[int, str], last_tenant: str, limit: int
    ) -> tuple[list[StoredJob], bool]:
        priority, final_tenant = top
        ready = {"queue": queue, "state": "ready", "priority": priority}
        tenants = self._next_tenants(ready, last_tenant, limit) if final_tenant else [""]
        self.jobs.remember(jobs := self._round_robin(ready, tenants, limit))
        for job in jobs:
            self.jobs.put(job["_id"], state="running", at=self.now, owner=owner)
        self.track(queue, "ready", "running", len(jobs))
        return [self.job(job) for job in jobs], False

    def next_due(self, queues: Sequence[str]) -> int | None:
        self.jobs.flush()
        later = {"queue": {"$in": queues}, "state": "scheduled", "at": {"$gt": self.now}}
        found = self.connection.find("jobs", later, ["at"], index="by_state", order="at", limit=1)
        return found[0]["at"] if found else None

    def _add_counts(self, receipt: Document) -> None:
        for count in receipt.get("counts", ()):
            self.track(count["queue"], None, count["state"], count["jobs"])

    def _lowest(self, where: Document, backwards: bool = False) -> tuple[int, str] | None:
        """The priority and tenant that sort first among these ready jobs, or last."""
        order = "priority tenant"
        found = self.connection.find(
            "jobs", where, order.split(), index="by_turn", order=order, backwards=backwards, limit=1
        )
        return (found[0]["priority"], found[0]["tenant"]) if found else None

    def _next_tenants(self, ready: Document, last: str, limit: int) -> list[str]:
        """Those that have a job, starting after the last one served and wrapping round."""
        tenants: list[str] = []
        for names in ({"$gt": last}, {"$lte": last}):
            while len(tenants) < limit and (first := self._lowest(ready | {"tenant": names})):
                tenants.append(first[1])
                names["$gt"] = first[1]
        return tenants

    def _round_robin(self, ready: Document, tenants: list[str], count: int) -> list[Document]:
        """Reads only the jobs that it returns, since each may be large."""
        jobs: list[Document] = []
        waiting = dict.fromkeys(tenants, 0)  # In order of turn, with how many each has had.
        while waiting and (left := count - len(jobs)):
            share = max(1, left // len(waiting))
            shares = []
            for tenant in list(waiting)[:left]:
                where, had = ready | {"tenant": tenant}, waiting.pop(tenant)
                some = self.connection.find(
                    "jobs", where, index="by_turn", order="at _id", skip=had, limit=share
                )
                shares.append(some)
                if len(some) == share:
                    waiting[tenant] = had + share
            jobs += [job for turn in zip_longest(*shares) for job in turn if job]
        return jobs
