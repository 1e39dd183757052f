"""A loopback proxy that can lose replies, and cut or stall connections."""

import contextlib
import queue
import socket
import threading
import time


class Delay:
    """A loopback proxy that delivers every reply late, as from a distant server."""

    def __init__(self, port, seconds=0.0):
        self.seconds = seconds
        # Counted at the reply. Nobody waits for the goodbye that a closing connection sends.
        self.round_trips = 0
        self._awaiting = set()
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=200)
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for end in self._sockets:
            hang_up(end)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = queue.SimpleQueue()
                for pump in (self._requests, self._collect, self._deliver):
                    threading.Thread(target=pump, args=(*ends, replies), daemon=True).start()

    def _requests(self, client, server, replies):
        with contextlib.suppress(OSError):
            while data := client.recv(2**20):
                self._awaiting.add(client)
                server.sendall(data)
        hang_up(server)

    def _collect(self, client, server, replies):
        with contextlib.suppress(OSError):
            while data := server.recv(2**20):
                replies.put((time.monotonic() + self.seconds, data))
        replies.put(None)

    def _deliver(self, client, server, replies):
        with contextlib.suppress(OSError):
            for due, data in iter(replies.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                self.round_trips += client in self._awaiting
                self._awaiting.discard(client)
                client.sendall(data)
        hang_up(client)


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._marker = self._reply_marker = None
        self._times = 0
        self._before_cutting = None
        self.lost = 0
        self._refusing = self._dropping = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply_to(self, marker, times=1, before_cutting=lambda: None):
        """The server acts on the next request that holds these bytes, and its answer vanishes."""
        self._marker, self._times, self._before_cutting = marker, self.lost + times, before_cutting

    def lose_reply_with(self, marker):
        self._reply_marker = marker

    def cut(self):
        while self._sockets:
            hang_up(self._sockets.pop())

    def refuse(self):
        self._refusing = True
        self.cut()

    def stall(self):
        """Holds every byte, as a partition does, and delivers it late."""
        self._flowing.clear()

    def drop_replies(self):
        """The server acts on every request, and the connection breaks in place of its answer."""
        self._dropping = True

    def mend(self):
        self._refusing = self._dropping = False
        self._flowing.set()

    def close(self):
        hang_up(self._listener)
        self.mend()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, client):
        server = socket.socket()
        if self._refusing or server.connect_ex(self._target):
            hang_up(client), hang_up(server)
            return
        self._sockets += [client, server]
        for end in client, server:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        doomed = threading.Event()
        for pump in (self._requests, self._replies):
            threading.Thread(target=pump, args=(client, server, doomed), daemon=True).start()

    def _requests(self, client, server, doomed):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                if self._marker and self._marker in data and self.lost < self._times:
                    doomed.set()
                self._flowing.wait()
                server.sendall(data)
        hang_up(server)

    def _replies(self, client, server, doomed):
        with contextlib.suppress(OSError):
            while data := server.recv(65536):
                if self._reply_marker and self._reply_marker in data:
                    self._reply_marker = None
                    self.lost += 1
                    break
                if doomed.is_set() and not data.startswith(b"-NOSCRIPT"):
                    self.lost += 1
                    self._before_cutting()
                    break
                if self._dropping:
                    break
                self._flowing.wait()
                client.sendall(data)
        hang_up(client)


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
