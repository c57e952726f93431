"""Reads the server name (SNI) and the protocols (ALPN) from a TLS ClientHello, with OpenSSL's own parser."""

import ssl
from contextlib import suppress

from runtimes.gateway.pipes import Pipe, PrefixedPipe

HANDSHAKE_RECORD = 0x16
MAX_HELLO_BYTES = 64 * 1024


async def offers_http2(pipe: Pipe, context: ssl.SSLContext) -> tuple[bool, Pipe]:
    """`ssl` shows only the protocol that it chose, so this begins a handshake whose `context` prefers h2."""
    tls, pipe = await _read_hello(pipe, context)
    return tls.selected_alpn_protocol() == "h2", pipe


async def server_name(pipe: Pipe) -> tuple[str | None, Pipe]:
    """The name that the client asks for, if any, and the pipe as it was before."""
    names: list[str | None] = []

    def on_server_name(tls: object, name: str | None, context: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = on_server_name
    _, pipe = await _read_hello(pipe, context)
    if not names:
        raise ConnectionError("It is not a TLS greeting.")
    return names[0], pipe


async def _read_hello(pipe: Pipe, context: ssl.SSLContext) -> tuple[ssl.SSLObject, Pipe]:
    incoming, outgoing, seen = ssl.MemoryBIO(), ssl.MemoryBIO(), b""
    tls = context.wrap_bio(incoming, outgoing, server_side=True)
    with suppress(ssl.SSLError):
        while not outgoing.pending and len(seen) < MAX_HELLO_BYTES and (data := await pipe.read()):
            seen += data
            incoming.write(data)
            with suppress(ssl.SSLWantReadError):
                tls.do_handshake()
    return tls, PrefixedPipe(pipe, seen)
