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


async def _listen(client: Client, path: str, local: int, remote: int, as_json: bool) -> None:
    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, ConnectionClosed):
            try:
                async with open_socket(client, path) as socket:
                    await _relay(socket, reader, writer)
            except StockadeError as error:
                warn(f"Port {remote}: {error}")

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
