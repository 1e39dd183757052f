"""One AMQP connection with one channel. pika encodes the commands, and this moves the bytes.

pika's own connections won't do. They requeue whatever arrives after a consumer is cancelled, which
would count as a crash, and they need either a thread of their own or an adapter that is deprecated.
"""

import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from select import POLLIN, POLLOUT
from typing import Any

from pika import frame, spec

from duly.brokers.rabbitmq.errors import BrokerError, ChannelClosed, ConnectionClosed
from duly.runtime.greenlets import is_ready

FRAME_MAX = 131072
HEARTBEAT: bytes = frame.Heartbeat().marshal()

_METHOD, _HEADER, _BODY, _END = 1, 2, 3, b"\xce"
_FRAME = struct.Struct(">BHI")  # Kind, channel and size.
_TAG = struct.Struct(">Q?")  # A delivery's tag, and its redelivered flag.
_SIZE = struct.Struct(">Q")
_DELIVER = struct.pack(">I", spec.Basic.Deliver.INDEX)
# Precompiled layouts of the two frames that are sent for every job.
_ACK = struct.Struct(">BHIIQ?c")
_PERSISTENT = struct.Struct(">BHIHHQHBc")
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_STEP = 0.25


def command(method: Any, channel: int = 1) -> bytes:
    data: bytes = frame.Method(channel, method).marshal()
    return data


def acknowledgement(tag: int, *, multiple: bool = False) -> bytes:
    return _ACK.pack(_METHOD, 1, 13, spec.Basic.Ack.INDEX, tag, multiple, _END)


def content(body: bytes, frame_max: int) -> list[bytes]:
    """What follows a publish command. Its one property is that it is persistent."""
    flags = spec.BasicProperties.FLAG_DELIVERY_MODE
    pieces = [_PERSISTENT.pack(_HEADER, 1, 15, spec.Basic.INDEX, 0, len(body), flags, 2, _END)]
    for start in range(0, len(body), frame_max - 8):
        part = body[start : start + frame_max - 8]
        pieces += _FRAME.pack(_BODY, 1, len(part)), part, _END
    return pieces


class TimeBudget:
    """A time-out that counts only time spent waiting for the server. A job may hold the GIL for
    minutes while a reply is ready, and a deadline on the clock would blame the server for that.
    """

    def __init__(self, seconds: float = 4.0, parent: "TimeBudget | None" = None) -> None:
        self.left = seconds
        self._parent = parent

    def share(self, seconds: float) -> "TimeBudget":
        """A smaller budget, whose spending counts against this one too."""
        return TimeBudget(min(seconds, self.left), self)

    def spend(self, wait: Callable[[float], object]) -> bool:
        """Calls `wait` once, with a short time-out."""
        if self.left <= 0:
            raise TimeoutError
        step, began = min(self.left, _STEP), time.monotonic()
        found = wait(step)
        spent = min(time.monotonic() - began, step + _STEP)
        budget: TimeBudget | None = self
        while budget:
            budget.left -= spent
            budget = budget._parent
        return bool(found)

    def wait_for(self, sock: socket.socket, event: int) -> None:
        while not self.spend(lambda seconds: _is_ready(sock, event, seconds)):
            pass


def _is_ready(sock: socket.socket, event: int, seconds: float) -> bool:
    if (number := sock.fileno()) < 0:
        raise ConnectionError("the connection was closed")
    return is_ready(number, event, seconds)


