"""Sending and fetching chunks, which lie end to end in a few large objects."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from runtimes.base.sizes import MIB
from runtimes.bucket import manifests, objects
from runtimes.bucket.manifests import Manifest, Piece, Place
from runtimes.bucket.sealing import Cipher, damaged
from runtimes.protocol.bucket import StateRef

T = TypeVar("T")
# Called between steps. It raises to give up.
Check = Callable[[], None]

PACK_BYTES, PUTS_AT_ONCE = 16 * MIB, 2
# One request reads this much, and reads through a gap that costs less than another request would.
RANGE_BYTES, MAX_GAP_BYTES, GETS_AT_ONCE = 4 * MIB, MIB // 4, 4


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    threads = ThreadPoolExecutor(count, "bucket")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def in_parallel(jobs: Iterable[Callable[[], T]], count: int) -> Iterator[T]:
    """Their results, in order. Only a few are made ahead, so memory is bounded."""
    running: deque[Future[T]] = deque()
    with _threads(count) as threads:
        for job in jobs:
            running.append(threads.submit(job))
            if len(running) > count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def send(ref: StateRef, manifest: Manifest, chunks: Iterable[tuple[bytes, bytes]], check: Check) -> int:
    """Store these digests' chunks, and then the manifest with their places. Returns the bytes stored."""
    cipher = Cipher(ref.key, ref.id)

    def puts() -> Iterator[Callable[[], None]]:
        name, pack = "", bytearray()
        for digest, data in chunks:
            check()
            # Random, so that a late request of an earlier attempt can overwrite nothing.
            name = name or f"{os.urandom(8).hex()}.pack"
            sealed = cipher.seal(data, digest)
            manifest.places[digest] = Place(ref.id, name, len(pack), len(sealed))
            manifest.pack_bytes[ref.id] = manifest.pack_bytes.get(ref.id, 0) + len(sealed)
            pack += sealed
            if len(pack) >= PACK_BYTES:
                yield partial(objects.put, ref.bucket, ref.id, name, bytes(pack))
                name, pack = "", bytearray()
        if pack:
            yield partial(objects.put, ref.bucket, ref.id, name, bytes(pack))

    for _ in in_parallel(puts(), PUTS_AT_ONCE):
        pass
    check()
    return manifest.pack_bytes.get(ref.id, 0) + manifests.write(ref, manifest)


def ranges(pieces: Iterable[Piece], places: Mapping[bytes, Place]) -> Iterator[list[Piece]]:
    """The pieces in their order, in groups that one request can read."""
    group: list[Piece] = []
    for piece in pieces:
        if group and not _continues(places[group[0].digest], places[group[-1].digest], places[piece.digest]):
            yield group
            group = []
        group.append(piece)
    if group:
        yield group


def _continues(first: Place, last: Place, place: Place) -> bool:
    return (
        (place.state, place.pack) == (first.state, first.pack)
        and 0 <= place.offset - last.offset - last.length <= MAX_GAP_BYTES
        and place.offset - first.offset < RANGE_BYTES
    )


def fetch(ref: StateRef, group: list[Piece], places: Mapping[bytes, Place]) -> Iterator[tuple[Piece, bytes]]:
    """The request is made at once. Each chunk is opened only when it is taken, since it may be far larger."""
    first, last = places[group[0].digest], places[group[-1].digest]
    span = objects.get(
        ref.bucket, first.state, first.pack, last.offset + last.length - first.offset, first.offset
    )
    cipher = Cipher(ref.key, first.state)

    def opened(piece: Piece) -> tuple[Piece, bytes]:
        place = places[piece.digest]
        start = place.offset - first.offset
        data = cipher.open(span[start : start + place.length], piece.digest, piece.size)
        if len(data) != piece.size:
            raise damaged("a chunk has the wrong size")
        return piece, data

    return map(opened, group)
