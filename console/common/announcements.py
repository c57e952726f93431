"""Broadcasting revocations to every web process through Channels. Each also polls the database."""

import asyncio
import logging
from typing import Any, NoReturn

from asgiref.sync import async_to_sync
from channels.layers import get_channel_layer
from redis import RedisError

LAYER = GROUP = "revocations"
SEND_SECONDS, RETRY_SECONDS = 0.5, 1

log = logging.getLogger(__name__)


def announce(**signal_arguments: Any) -> None:
    async def send() -> None:
        async with asyncio.timeout(SEND_SECONDS):
            await get_channel_layer(LAYER).group_send(GROUP, {"type": "revoked"})

    try:
        async_to_sync(send)()
    except (RedisError, OSError) as error:
        log.warning("A revocation was not announced, so other processes find it by polling: %r", error)


async def listen(received: asyncio.Event) -> NoReturn:
    layer = get_channel_layer(LAYER)
    while True:
        try:
            await layer.group_add(GROUP, channel := await layer.new_channel())
            while True:
                await layer.receive(channel)
                received.set()
        except (RedisError, OSError):
            await layer.flush()
            await asyncio.sleep(RETRY_SECONDS)
