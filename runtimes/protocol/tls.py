"""The node's protocol over the network. Each end shows a certificate of the installation's own CA."""

import asyncio
import ipaddress
import os
import re
import select
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from runtimes.base.tools import SetupError

DEFAULT_PORT = 7443
# As in a Kubernetes TLS Secret.
CA, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
READ_BYTES = 256 * 1024


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    context: ssl.SSLContext
    # The name in its certificate, if that is not `host`.
    certified_as: str = ""


def place_in(url: str) -> tuple[str, int] | None:
    """The host and port, if it is a tls:// URL that has nothing else."""
    found = re.fullmatch(r"(?ai)tls://(?:\[([0-9a-f:.]+)]|([\w.-]+))(?::(\d{1,5}))?/?", url)
    if not (found and 0 < (port := int(found[3] or DEFAULT_PORT)) < 2**16):
        return None
    try:
        host = str(ipaddress.IPv6Address(found[1])) if found[1] else found[2].encode("idna").decode()
    except ValueError:
        return None
    return host.lower(), port


def url_of(host: str, port: int) -> str:
    return f"tls://[{host}]:{port}" if ":" in host else f"tls://{host}:{port}"


def _context(side: ssl._SSLMethod, variable: str) -> ssl.SSLContext:
    """It trusts that one CA, and none of the host's."""
    if not (folder := os.environ.get(variable)):
        raise SetupError(
            f"The node is reached only with mutual TLS. Run `stockade keys`, and set {variable}."
        )
    context = ssl.SSLContext(side)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(Path(folder, CA))
        context.load_cert_chain(Path(folder, CERTIFICATE), Path(folder, KEY))
    except OSError as error:
        raise SetupError(
            f"{variable} must be a folder with {CA}, {CERTIFICATE} and {KEY}. {folder}: {error.strerror}."
        ) from None
    return context


def client_context() -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT, "STOCKADE_CLIENT_CERTS")


def address_to_listen_on() -> Address | None:
    if (place := host_and_port("STOCKADE_NODE_LISTEN", DEFAULT_PORT)) is None:
        return None
    context = _context(ssl.PROTOCOL_TLS_SERVER, "STOCKADE_NODE_CERTS")
    # No caller resumes a session, and making tickets is a good part of a handshake.
    context.num_tickets = 0
    return Address(*place, context)


def host_and_port(variable: str, default_port: int) -> tuple[str, int] | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    with suppress(ValueError):
        return str(ipaddress.ip_address(text)), default_port
    with suppress(ValueError):
        if (parts := urlsplit(f"//{text}")).hostname and parts.netloc == text:
            return parts.hostname, parts.port or default_port
    raise SetupError(f"{variable} must look like 192.0.2.1:{default_port}, not {text!r}.")


def tune(connection: socket.socket) -> None:
    """A machine that vanishes closes nothing, and its calls would keep their locks and places for ever."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
    for name, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, name, value)


class _Cipher:
    """TLS apart from any socket. An SSLSocket could not be handed from a thread to an event loop."""

    def __init__(self, address: Address) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        name = address.certified_as or address.host
        self.session = address.context.wrap_bio(self.incoming, self.outgoing, server_hostname=name)

    def seal(self, data: bytes) -> bytes:
        self.session.write(data)
        return self.outgoing.read()

    def open(self, most: int) -> bytes | None:
        """None if more must be fed first."""
        try:
            return self.session.read(most)
        except ssl.SSLWantReadError:
            return None

    def feed(self, data: bytes) -> None:
        if not data:
            raise ConnectionError("The node hung up.")
        self.incoming.write(data)


class Streams:
    """What `wire.Peer` needs of a reader and a writer."""

    def __init__(self, cipher: _Cipher, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._cipher, self._reader, self._writer = cipher, reader, writer
        self._held = bytearray()
        self.drain, self.close = writer.drain, writer.close

    async def readexactly(self, count: int) -> bytes:
        try:
            while len(self._held) < count:
                if (data := self._cipher.open(count - len(self._held))) is None:
                    self._cipher.feed(await self._reader.read(READ_BYTES))
                elif data:
                    self._held += data
                else:
                    raise ConnectionError("The node hung up.")
        except OSError as error:
            raise ConnectionError(str(error)) from None
        whole, self._held = bytes(self._held), bytearray()
        return whole

    def write(self, data: bytes) -> None:
        try:
            self._writer.write(self._cipher.seal(data))
        except ssl.SSLError as error:
            raise ConnectionError(str(error)) from None


class Connection:
    """The caller's end, with a socket's methods."""

    def __init__(self, address: Address, seconds: float) -> None:
        self._socket = socket.create_connection((address.host, address.port), seconds)
        self._cipher = _Cipher(address)
        self.settimeout, self.close = self._socket.settimeout, self._socket.close
        self.shutdown = self._socket.shutdown
        try:
            tune(self._socket)
            self._shake_hands()
        except BaseException:
            self.close()
            raise

    def _shake_hands(self) -> None:
        """Its last part leaves with the first message."""
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._cipher.session.do_handshake()
            self._socket.sendall(self._cipher.outgoing.read())
            self._cipher.feed(self._socket.recv(READ_BYTES))

    def is_silent(self) -> bool:
        """Between calls a node says nothing but goodbye."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not (self._cipher.incoming.pending or poller.poll(0))

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(self._cipher.seal(data))

    def recv(self, most: int) -> bytes:
        while (data := self._cipher.open(most)) is None:
            self._cipher.feed(self._socket.recv(READ_BYTES))
        return data

    async def to_streams(self) -> Streams:
        connection = socket.socket(fileno=self._socket.detach())
        return Streams(self._cipher, *await asyncio.open_connection(sock=connection))
