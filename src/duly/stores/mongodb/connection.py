"""The requests of one call, all within its deadline."""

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

from duly.stores import server

Document = dict[str, Any]

DURABLE = WriteConcern("majority", j=True)
CLOSE_TIMEOUT = 0.25  # Seconds, for an abort or for closing the client.
_DOCUMENT_COST = 2500  # Handling a document takes as long as sending this many bytes.
_BATCH = 100_000  # By default, more than 101 documents cost a second round trip.


class MongoConnection(server.Connection):
    """Stands for one slot in the driver's pool, which manages the sockets itself."""

    def __init__(self, database: Database[Document], namespace: str) -> None:
        self.database = database
        self.committing = False  # From the commit of a write on, a failure leaves it in doubt.
        self._namespace = namespace
        self._session: ClientSession | None = None

    def close(self) -> None:
        pass

    def collection(self, name: str) -> Collection[Document]:
        return self.database[f"duly_{self._namespace}.{name}"]

    def limit(self) -> AbstractContextManager[None]:
        return pymongo.timeout(self.time_left())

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
            with suppress(PyMongoError), pymongo.timeout(CLOSE_TIMEOUT):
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
            self.allow_for_documents(some)

    def aggregate(self, name: str, *stages: Document, index: str = "_id_") -> list[Document]:
        with self.limit():
            run = self.collection(name).aggregate
            return list(run(list(stages), self._session, hint=index, batchSize=_BATCH))

    def write(self, name: str, requests: Sequence[Any]) -> None:
        if requests:
            with self.limit():
                self.collection(name).bulk_write(requests, session=self._session)

    def allow_for_documents(self, documents: Sequence[Document]) -> None:
        size = sum(
            len(d.get(field, "")) for d in documents for field in ("payload", "trail", "body")
        )
        self.allow_for(size + len(documents) * _DOCUMENT_COST)
