"""Making an enqueue follow `transaction.atomic`."""

from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from duly.api.core import Core
from duly.api.sending import Ambient, Parcel, store_parcel
from duly.interop.django.sandbox import under_test
from duly.model.errors import Error


class Transactions(Ambient):
    def __init__(self, core: Core, alias: str | None) -> None:
        self._core = core
        self.alias = alias  # Of the database that is also the store, if one is.

    def take(self, parcel: Parcel) -> bool:
        if under_test():
            self._take_in_test(parcel)
            return True
        if parcel.connection is not None:
            return False
        busy = [each for each in connections.all(initialized_only=True) if _in_transaction(each)]
        if [each.alias for each in busy] == [self.alias]:
            store_parcel(self._core, parcel, busy[0])
            return True
        return self._defer(parcel, busy)

    async def atake(self, parcel: Parcel) -> bool:
        if parcel.connection is not None and not under_test():
            return False
        # The thread that the ORM would use, which holds the transaction of any sync caller.
        return await sync_to_async(self.take)(parcel)

    def _take_in_test(self, parcel: Parcel) -> None:
        for entry in parcel.entries:
            entry.away = False  # A queue's broker is as real as the store.
        # A TestCase never commits, so a job that waited for that would never be seen.
        committing = [
            each
            for each in connections.all(initialized_only=True)
            if not any(block._from_testcase for block in each.atomic_blocks)
        ]
        if not self._defer(parcel, committing):
            store_parcel(self._core, parcel, None)

    def _defer(self, parcel: Parcel, candidates: list[Any]) -> bool:
        """Store it once every one of these that is in an atomic block has committed."""
        awaited = {each.alias for each in candidates if each.in_atomic_block}

        def committed(alias: str) -> None:
            awaited.discard(alias)
            if awaited:
                return
            try:
                store_parcel(self._core, parcel, None)
            except Error as error:
                error.add_note(
                    "The transaction did commit. Its later jobs and on_commit callbacks "
                    "were skipped."
                )
                raise

        for alias in awaited:
            connections[alias].on_commit(partial(committed, alias))
        return bool(awaited)


def _in_transaction(connection: Any) -> bool:
    # Not get_autocommit(), which would connect.
    return connection.in_atomic_block or not (
        connection.connection is None or connection.autocommit
    )
