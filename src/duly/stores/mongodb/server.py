"""Calls to a replica set, each retried until it succeeds or its time is up."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pymongo
from pymongo import MongoClient, ReadPreference
from pymongo.database import Database
from pymongo.errors import ConfigurationError, InvalidName, InvalidURI, PyMongoError
from pymongo.read_concern import ReadConcern

from duly.runtime.forks import PerProcess
from duly.runtime.greenlets import require_whole_patch
from duly.runtime.threads import join_all
from duly.stores import server
from duly.stores.backoff import Backoff
from duly.stores.mongodb import errors
from duly.stores.mongodb.connection import CLOSE_TIMEOUT, DURABLE, Document, MongoConnection
from duly.stores.mongodb.options import read_url, unreadable
from duly.stores.mongodb.stalled_transactions import LOOK_EVERY, StalledTransactions
from duly.stores.urls import redact

T = TypeVar("T")

_TIMEOUT = 4.0
_THREADS_END = 1.0  # The driver's threads look every half second whether they should.
# Short pauses, or a transaction that has lost before would keep losing to new ones.
_AFTER_CONFLICT = Backoff((0.01, 0.02, 0.04, 0.08), reserve=0.4)


class Server:
    def __init__(self, url: str, namespace: str) -> None:
        self.name = f"MongoDB at {redact(url)}"
        self._url, database = read_url(url)
        self._namespace = namespace
        self._app_name = f"duly {database} {namespace}"
        self.stalls = StalledTransactions(self._app_name)
        self._database = PerProcess(self._open_database)
        self._older_threads: set[threading.Thread] | None = None  # Than the client, if it has one.
        # The driver's pool is not fair, so under load some callers would never get a connection.
        self._calls = server.Server(self.name, self._connect)

    def run(self, work: Callable[[MongoConnection], T], timeout: float = _TIMEOUT) -> T:
        """The work must be safe to repeat."""
        return self._calls.run(lambda connection: self._retry_conflicts(connection, work), timeout)

    def close(self) -> None:
        self._calls.close()
        if (database := self._database.pop()) is not None:
            with suppress(PyMongoError), pymongo.timeout(CLOSE_TIMEOUT):
                database.client.close()

    def disconnect(self) -> None:
        self.close()
        older, self._older_threads = self._older_threads, None
        if older is not None:
            newer = set(threading.enumerate()) - older
            join_all((it for it in newer if it.name.startswith("pymongo_")), _THREADS_END)

    def _retry_conflicts(
        self, connection: MongoConnection, work: Callable[[MongoConnection], T]
    ) -> T:
        """MongoDB aborts the loser of a write conflict, where a SQL server would make it wait."""
        deadline, failures = connection.deadline, 0
        stop = min(time.monotonic() + LOOK_EVERY + _AFTER_CONFLICT.reserve, deadline)
        while True:
            connection.deadline, connection.committing = deadline, False
            try:
                return work(connection)
            except PyMongoError as error:
                explained = errors.explain(error, self.name, connection.committing)
                if explained.uncertain or not errors.is_contention(error):
                    connection.reusable = False  # Its client may have been closed.
                    raise explained from None
            failures += 1
            if not _AFTER_CONFLICT.wait(failures, stop):
                with suppress(PyMongoError):  # `warnings` says so, if the server never allows it.
                    self.stalls.end(connection)
                raise explained

    def _connect(self) -> MongoConnection:
        try:
            return MongoConnection(self._database(), self._namespace)
        except PyMongoError as error:
            raise errors.explain(error, self.name, False) from None

    def _open_database(self) -> Database[Document]:
        require_whole_patch()
        self._older_threads = self._older_threads or set(threading.enumerate())
        try:
            client: MongoClient[Document] = MongoClient(
                self._url,
                connect=False,
                appname=self._app_name,
                maxPoolSize=server.CONNECTIONS,
                maxIdleTimeMS=60_000,
                connectTimeoutMS=1800,  # It also bounds each of an SRV URL's two look-ups.
                serverMonitoringMode="poll",  # One connection to each member, and not two.
                heartbeatFrequencyMS=2000,
            )
            return client.get_default_database(
                "duly", None, ReadPreference.PRIMARY, DURABLE, ReadConcern("local")
            )
        except (InvalidURI, InvalidName, ValueError, OSError):
            raise unreadable(self._url) from None  # The driver's reason may quote the password.
        except ConfigurationError:
            if "+srv:" in self._url:  # A name server may be down.
                raise
            raise unreadable(self._url) from None