class Connection:
    """One thread at a time may read, while any may write. Failures are all `OSError`."""

    def __init__(self, sock: socket.socket, node: int, budget: TimeBudget) -> None:
        self.node = node  # Its index in the URL's hosts.
        self.budget = budget  # The thread that reads sets a new one for each operation.
        self.frame_max = FRAME_MAX
        self.last_read = time.monotonic()
        self.blocked = ""  # The server's reason, while an alarm blocks this connection.
        self.published = 0  # Messages sent on this channel. Confirms are numbered by it.
        self.replies: deque[Any] = deque()
        self.delivered: list[tuple[int, bool, bytes]] = []
        self.returned: list[bytes] = []
        self._socket = sock
        self._tls = threading.Lock()  # OpenSSL can't read and write at once.
        self._writing = threading.Lock()
        self._unread = b""
        self._tag, self._repeated, self._missing = 0, False, 0
        self._parts: list[bytes] = []

    def __del__(self) -> None:
        self._socket.close()  # Without an AMQP close, since it may be a forked child's copy.

    def call(self, method: Any, channel: int = 1) -> Any:
        self.write(command(method, channel))
        return self.reply()

    def reply(self) -> Any:
        while not self.replies:
            self.budget.spend(self.read)
        return self.replies.popleft()

    def open_channel(self) -> None:
        self.published = 0
        self.replies.clear()
        self.call(spec.Channel.Open())

    def write(self, data: bytes, budget: TimeBudget | None = None) -> None:
        rest = memoryview(data)
        with self._writing:
            while rest:
                try:
                    with self._tls:
                        rest = rest[self._socket.send(rest) :]
                except _WOULD_BLOCK:
                    (budget or self.budget).wait_for(self._socket, POLLOUT)

    def read(self, seconds: float = 0) -> bool:
        """Parses whatever has arrived, and returns whether anything had."""
        if not _is_ready(self._socket, POLLIN, seconds):
            return False
        try:
            with self._tls:
                # More than a TLS record, so that none is left where `poll` can't see it.
                data = self._socket.recv(65536)
        except _WOULD_BLOCK:
            return False
        if not data:
            raise ConnectionError("the connection was closed")
        self.last_read = time.monotonic()
        self._parse(self._unread + data)
        return True

    def close(self, budget: TimeBudget) -> None:
        self.budget = budget
        with suppress(OSError):
            if not self.blocked:
                self.call(spec.Connection.Close(200, "", 0, 0), channel=0)
        self.drop()

    def drop(self) -> None:
        with self._tls:
            self._socket.close()

    def _parse(self, data: bytes) -> None:
        at = 0
        try:
            while at + 7 <= len(data):
                kind, _, size = _FRAME.unpack_from(data, at)
                if kind > 8 or size > 2**24:
                    raise BrokerError("does not speak AMQP 0-9-1: check the URL's port and scheme.")
                start, end = at + 7, at + 7 + size
                if end >= len(data):
                    break
                at = end + 1
                if kind == _BODY:
                    self._parts.append(data[start:end])
                    self._missing -= size
                elif kind == _HEADER:
                    # Properties go unread, so another program's can't make the decoder fail.
                    (self._missing,) = _SIZE.unpack_from(data, start + 4)
                else:
                    if data.startswith(_DELIVER, start, end):
                        after_consumer = start + 5 + data[start + 4]
                        self._tag, self._repeated = _TAG.unpack_from(data, after_consumer)
                    elif kind == _METHOD:
                        self._handle(frame.decode_frame(data[start - 7 : at])[1].method)
                    continue
                if not self._missing:
                    self._end_message(b"".join(self._parts))
        finally:
            self._unread = data[at:]

    def _end_message(self, body: bytes) -> None:
        self._parts.clear()
        if self._tag:
            self.delivered.append((self._tag, self._repeated, body))
        else:
            self.returned.append(body)

    def _handle(self, method: Any) -> None:
        match method:
            case spec.Basic.Return():
                self._tag = 0
            case spec.Connection.Blocked():
                self.blocked = str(method.reason or "short of resources")
            case spec.Connection.Unblocked():
                self.blocked = ""
            case spec.Basic.Cancel():
                raise ConnectionError("it cancelled the consumer")
            case spec.Channel.Close():
                self.write(command(spec.Channel.CloseOk()), TimeBudget(0.1))
                raise ChannelClosed(method.reply_code, method.reply_text)
            case spec.Connection.Close():
                with suppress(OSError):
                    self.write(command(spec.Connection.CloseOk(), 0), TimeBudget(0))
                raise ConnectionClosed(method.reply_code, method.reply_text)
            case _:
                self.replies.append(method)
