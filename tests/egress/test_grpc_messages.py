"""The redaction of gRPC messages, however the server's bytes are split."""

import asyncio
import base64
import gzip
import itertools
import random

import h11
import pytest

from runtimes.base.hosts import Destination
from runtimes.gateway import grpc, responses
from runtimes.gateway.forwarding import Prepared, Request
from runtimes.gateway.headers import SecretSwap
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.gateway.mirror_requests import MirrorRequest
from runtimes.gateway.redaction import Pattern, Unredactable
from runtimes.protocol.leases import Secret

SECRET, SHOWN = b"real-secret-0123456789", b"placeholder***********"


class Peer:
    takes_trailers = True

    def __init__(self, pieces=()):
        self.events, self.body = iter([*(h11.Data(data=piece) for piece in pieces), h11.EndOfMessage()]), b""

    async def next_event(self):
        return next(self.events)

    async def send(self, event):
        self.body += getattr(event, "data", b"")


def framed(message, flags=0):
    return bytes([flags]) + len(message).to_bytes(4) + message


def forward(body, client, chance, encoding="gzip"):
    cuts = sorted({0, len(body), *(chance.randint(0, len(body)) for _ in range(chance.choice([0, 5, 200])))})
    server = Peer(body[start:end] for start, end in itertools.pairwise(cuts))
    secrets = [Secret("id", "key", "placeholder", [], SECRET.decode())]
    request = Request(Destination("api.example.com", 443), True, b"POST", b"/", [], None)
    prepared = Prepared(
        request, SecretSwap(secrets, KnownSecrets(), lambda: secrets), MirrorRequest(b"/", [])
    )
    head = h11.Response(
        status_code=200, headers=[("content-type", "application/grpc+proto"), ("grpc-encoding", encoding)]
    )
    asyncio.run(responses.forward(head, server, client, prepared))


def test_every_message_keeps_its_length_and_loses_its_secrets():
    chance = random.Random(0)
    for _ in range(100):
        body = b""
        for _ in range(chance.randrange(6)):
            parts = [b"", b"\n", SECRET[:9], chance.randbytes(chance.choice([3, 70_000]))]
            if chance.random() < 0.3:
                body += framed(gzip.compress(b"".join(chance.choices(parts, k=3)), 1), grpc.COMPRESSED)
            else:
                body += framed(b"".join(chance.choices([*parts, SECRET], k=chance.randrange(4))))
        forward(body, client := Peer(), chance)
        assert client.body == body.replace(SECRET, SHOWN)


@pytest.mark.parametrize(
    ("bad", "encoding", "cause"),
    [
        (framed(gzip.compress(SECRET * 9), grpc.COMPRESSED), "gzip", "A secret turned up"),
        (framed(SECRET, grpc.COMPRESSED), "snappy", "neither gzip nor deflate"),
        (framed(SECRET, grpc.COMPRESSED), "gzip", "does not match"),
        (SECRET, "gzip", "not a series"),
        (framed(SECRET)[:-1], "gzip", "cut short"),
        (bytes(3), "gzip", "cut short"),
    ],
    ids=["compressed secret", "unknown encoding", "bad gzip", "unframed", "short message", "short prefix"],
)
def test_what_cannot_be_redacted_fails_after_the_last_whole_message(bad, encoding, cause):
    for seed in range(10):
        with pytest.raises(Unredactable, match=cause):
            forward(framed(b"fine") + bad, client := Peer(), random.Random(seed), encoding)
        assert client.body == framed(b"fine")


def test_binary_metadata_is_decoded_with_or_without_padding():
    def metadata(text, padding):
        values = (base64.b64encode(bytes(offset) + text).rstrip(padding) for offset in range(3))
        return [(b"details-bin", b",".join(values)), (b"odd-bin", b"a, =, abcde")]

    for padding in (b"", b"="):
        assert grpc.redact_binary(metadata(SECRET, padding), [Pattern(SECRET, b"placeholder")]) == metadata(
            SHOWN, b"="
        )
