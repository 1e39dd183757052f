"""Moves rows from the outbox to the store, a page at a time."""

import heapq
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby

from django.db import Error as DatabaseError

from duly.client.core import Core
from duly.interop.django.outbox import delivery
from duly.interop.django.outbox.delivery import LoadedRow
from duly.interop.django.outbox.rows import Row, unpack
from duly.interop.django.outbox.table import NoTable, Table, drop_if_broken, outbox_aliases
from duly.model.changes import Put
from duly.model.errors import Corrupt, Unavailable
from duly.model.jobs import storable
from duly.model.keys import DJANGO_PROBE
from duly.runtime.logs import logger

PAGE_ROWS, _PAGE_JOBS, _PAGE_BYTES = 100, 2000, 8 * 2**20
_RETRY_BAD_ROW = 30
_LONGEST_TRANSACTION = 7 * 86400
_LOG_AGAIN = 60
_SKIP_BY = ("key", "group", "broker_queue")  # The columns whose values can be backed off.


class Relay:
    """Any number may run at once. Its thread's connections must be outside any transaction."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._skip_until: dict[tuple[str, str], float] = {}  # Until when to skip a column's value.
        self._logged: dict[str, float] = {}

    def table(self, alias: str) -> Table:
        return Table(alias, self._core.namespace)

    def move_page(self, alias: str, only: Mapping[str, Collection[str]] | None = None) -> list[Row]:
        """Relays a page of rows, and returns it. Raises if the store or the database fails."""
        read_at = time.time()
        if not (page := self._page(alias, only or {})):
            return []
        batch = self._read(self._committed(page))
        if batch:
            delivery.set_times(self._core, batch)
        arrived: list[LoadedRow] = []
        try:
            for _, alike in groupby(batch, lambda loaded: delivery.destination(self._core, loaded)):
                arrived += self._deliver(list(alike), read_at)
        finally:
            self._delete(loaded.row for loaded in arrived)
        if arrived:
            delivery.expire_markers(self._core, arrived)
        return page

    def log_error(self, subject: str, message: str) -> None:
        """Logs it at once, and then once a minute while it lasts."""
        now = time.monotonic()
        self._logged = {it: at for it, at in self._logged.copy().items() if now - at < _LOG_AGAIN}
        if subject not in self._logged:
            self._logged[subject] = now
            logger.error(message)

    @contextmanager
    def unless_unreadable(self, alias: str) -> Iterator[None]:
        """Skips an outbox that is missing or down, so that it doesn't delay the others' jobs."""
        try:
            yield
        except NoTable:
            return
        except DatabaseError as error:
            drop_if_broken(alias)
            self._skip_until["alias", alias] = time.monotonic() + 5
            self.log_error(
                f"order in {alias}",
                f"The outbox of {alias!r} can't be read, so handles miss the jobs that wait there, "
                f"and later jobs of their groups may pass them. {error}",
            )

    def readable_aliases(self) -> list[str]:
        skipped = self._skipped()["alias"]
        return [alias for alias in outbox_aliases() if alias not in skipped]

    def is_committed(self, row: Row) -> bool:
        """Whether every other database that it waits for has committed its copy."""
        return all(self.table(alias).ids_of([row.key]) for alias in set(row.aliases) - {row.alias})

    def _page(self, alias: str, only: Mapping[str, Collection[str]]) -> list[Row]:
        skip = {column: values for column, values in self._skipped().items() if column != "alias"}
        found = [self.table(alias).due(PAGE_ROWS, only, skip)]
        # A group's earlier jobs may be waiting in another database.
        groups = {row.group for row in found[0] if row.group}
        for other in set(self.readable_aliases()) - {alias} if groups else ():
            with self.unless_unreadable(other):
                found.append(self.table(other).due(PAGE_ROWS, {"group": groups}, skip))
        page: dict[str, Row] = {}
        jobs = size = 0
        for row in heapq.merge(*found, key=lambda row: row.created):
            page.setdefault(row.key, row)
            jobs, size = jobs + row.jobs, size + row.size
            if len(page) >= PAGE_ROWS or jobs >= _PAGE_JOBS or size >= _PAGE_BYTES:
                break
        return list(page.values())

    def _committed(self, page: list[Row]) -> list[Row]:
        """Leaves out a row that waits for several databases, unless each has committed its copy."""
        committed = []
        for row in page:
            try:
                is_complete = self.is_committed(row)
            except Exception as error:
                for alias in outbox_aliases():
                    drop_if_broken(alias)
                self._postpone(row, f"Its copies in other databases can't be read: {error}")
                continue
            if is_complete:
                committed.append(row)
            elif time.time() < (last := row.created + _LONGEST_TRANSACTION):
                # The copy that commits last will find this one. If none does, it was a rollback.
                self.table(row.alias).postpone(row, last)
            else:
                self.table(row.alias).delete([row.id])
        return committed

    def _read(self, rows: list[Row]) -> list[LoadedRow]:
        bodies = {
            alias: self.table(alias).bodies([row for row in rows if row.alias == alias])
            for alias in {row.alias for row in rows}
        }
        batch = []
        for row in rows:
            if row.id in bodies[row.alias]:  # Otherwise another relay has just finished with it.
                row.body = bodies[row.alias][row.id]
                try:
                    batch.append(LoadedRow(row, unpack(row)))
                except Corrupt as error:
                    self._postpone(row, str(error))
        return batch

    def _deliver(self, batch: list[LoadedRow], read_at: float) -> list[LoadedRow]:
        skipped = self._skipped()
        batch = [it for it in batch if not any(getattr(it.row, c) in skipped[c] for c in _SKIP_BY)]
        if not batch or time.time() - read_at > delivery.READ_TTL:
            return []
        started = time.monotonic()
        try:
            arrived = delivery.deliver(self._core, batch)
        except Exception as error:
            # If the store takes no writes at all, one of these raises and ends the page.
            self._core.store.require_durable()
            self._core.store.apply([Put(DJANGO_PROBE, "", 1)])
            row, is_transient = batch[0].row, isinstance(error, Unavailable)
            if is_transient and (queue := delivery.destination(self._core, batch[0])[0]):
                self._back_off("broker_queue", queue, started)
                self.log_error(queue, f"Jobs for {queue} are waiting in the outbox. {error}")
            elif len(batch) > 1:  # One by one, to find the row that fails.
                return [done for loaded in batch for done in self._deliver([loaded], read_at)]
            elif is_transient:
                self._back_off_row(row, started)
                self.log_error(row.key, f"{row.label} is waiting in the outbox. {error}")
            else:
                self._postpone(row, f"It was refused: {error}")
            return []
        keys = {loaded.row.key for loaded in arrived}
        for loaded in batch:
            if loaded.row.key not in keys:
                self._back_off_row(loaded.row, started)
        return arrived

    def _delete(self, rows: Iterable[Row]) -> None:
        ids: dict[str, list[int]] = defaultdict(list)
        for row in rows:
            ids[row.alias].append(row.id)
            for other in set(row.aliases) - {row.alias}:
                ids[other] += self.table(other).ids_of([row.key]).values()
        for alias, some in ids.items():
            self.table(alias).delete(some)

    def _postpone(self, row: Row, reason: str) -> None:
        reason = storable(reason, 1000)
        self.log_error(row.key, describe_bad_row(row.alias, row.id, reason))
        self.table(row.alias).postpone(row, time.time() + _RETRY_BAD_ROW, reason)

    def _back_off_row(self, row: Row, started: float) -> None:
        """The rest of its group waits with it."""
        self._back_off(*(("group", row.group) if row.group else ("key", row.key)), started)

    def _back_off(self, column: str, value: str, started: float) -> None:
        # Back off in proportion to how long the failure took, as it kept the others waiting.
        now = time.monotonic()
        self._skip_until[column, value] = now + max(1, 3 * (now - started))

    def _skipped(self) -> dict[str, set[str]]:
        skipped: dict[str, set[str]] = defaultdict(set)
        for (column, value), until in self._skip_until.copy().items():
            if until > time.monotonic():
                skipped[column].add(value)
            else:
                self._skip_until.pop((column, value), None)
        return skipped


def describe_bad_row(alias: str, row_id: int, reason: str) -> str:
    return (
        f"Row {row_id} of duly_outbox in the database {alias!r} can't be relayed, so its jobs "
        f"or its signal are held up. {reason.rstrip('.')}. "
        "Fix that, or delete the row and make its call again."
    )
