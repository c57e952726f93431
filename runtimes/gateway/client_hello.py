"""Reads the server name (SNI) from a TLS ClientHello, with OpenSSL's own parser."""

import ssl
from contextlib import suppress

from runtimes.gateway.pipes import Pipe, PrefixedPipe

HANDSHAKE_RECORD = 0x16
MAX_HELLO_BYTES = 64 * 1024


async def server_name(pipe: Pipe) -> tuple[str | None, Pipe]:
    """The name that the client asks for, if any, and the pipe as it was before."""
    names: list[str | None] = []

    def on_server_name(tls: object, name: str | None, context: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = on_server_name
    incoming, seen = ssl.MemoryBIO(), b""
    tls = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(ssl.SSLError):
        while len(seen) < MAX_HELLO_BYTES and (data := await pipe.read()):
            seen += data
            incoming.write(data)
            with suppress(ssl.SSLWantReadError):
                tls.do_handshake()
    if not names:
        raise ConnectionError("It is not a TLS greeting.")
    return names[0], PrefixedPipe(pipe, seen)
