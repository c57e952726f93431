"""Seeded properties of the framing."""

import random

import pytest

from runtimes.channel.flow import WINDOW_BYTES, Inflow, Outflow
from runtimes.channel.frames import (
    MAX_PAYLOAD_BYTES,
    PADDING,
    Decoder,
    Frame,
    Kind,
    ProtocolError,
    TooLarge,
    encode,
)

SEEDS = range(40)
EPOCH = 0x1122334455667788


def some_frame(rng, epoch=EPOCH):
    size = rng.choice([0, 1, 37, 1000, rng.randrange(MAX_PAYLOAD_BYTES), MAX_PAYLOAD_BYTES])
    return Frame(
        epoch,
        rng.choice(list(Kind)),
        rng.getrandbits(32),
        rng.randrange(3),
        rng.getrandbits(64),
        rng.randbytes(size),
    )


def decode_in_pieces(decoder, data, rng):
    frames, position = [], 0
    while position < len(data):
        size = rng.choice([1, 2, 5, 38, 4096, 65536])
        frames += decoder.feed(data[position : position + size])
        position += size
    return frames


def test_version_1_frames_never_change():
    """Agents in old snapshots speak these very bytes."""
    frame = Frame(EPOCH, Kind.DATA, stream=3, lane=1, offset=7, payload=b"hi")
    assert encode(frame).hex() == (
        "f553544b1122334455667788060100000003000000000000000700000002d8932aac3a0e821c6869"
    )
    assert [kind.name for kind in sorted(Kind)][:11] == [
        *("HELLO", "WELCOME", "PING", "PONG", "OPEN", "DATA", "ACK", "END", "MESSAGE", "RESULT", "CLOSE")
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_chunking_gives_the_same_frames(seed):
    rng = random.Random(seed)
    frames, decoder = [some_frame(rng) for _ in range(8)], Decoder(rng.choice([None, EPOCH]))
    assert decode_in_pieces(decoder, b"".join(map(encode, frames)), rng) == frames
    assert decoder.skipped == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guest_recovers_from_a_torn_frame_and_finds_none_inside_it(seed):
    rng = random.Random(seed)
    torn = encode(
        Frame(EPOCH, Kind.DATA, payload=encode(Frame(EPOCH, Kind.OPEN, payload=b"{}")) * 50 + b"end")
    )
    hello = Frame(EPOCH + 1, Kind.HELLO, payload=b"{}")
    data = torn[: rng.randrange(len(torn) if seed % 2 else 40)] + PADDING + encode(hello)
    assert decode_in_pieces(Decoder(), data, rng) == [hello]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_new_host_ignores_all_that_came_before_its_epoch(seed):
    rng = random.Random(seed)
    stale = b"".join(encode(some_frame(rng, EPOCH - 1)) for _ in range(3))
    welcome = some_frame(rng)
    data = stale[rng.randrange(100) : -rng.randrange(1, 100)] + encode(welcome)
    assert decode_in_pieces(Decoder(EPOCH), data, rng) == [welcome]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_bit_loses_that_frame_alone_and_is_noticed(seed):
    rng = random.Random(seed)
    first, second = some_frame(rng), some_frame(rng)
    damaged, decoder = bytearray(encode(first)), Decoder(EPOCH)
    damaged[rng.randrange(len(damaged) if seed % 2 else 38)] ^= 1 << rng.randrange(8)
    assert decode_in_pieces(decoder, bytes(damaged) + encode(second), rng) == [second]
    assert decoder.skipped == len(damaged)


def test_a_frame_is_bounded():
    with pytest.raises(TooLarge):
        encode(Frame(EPOCH, Kind.DATA, payload=bytes(MAX_PAYLOAD_BYTES + 1)))


@pytest.mark.parametrize("seed", SEEDS)
def test_replay_after_any_loss_gives_each_byte_once(seed):
    rng = random.Random(seed)
    source, stored, in_flight = rng.randbytes(400_000), b"", []
    outflow, inflow = Outflow(window=70_000), Inflow()
    while len(stored) < len(source):
        step = rng.random()
        if step < 0.4:
            in_flight += outflow.add(source[outflow.sent :][: rng.randint(0, outflow.room)])
        elif step < 0.75 and in_flight:
            stored += inflow.accept(*in_flight.pop(0))
        elif step < 0.95:
            outflow.acknowledge(rng.randint(0, len(stored)))
        else:
            inflow, in_flight = Inflow(len(stored)), outflow.unacknowledged()
    assert stored == source


def test_a_sender_is_held_to_its_credit():
    inflow = Inflow()
    inflow.accept(0, bytes(WINDOW_BYTES))
    with pytest.raises(ProtocolError, match="gap"):
        inflow.accept(WINDOW_BYTES + 1, b"x")
    with pytest.raises(ProtocolError, match="credit"):
        inflow.accept(WINDOW_BYTES, b"x")
    with pytest.raises(ProtocolError, match="never sent"):
        Outflow().acknowledge(1)
