"""Plain HTTP for a kubelet, which has no certificate. It says only whether the node is alive, and ready."""

import asyncio
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus

from runtimes.base.errors import Unsupported
from runtimes.node.leases import Leases, clock
from runtimes.protocol import tls

SETTING, DEFAULT_PORT = "STOCKADE_NODE_PROBES", 7445
MAX_REQUEST_BYTES, REQUEST_SECONDS = 4096, 5


async def serve(leases: Leases) -> list[asyncio.Server]:
    if (place := tls.host_and_port(SETTING, DEFAULT_PORT)) is None:
        return []
    try:
        return [await asyncio.start_server(partial(_answer, leases), *place, limit=MAX_REQUEST_BYTES)]
    except OSError as error:
        raise Unsupported(f"The node cannot listen on {SETTING}: {error.strerror}.") from None


def _status_for(request: bytes, leases: Leases) -> HTTPStatus:
    if request.startswith(b"GET /ready "):
        return HTTPStatus.OK if leases.until > clock() else HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.OK if request.startswith(b"GET /alive ") else HTTPStatus.NOT_FOUND


async def _answer(leases: Leases, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
        status = _status_for(await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_SECONDS), leases)
        writer.write(f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: 0\r\n\r\n".encode())
