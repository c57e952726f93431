"""A new node of a pool waits a little for the installation's default image, which is slow to build."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

from runtimes.base.tools import Progress, SetupError
from runtimes.images import sharing
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.protocol import tls
from runtimes.protocol.errors import NodeError
from runtimes.protocol.node import OnlyFor
from runtimes.protocol.reuse import KeepOpen
from runtimes.protocol.shared import OfferDefault
from runtimes.protocol.wire import Connection

_WAITING = NodeError("image_wanted", "The node is new, and is waiting for the default image. Try again.")


def fetch_default_image(folder: Path, address: tls.Address, seconds: float, progress: Progress) -> None:
    """After any failure the store is as it was, and the node builds its own."""
    if (store := ImageStore(folder)).named(DEFAULT_NAME):
        return
    progress(f"Waiting up to {seconds:.0f} seconds for the installation's default image")
    try:
        offer = asyncio.run(_await_offer(address, seconds))
        if offer.named and offer.source:
            progress("Fetching the default image from the bucket")
            sharing.download(folder, offer.named.digest, offer.source, check=lambda: None)
            with store.entries.locked(progress):
                store.write_name(offer.named)
    except (NodeError, SetupError, OSError) as error:
        progress(f"Warning: the default image could not be fetched, so it is built. {error}")


async def _receive_offer(connection: Connection) -> OfferDefault:
    expected = cast(type[object], OnlyFor | KeepOpen | OfferDefault)
    while not isinstance(message := await connection.receive(expected), OfferDefault):
        pass
    return message


async def _await_offer(address: tls.Address, seconds: float) -> OfferDefault:
    offers = asyncio.Queue[OfferDefault]()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        with suppress(ConnectionError, asyncio.CancelledError), closing(connection):
            try:
                offer = await _receive_offer(connection)
            except NodeError:
                await connection.send(_WAITING)
            else:
                offers.put_nowait(offer)
                await connection.send(None)

    server = await asyncio.start_server(answer, address.host, address.port, ssl=address.context)
    with closing(server), suppress(TimeoutError):
        return await asyncio.wait_for(offers.get(), seconds)
    return OfferDefault()
