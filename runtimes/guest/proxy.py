"""The proxy that the sandbox's tools use. It only carries connections to the gateway, which decides."""

import hashlib
import itertools
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from runtimes.channel.flow import CONNECTION_WINDOW_BYTES, MAX_CONNECTIONS, OUTPUT
from runtimes.channel.frames import Kind, pack
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.connections import Connection
from runtimes.guest.image import GIT_CONFIG_FILE
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Stream, uplink

PORT = 47128
BUNDLE = f"{RUN_FOLDER}/ca-certificates.crt"

_URL = f"http://127.0.0.1:{PORT}"
_PROXY_VARIABLES = {
    "http_proxy": _URL,
    "https_proxy": _URL,
    "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,sandbox",
}
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
# For the tools that take no variable.
_SETTINGS_FILES = {
    "APT_CONFIG": (f"{RUN_FOLDER}/apt.conf", f'Acquire::https::CAInfo "{BUNDLE}";\n'),
    "SYSTEM_WGETRC": (f"{RUN_FOLDER}/wgetrc", f"ca_certificate = {BUNDLE}\n"),
}
ENVIRONMENT = {
    **_PROXY_VARIABLES,
    **{name.upper(): value for name, value in _PROXY_VARIABLES.items()},
    **dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE),
    **{name: path for name, (path, _) in _SETTINGS_FILES.items()},
    "NODE_USE_ENV_PROXY": "1",
    "NODE_OPTIONS": f"--require {os.path.dirname(__file__)}/node_fetch.cjs",
}


def _replace_file(path: str, content: bytes | bytearray) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(content)
    os.rename(f"{path}.new", path)


class Trust(Stream):
    """The certificates that the sandbox's tools should trust. The gateway's own is among them."""

    sha256 = ""

    def start(self) -> None:
        self._bundle = bytearray()

    def on_input(self, data: bytes) -> None:
        self._bundle += data
        self.consumed(len(data))

    def on_input_end(self) -> None:
        _replace_file(BUNDLE, self._bundle)
        Trust.sha256 = hashlib.sha256(self._bundle).hexdigest()
        self.finish()


class Outbound(Connection):
    window = CONNECTION_WINDOW_BYTES

    def __init__(self, stream_id: int, on_closed: Callable[["Outbound"], None]) -> None:
        super().__init__(stream_id, {})
        self._on_closed = on_closed
        self._ended = {"client": False, "gateway": False}

    def on_output_end(self) -> None:
        uplink.send(Kind.END, self.id, OUTPUT)
        self._end("client")

    def on_peer_gone(self) -> None:
        self.finish()

    def shut_down(self) -> None:
        super().shut_down()
        self._end("gateway")

    def _end(self, side: str) -> None:
        self._ended[side] = True
        if all(self._ended.values()):
            self.finish()

    def close(self) -> None:
        if self.socket and not self._ended["gateway"]:
            # With a reset, or a reply that has no length of its own would look whole.
            with suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        super().close()
        self._on_closed(self)


class Proxy:
    # A microVM that runs Docker listens on its containers' bridges too.
    address = "127.0.0.1"

    def __init__(self, streams: dict[int, Stream]) -> None:
        self._streams = streams
        self._ids = itertools.count(2, 2)
        self._open: set[Outbound] = set()
        self._accepting = False
        self._listener = socket.create_server((self.address, PORT), backlog=1024)
        self._listener.setblocking(False)
        for path, text in _SETTINGS_FILES.values():
            with open(path, "w") as file:
                file.write(text)

    def on_message(self, message: Message) -> None:
        """Around a snapshot, new connections wait in the backlog and go through on waking."""
        self._accepting = message["accept"]
        self._update()
        if "git_config" in message:
            # An error here would drop the frames that came with this one.
            with suppress(OSError):
                _replace_file(GIT_CONFIG_FILE, message["git_config"].encode())

    def _update(self) -> None:
        if self._accepting and len(self._open) < MAX_CONNECTIONS:
            loop.readers[self._listener.fileno()] = self._accept
        else:
            loop.readers.pop(self._listener.fileno(), None)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client = self._listener.accept()[0]
            stream = Outbound(next(self._ids), self._forget)
            self._streams[stream.id] = stream
            self._open.add(stream)
            uplink.send(Kind.OPEN, stream.id, payload=pack({"type": "proxy"}))
            stream.attempt(stream.carry, client)
            self._update()

    def _forget(self, stream: Outbound) -> None:
        self._open.discard(stream)
        self._update()
