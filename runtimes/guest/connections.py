"""A TCP connection inside the sandbox, carried on a stream."""

import os
import socket
from contextlib import suppress

from runtimes.channel.flow import OUTPUT
from runtimes.guest.pumps import Sink, Source
from runtimes.guest.streams import Message, Refused, Stream

CONNECT_SECONDS = 1.0


class Connection(Stream):
    def __init__(self, stream_id: int, request: Message) -> None:
        super().__init__(stream_id, request)
        self._sink = Sink(self, self.on_peer_gone)
        self._source: Source | None = None
        self.socket: socket.socket | None = None

    def carry(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sink.open(os.dup(connected.fileno()))
        self._source = Source(self, OUTPUT, os.dup(connected.fileno()), self.on_output_end)

    def on_peer_gone(self) -> None:
        """A write has failed. What the peer sent before it went may still be unread."""

    def on_output_end(self) -> None:
        self.finish()

    def on_input(self, data: bytes) -> None:
        self._sink.write(data)

    def on_input_end(self) -> None:
        self._sink.when_drained(self.shut_down)

    def shut_down(self) -> None:
        if self.socket:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._sink.close()
        if self._source:
            self._source.close()
        if self.socket:
            self.socket.close()


class Port(Connection):
    """To a server on the sandbox's loopback."""

    def start(self) -> None:
        port = self.request["port"]
        # Development servers that bind `localhost` often get only one of the two.
        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            attempt = socket.socket(family)
            attempt.settimeout(CONNECT_SECONDS)
            try:
                attempt.connect((address, port))
            except OSError:
                attempt.close()
                continue
            self.carry(attempt)
            self.tell(started=True)
            return
        raise Refused("connection_refused", f"Nothing in the session listens on port {port}.")
