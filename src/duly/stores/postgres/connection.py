"""One connection, driven through libpq so that every wait has a deadline.

Nothing outlives a transaction: no prepared statement, setting or lock. So it works the same
through a pooler that assigns a server connection for one transaction at a time.
"""

import logging
import select
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from duly.stores.postgres.options import enforce_ca
from duly.stores.protocol import OnWait
from duly.stores.server import MissingTables, SocketConnection, refused, unreachable

Request = tuple[bytes, Sequence[object]]

# A deadlock, a time-out or a lost race: nothing was written, and a retry may succeed.
_CONTENDED = {"40001", "40P01", "55P03", "57014", "23505"}
_BAD_VALUE = "22", "54"
_ADVICE = {
    "25006": "It is read-only: point the URL at the primary, "
    "or turn default_transaction_read_only off.",
    "42501": "Grant this user what docs/postgres.md lists, and migrate as the owner of the tables.",
    "53100": "Free some disk space.",
    "55P03": "Another transaction holds a lock on Duly's tables: look in pg_locks.",
}
_CHECK_TLS = "Check that the server offers TLS, and the URL's host, sslmode and sslrootcert."
_MISSING = {"3F000", "42P01", "42883"}


class PostgresConnection(SocketConnection):
    def __init__(self, options: dict[str, Any]) -> None:
        try:
            self._psycopg = psycopg.connect(**enforce_ca(options), autocommit=True)
        except psycopg.Error as error:
            reason = str(error).partition("\n")[0].rpartition("failed: ")[2]
            if "certificate" in reason or "SSL was required" in reason:
                raise refused(reason, _CHECK_TLS) from None
            if "password" in str(error) or "does not exist" in reason:
                raise refused(reason, "Check the URL's user, password and database.") from None
            raise unreachable(reason) from None
        self.checked = self._notify_failed = False
        self._libpq = self._psycopg.pgconn
        self.pid = self._libpq.backend_pid  # The server's, or a number that a pooler made up.
        self.version = self._libpq.server_version // 10000
        self._loader = Transformer(self._psycopg)
        self._libpq.enter_pipeline_mode()
        # Not a bound method: the cycle would keep a dropped connection's socket open.
        warned_by: set[str | None] = set()
        self._warned_by = warned_by
        self._psycopg.add_notice_handler(lambda notice: warned_by.add(notice.source_function))

    def fileno(self) -> int:
        return self._libpq.socket

    def close(self) -> None:
        self._psycopg.close()

    def ask(
        self,
        requests: Sequence[Request],
        meanwhile: OnWait = None,
        notifies: Sequence[Request] = (),
        writes: bool = False,
    ) -> list[PGresult]:
        """Sends them all in one round trip, and returns their results.

        Without a COMMIT, the server commits after it has sent the last result, and that can fail.
        That would look like a failed NOTIFY, so with `notifies` the requests must end in COMMIT.
        """
        self.reusable = False
        results: list[PGresult] = []
        try:
            for sql, values in (*requests, *notifies):
                sent = [v if v is None or type(v) is bytes else str(v).encode() for v in values]
                formats = [int(type(v) is bytes) for v in values]
                self._libpq.send_query_params(sql, sent, param_formats=formats)
                self.allow_for(sum(map(len, filter(None, sent))))
            self._libpq.pipeline_sync()
            while self._libpq.flush():
                self._await(select.POLLIN | select.POLLOUT)
            if meanwhile:
                meanwhile()
            while (result := self._next_result()).status != pq.ExecStatus.PIPELINE_SYNC:
                if result.status != pq.ExecStatus.FATAL_ERROR:
                    results.append(result)
                elif notifies and len(results) >= len(requests):
                    self._log_notify_failure(_explain(result, writes))
                else:
                    raise _explain(result, writes)
        except (psycopg.OperationalError, TimeoutError) as error:
            raise unreachable(str(error).partition("\n")[0], uncertain=writes) from None
        # If its wait for a standby is cancelled, a commit succeeds, with only a warning.
        if "SyncRepWaitForLSN" in self._warned_by:
            raise unreachable("its synchronous standby has not confirmed the write", uncertain=True)
        self.reusable = self._libpq.transaction_status == pq.TransactionStatus.IDLE
        return results[: len(requests)]

    def rows(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def notifications(self) -> set[str]:
        """The payloads of the notifications that have arrived."""
        payloads = set()
        self._libpq.consume_input()
        while notification := self._libpq.notifies():
            payloads.add(notification.extra.decode(errors="replace"))
        return payloads

    def _log_notify_failure(self, failure: Exception) -> None:
        if not self._notify_failed:
            self._notify_failed = True
            logging.getLogger("duly").warning(
                "The job is stored, but workers will find it only at their next poll: "
                f"asked to notify them, PostgreSQL {failure}"
            )

    def _next_result(self) -> PGresult:
        while True:
            while self._libpq.is_busy():
                self._await(select.POLLIN)
            if result := self._libpq.get_result():
                return result
            if self._libpq.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError("the connection was lost")

    def _await(self, events: int) -> None:
        if not self.ready(events, self.time_left()):
            raise TimeoutError("it did not answer in time")
        self._libpq.consume_input()


def _explain(result: PGresult, writes: bool) -> Exception:
    def field(name: pq.DiagnosticField) -> str:
        return (result.error_field(name) or b"").decode(errors="replace")

    code, reason = field(pq.DiagnosticField.SQLSTATE), field(pq.DiagnosticField.MESSAGE_PRIMARY)
    if code in _MISSING:
        return MissingTables(reason)
    # A server that is going away may have committed first.
    if not code or code.startswith(("08", "57P", "25P03", "25P04")):
        return unreachable(reason or "the connection was lost", uncertain=writes)
    advice = _ADVICE.get(code, "Check the server's log.")
    selective = code in _CONTENDED or code.startswith(_BAD_VALUE)
    return refused(reason, advice, code in _CONTENDED or code == "25006", selective)
