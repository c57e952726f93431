"""`stockade forward`."""

import asyncio
import re
from argparse import Namespace
from contextlib import closing, suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from stockade import Client, ReviewRequired, StockadeError
from stockade.cli.common import Failure, print_json, warn, with_client
from stockade.cli.sockets import first_of, open_socket

# A websocket cannot be half closed, so a client that has said all gets this long for each further piece.
ANSWER_SECONDS = 30
# In some protocols the server speaks first. A browser may connect long before it has a request.
FIRST_BYTES_SECONDS, FIRST_REQUEST_SECONDS = 0.1, 300
NOT_WOKEN = "Nothing listens there, or the session is asleep. Reload the browser's tab to wake it."


@with_client()
def forward(client: Client, arguments: Namespace) -> None:
    ports = re.fullmatch(r"(?:([0-9]{1,5}):)?([1-9][0-9]{0,4})", arguments.ports)
    if not ports or max(int(ports[1] or 0), int(ports[2])) > 65535:
        raise Failure("Give the session's port, as in 3000, or a local one first, as in 8080:3000.")
    session = client.session(arguments.session)
    if client.request("GET", "/me")["exports"] == "reviewed":
        raise ReviewRequired("review_required", "The session's tenant lets no raw bytes out without review.")
    path = f"/ws/sessions/{session.id}/ports/{ports[2]}"
    asyncio.run(_listen(client, path, int(ports[1] or ports[2]), int(ports[2]), arguments.json))


def _is_from_open_tab(request: bytes) -> bool:
    """Whether a page sent it, rather than a person who opens a page, or a program other than a browser."""
    head = request.partition(b"\r\n\r\n")[0].lower()
    # Browsers send no Sec-Fetch-Dest with a websocket's handshake.
    by_page = re.search(rb"\r\n(upgrade: websocket|sec-fetch-dest: (?!document))", head)
    return bool(by_page) and b"\r\nuser-agent: mozilla/" in head


async def _listen(client: Client, path: str, local: int, remote: int, as_json: bool) -> None:
    is_http = has_warned = False

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal is_http, has_warned
        with closing(writer), suppress(ConnectionError, ConnectionClosed):
            first, seconds = b"", FIRST_REQUEST_SECONDS if is_http else FIRST_BYTES_SECONDS
            with suppress(TimeoutError):
                first = await asyncio.wait_for(reader.read(65536), seconds)
            if is_http and reader.at_eof() and not first:
                return
            is_http = is_http or b" HTTP/1.1\r\n" in first
            background = _is_from_open_tab(first)
            try:
                async with open_socket(client, f"{path}?background=true" if background else path) as socket:
                    has_warned = False
                    if first:
                        await socket.send(first)
                    await _relay(socket, reader, writer)
            except StockadeError as error:
                if not (background and error.status == 409):
                    warn(f"Port {remote}: {error}")
                # A tab tries again every second.
                elif not has_warned:
                    has_warned = True
                    warn(f"Port {remote}: {NOT_WOKEN}")

    try:
        server = await asyncio.start_server(carry, "127.0.0.1", local)
    except OSError as error:
        raise Failure(
            f"Cannot listen on port {local} here ({error.strerror}). Try 0:{remote}.", "local_error"
        ) from None
    local = server.sockets[0].getsockname()[1]
    if as_json:
        print_json({"host": "127.0.0.1", "port": local, "session_port": remote})
    else:
        print(f"http://127.0.0.1:{local} reaches the session's port {remote}. Ctrl-C stops it.", flush=True)
    await server.serve_forever()


async def _relay(
    socket: ClientConnection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    pieces = 0

    async def outward() -> None:
        nonlocal pieces
        while True:
            writer.write(await socket.recv(decode=False))
            await writer.drain()
            pieces += 1

    async def inward() -> None:
        with suppress(ConnectionClosed):
            while data := await reader.read(65536):
                await socket.send(data)
        seen = None
        while seen != pieces:
            seen = pieces
            await asyncio.sleep(ANSWER_SECONDS)

    await first_of(outward(), inward())
