"""One try at a call: its session, and the deadline that each of its requests keeps to."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from typing import Any

import pymongo
from pymongo import ReadPreference, WriteConcern
from pymongo.client_session import ClientSession
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

Document = dict[str, Any]

DURABLE = WriteConcern("majority", j=True)
LEAST_WAIT = 0.25
_SLOWEST_TRANSFER = 8e6  # Bytes a second.
_SLOWEST_DOCUMENT = 0.0003  # Seconds.
_BATCH = 100_000  # By default the first is 101, and the rest cost another round trip.


class Link:
    def __init__(self, database: Database[Document], namespace: str, deadline: float) -> None:
        self.database = database
        self.committing = False  # From the commit of a write on, a failure leaves it in doubt.
        self._namespace = namespace
        self._deadline = deadline
        self._session: ClientSession | None = None

    def collection(self, name: str) -> Collection[Document]:
        return self.database[f"duly_{self._namespace}.{name}"]

    def limit(self) -> AbstractContextManager[None]:
        # Never nothing: the time may have gone to a job that held the GIL, and not to the server.
        return pymongo.timeout(max(self._deadline - time.monotonic(), LEAST_WAIT))

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[None]:
        with self.limit():
            self._session = session = self.database.client.start_session(causal_consistency=False)
        try:
            concern = DURABLE if writes else WriteConcern(1)
            session.start_transaction(ReadConcern("snapshot"), concern, ReadPreference.PRIMARY)
            yield
            self.committing = writes
            with self.limit():
                session.commit_transaction()
        finally:
            self._session = None
            with suppress(PyMongoError), pymongo.timeout(LEAST_WAIT):
                session.end_session()  # Aborts what was not committed.

    def find(
        self,
        name: str,
        where: Document,
        fields: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        index: str | None = None,
        order: str = "",
        backwards: bool = False,
        skip: int = 0,
        limit: int | None = None,
    ) -> list[Document]:
        if limit == 0:  # To MongoDB that means no limit.
            return []
        cursor = self.collection(name).find(
            where,
            fields,
            skip,
            limit or 0,
            sort=[(field, -1 if backwards else 1) for field in order.split()] or None,
            hint=index,
            batch_size=_BATCH,
            session=self._session,
        )
        found: list[Document] = []
        while True:
            with self.limit():
                some = list(islice(cursor, 16))
            found += some
            if len(some) < 16:
                return found
            self.allow_for(some)

    def aggregate(self, name: str, *stages: Document, index: str = "_id_") -> list[Document]:
        with self.limit():
            run = self.collection(name).aggregate
            return list(run(list(stages), self._session, hint=index, batchSize=_BATCH))

    def write(self, name: str, requests: Sequence[Any]) -> None:
        if requests:
            with self.limit():
                self.collection(name).bulk_write(requests, session=self._session)

    def allow_for(self, documents: Sequence[Document]) -> None:
        size = sum(len(d.get("payload", "")) + len(d.get("trail", "")) for d in documents)
        self._deadline += size / _SLOWEST_TRANSFER + len(documents) * _SLOWEST_DOCUMENT
