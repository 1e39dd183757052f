"""One connection, on which every wait has a deadline."""

import ssl
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import pymysql
from pymysql.constants import CLIENT, CR, ER, FIELD_TYPE
from pymysql.converters import conversions

from duly.runtime.greenlets import require_shared_sockets
from duly.stores.server import MissingTables, SocketConnection, refused, unreachable
from duly.stores.tls import EXPIRED, WRONG_NAME

IDLE_TIMEOUT = 600  # Seconds. It replaces the server's wait_timeout, which may be too short.
_NOWAIT = 3572
# A deadlock, a lock time-out or a lost race: a retry may succeed.
_CONTENDED = {ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.DUP_ENTRY, ER.CHECKREAD, _NOWAIT}
_READ_ONLY = {ER.OPTION_PREVENTS_STATEMENT, 1792, 1836}
_GOING_AWAY = {ER.SERVER_SHUTDOWN, ER.QUERY_INTERRUPTED, ER.CON_COUNT_ERROR, 1180, 1927, 4031}
_DENIED = {ER.ACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR, ER.BAD_DB_ERROR, 1698}
USE_THE_PRIMARY = "It is read-only: point the URL at the primary."
LARGER_PACKETS = "Raise its max_allowed_packet to 16M."
LOG_ROWS = "Set its binlog_format to ROW or MIXED."
_ADVICE = {
    **dict.fromkeys(_READ_ONLY, USE_THE_PRIMARY),
    **dict.fromkeys(_DENIED, "Check the URL's user, password and database."),
    ER.LOCK_WAIT_TIMEOUT: "Another transaction holds a lock on Duly's tables.",
    ER.TABLEACCESS_DENIED_ERROR: "Grant this user what docs/mysql.md lists.",
    ER.NET_PACKET_TOO_LARGE: LARGER_PACKETS,
    ER.RECORD_FILE_FULL: "Free some disk space.",
    1665: LOG_ROWS,
}
# Each of these can have another default on the server, or be changed by its init_connect.
_SESSION = f"""SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION';
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET SESSION innodb_lock_wait_timeout = 2, lock_wait_timeout = 2, wait_timeout = {IDLE_TIMEOUT},
        autocommit = 1, completion_type = 'NO_CHAIN', unique_checks = 1, sql_safe_updates = 0,
        sql_select_limit = {2**64 - 1}, max_join_size = {2**64 - 1}, sql_big_selects = 1;
    SELECT @@max_allowed_packet"""


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


class MysqlConnection(SocketConnection):
    largest_request = 1024  # The lowest max_allowed_packet, until the real one is read.

    def __init__(self, options: dict[str, Any]) -> None:
        require_shared_sockets()
        try:
            self._connection: Any = pymysql.connect(
                **options,
                charset="utf8mb4",
                autocommit=True,
                client_flag=CLIENT.MULTI_STATEMENTS,
                conv=conversions | {FIELD_TYPE.VAR_STRING: _text},
                program_name="duly",
                connect_timeout=2,
                read_timeout=4,
                write_timeout=4,
            )
        except (pymysql.MySQLError, OSError) as error:
            raise _explain(error, False) from None
        [(self.largest_request,)] = self.ask(_SESSION)

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def close(self) -> None:
        with suppress(pymysql.MySQLError):  # The driver has closed one that broke.
            self._connection._write_timeout = 0.01
            self._connection.close()

    def literal(self, value: object) -> str:
        return f"X'{value.hex()}'" if type(value) is bytes else str(self._connection.escape(value))

    def ask(self, sql: str, commits: bool = False, ignoring: Container[int] = ()) -> Sequence[Any]:
        """Runs several statements in one round trip, and returns the last one's rows."""
        reusable, self.reusable = self.reusable, False
        request = sql.encode()
        if len(request) + 2 > self.largest_request:
            # The server would hang up, often before its reason could be read.
            reason = f"a request of {len(request):,} bytes is too large"
            raise refused(reason, LARGER_PACKETS, selective=True)
        cursor = self._connection.cursor()
        self.allow_for(len(request))
        try:
            self._set_time_limit()
            cursor.execute(request)
            self._set_time_limit()
            while cursor.nextset():
                self._set_time_limit()
        except (pymysql.MySQLError, OSError) as error:
            if not (isinstance(error, pymysql.MySQLError) and error.args[0] in ignoring):
                raise _explain(error, commits) from None
            self.reusable = reusable
            return ()
        self.reusable = reusable
        return cursor.fetchall() or ()

    def _set_time_limit(self) -> None:
        self._connection._read_timeout = self._connection._write_timeout = self.time_left()


def _explain(error: Exception, commits: bool) -> Exception:
    code, reason = error.args if len(error.args) == 2 else (0, error)
    if not isinstance(error, pymysql.MySQLError):
        code = 0
    if code == ER.NO_SUCH_TABLE:
        return MissingTables(reason)
    if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
        return refused(reason, _about_certificate(cause.verify_code))
    if not code or code in _GOING_AWAY or CR.CR_ERROR_FIRST <= code < 3000:
        return unreachable(reason or "the connection was lost", uncertain=commits)
    advice = _ADVICE.get(code, "Check the server's log.")
    return refused(reason, advice, code in _CONTENDED | _READ_ONLY, selective=code in _CONTENDED)


def _about_certificate(code: int) -> str:
    if code in WRONG_NAME:
        return (
            "Use a name that its certificate lists. The ones that MySQL makes for itself list "
            "none: for those, give ssl_ca with ssl_mode=verify_ca."
        )
    if code in EXPIRED:
        return "Renew its certificate, or correct this machine's clock."
    return "Give its authority's certificate as ssl_ca in the URL."
