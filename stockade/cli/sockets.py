"""Opening one of the API's websockets."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from urllib.parse import unquote, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidHandshake, InvalidStatus

from stockade import Client, StockadeError, Unavailable
from stockade._retries import Retries

DENIED, GONE = 4403, 4404
RETRY_SECONDS = 30


@asynccontextmanager
async def open_socket(client: Client, path: str) -> AsyncIterator[ClientConnection]:
    retries = Retries(RETRY_SECONDS, repeatable=False)
    while True:
        try:
            socket = await _connect(client, path)
            break
        except Unavailable as error:
            if error.status != 429:
                raise
            await asyncio.sleep(retries.pause_after(error))
    async with socket:
        yield socket


async def _connect(client: Client, path: str) -> ClientConnection:
    local = urlsplit(client.url).hostname in ("127.0.0.1", "localhost", "::1")
    try:
        return await connect(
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
        code = "rate_limited" if status == 429 else "refused"
        detail = refusal.response.headers.get("Stockade-Detail", f"Stockade answered {status}.")
        raise kind(code, unquote(detail), status) from None
    except (OSError, InvalidHandshake) as error:
        raise Unavailable("unreachable", f"Cannot reach Stockade at {client.url}: {error}") from None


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
