"""A loopback proxy that can lose replies and cut connections."""

import contextlib
import socket
import threading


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
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply_to(self, marker, times=1, before_cutting=lambda: None):
        """The server acts on the next request that holds these bytes, and its answer vanishes."""
        self._marker, self._times, self._before_cutting = marker, self.lost + times, before_cutting

    def lose_reply_with(self, marker):
        self._reply_marker = marker

    def cut(self):
        while self._sockets:
            hang_up(self._sockets.pop())

    def close(self):
        hang_up(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                doomed = threading.Event()
                for pump in (self._requests, self._replies):
                    threading.Thread(
                        target=pump, args=(client, server, doomed), daemon=True
                    ).start()

    def _requests(self, client, server, doomed):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                if self._marker and self._marker in data and self.lost < self._times:
                    doomed.set()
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
                client.sendall(data)
        hang_up(client)


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
