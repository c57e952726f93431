"""Opening one of the API's websockets."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidHandshake, InvalidStatus

from stockade import Client, StockadeError, Unavailable

DENIED, GONE = 4403, 4404
_CAUSES = {
    401: "The token is no longer valid.",
    403: "You may only watch the session, or its tenant lets no raw bytes out without review.",
    404: "It is gone, or you may no longer see it.",
    409: "Nothing listens on that port, or the session has ended.",
}


@asynccontextmanager
async def open_socket(client: Client, path: str) -> AsyncIterator[ClientConnection]:
    local = urlsplit(client.url).hostname in ("127.0.0.1", "localhost", "::1")
    try:
        socket = await connect(
            client.url.replace("http", "ws", 1) + path,
            additional_headers={"Authorization": f"Bearer {client.token}"},
            compression=None,
            # It may have to wake the session.
            open_timeout=150,
            close_timeout=1,
            ping_timeout=None,
            proxy=None if local else True,
        )
    except InvalidStatus as refusal:
        status = refusal.response.status_code
        kind = Unavailable if status >= 429 else StockadeError
        raise kind("refused", _CAUSES.get(status, f"Stockade answered {status}."), status) from None
    except (OSError, InvalidHandshake) as error:
        raise Unavailable("unreachable", f"Cannot reach Stockade at {client.url}: {error}") from None
    async with socket:
        yield socket


async def first_of(*works: Awaitable[object]) -> None:
    """Run them together until one ends, and raise its error if it has one."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
