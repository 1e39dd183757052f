"""Relays, in workers and the autoscaler, the rows that an enqueuing process left behind."""

import os
import socket
import time

from django.db import Error as DatabaseError
from django.db import connections

from duly.client.core import Core
from duly.interop.django.outbox.relay import Relay, describe_bad_row
from duly.interop.django.outbox.table import (
    NoTable,
    Table,
    outbox_aliases,
    outside_transactions,
    separate_connection,
)
from duly.interop.django.sandbox import under_test
from duly.model.changes import Put
from duly.model.errors import Error
from duly.model.ids import new_id
from duly.model.keys import DJANGO_POLLER
from duly.model.signature import digest
from duly.model.units import plural, spell
from duly.stores.urls import is_loopback

_POLL, _LEASE = 0.4, 1.2
_AFTER_DATABASE_FAILURE = 2.0  # Longer than the lease, so that one who can connect takes over.
_AFTER_STORE_FAILURE = 1.0
_POLL_WHEN_UNUSED = 30.0
_STUCK = 10.0
_MOST_ERRORS = 10


class Poller:
    """One database's feed. Only the process with the lease polls it, and keeps a connection."""

    def __init__(self, core: Core, alias: str, is_unused: bool) -> None:
        self._core = core
        self._alias = alias
        self._is_unused = is_unused  # It is the store, so only earlier settings left rows here.
        self._relay = Relay(core)
        self._token = new_id()
        self._leading = False
        self._connection: object = None

    def step(self) -> float:
        if under_test() or self._alias not in outbox_aliases():
            return _POLL_WHEN_UNUSED
        if connections[self._alias] is not self._connection:  # Each feed has its own thread.
            for alias in outbox_aliases():
                connections[alias] = separate_connection(alias)
            self._connection = connections[self._alias]
        try:
            pause, polls = _POLL, self._is_unused or self._take_lease()
        except Error:  # The supervisor logs the outage. Poll, to log any jobs that wait.
            pause, polls, self._leading = _AFTER_STORE_FAILURE, True, False
        try:
            if polls and self._relay.move_page(self._alias):
                return 0
        except NoTable as error:
            pause = _AFTER_DATABASE_FAILURE
            if self._alias == "default" and not self._is_unused:  # Others may never be migrated.
                self._relay.log_error("table", str(error))
        except DatabaseError as error:
            pause = _AFTER_DATABASE_FAILURE
            self._relay.log_error("database", f"The outbox of {self._alias!r} is stuck. {error}")
        except Error as error:
            self._relay.log_error(
                "store", f"Jobs or signals are waiting in the outbox of {self._alias!r}. {error}"
            )
        for connection in connections.all(initialized_only=True):
            if not (self._leading and pause == _POLL and connection.alias == self._alias):
                connection.close()
        return _POLL_WHEN_UNUSED if self._is_unused else pause

    def _take_lease(self) -> bool:
        """The lease only saves work. Relays that overlap are safe without it."""
        store, key, token = self._core.store, self._lease_key(), f"{os.getpid()} {self._token}"
        owner = token if self._leading else store.record(key)
        self._leading = owner in (None, token) and store.apply([Put(key, token, _LEASE, owner)])
        return self._leading

    def _lease_key(self) -> str:
        entry = connections.settings[self._alias]
        host = str(entry["HOST"])
        if not host or host.startswith("/") or is_loopback(host):
            host = socket.gethostname()  # Each machine may have a database of its own.
        place = [self._alias, host, str(entry["PORT"]), str(entry["NAME"])]
        return DJANGO_POLLER + digest({"": place}, None)


def outbox_warnings(namespace: str, is_unused: bool) -> list[str]:
    """For `duly doctor`. Each ends in its fix."""
    found = []
    with outside_transactions():
        for alias in outbox_aliases():
            table = Table(alias, namespace)
            try:
                (jobs, since), errors = table.backlog(), table.errors(_MOST_ERRORS)
            except NoTable as error:
                found += [] if is_unused else [str(error)]
                continue
            except DatabaseError as error:
                reason = " ".join(str(error).split()).rstrip(".")
                found.append(f"The outbox of {alias!r} can't be read: {reason}. Check DATABASES.")
                continue
            found += [describe_bad_row(alias, *error) for error in errors]
            if (age := time.time() - since) > _STUCK:
                found.append(
                    f"The outbox of the database {alias!r} holds {plural(jobs, 'job')}, the first "
                    f"enqueued {spell(age)} ago. Start a worker or the autoscaler, or if one is "
                    "up, see its log for what it can't reach."
                )
    return found
