"""A TCP proxy on loopback that breaks connections on purpose."""

import re
import socket
import socketserver
import threading
from contextlib import suppress


class Flaky(socketserver.ThreadingTCPServer):
    """A reply that matches the first of `cut_at` is not passed on, and its connection is dropped."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.cut_at, self.url = port, [], f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream, suppress(OSError):
            threading.Thread(target=self._forward, args=[upstream], daemon=True).start()
            while data := upstream.recv(65536):
                if self.server.cut_at and re.search(self.server.cut_at[0], data):
                    del self.server.cut_at[0]
                    break
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, upstream):
        with suppress(OSError):
            while data := self.request.recv(65536):
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)
