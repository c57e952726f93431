"""The parser of an app's responses, with no connection."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

from console.previews.upstream import Upstream
from sessions.core.errors import Conflict

RESPONSE = (
    b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"5\r\nhello\r\n1;x=y\r\n!\r\n0\r\nTrailer: 1\r\n\r\n"
)


class Pieces:
    def __init__(self, data, chance):
        self._data, self._chance = data, chance

    async def send(self, data):
        assert data.startswith(b"GET / HTTP/1.1\r\n")

    async def receive(self):
        size = self._chance.randint(1, 40)
        piece, self._data = self._data[:size], self._data[size:]
        return piece or None


async def outcome(data, chance):
    app = Upstream(Pieces(data, chance))
    await app.send_head("GET", "/", [("host", "localhost")])
    try:
        status, _ = await app.receive_head()
        return status, b"".join([piece async for piece, _ in app.receive_body()])
    except Conflict as refusal:
        return refusal.code


def test_a_damaged_response_is_refused_or_read_alike_however_it_is_split():
    async def check():
        chance = random.Random(0)
        assert await outcome(RESPONSE, chance) == (200, b"hello!")
        for end in range(len(RESPONSE)):
            assert await outcome(RESPONSE[:end], chance) == "bad_response"
        for _ in range(300):
            damaged = bytearray(RESPONSE)
            damaged[chance.randrange(len(damaged))] = chance.choice(b"\0\r\n :;019f\xff")
            assert await outcome(bytes(damaged), chance) == await outcome(bytes(damaged), chance)

    # In a thread, since a browser's event loop may be running in this one.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, check()).result()
