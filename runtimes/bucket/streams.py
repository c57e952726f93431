"""A state that is one stream of bytes, such as an archive. Both calls block."""

import hashlib
import time
from collections.abc import Iterator
from functools import partial
from typing import IO

from runtimes.base.sizes import MIB
from runtimes.bucket import manifests, packs
from runtimes.bucket.manifests import Entry, Manifest, Piece
from runtimes.bucket.packs import Check
from runtimes.bucket.sealing import damaged
from runtimes.protocol.bucket import StateRef, Stored

NAME = b"stream"


def store_stream(ref: StateRef, file: IO[bytes], check: Check) -> Stored:
    """`check` is last called at the stream's end, before the state is made whole."""
    entry, taken_at = Entry(NAME, "file"), time.time()
    manifest = Manifest([entry])

    def new_chunks() -> Iterator[tuple[bytes, bytes]]:
        while data := file.read(MIB):
            entry.pieces.append(piece := Piece(entry.size, len(data), hashlib.sha256(data).digest()))
            entry.size += len(data)
            if piece.digest not in manifest.places:
                yield piece.digest, data

    return Stored(taken_at=taken_at, size_bytes=packs.send(ref, manifest, new_chunks(), check), needs=[])


def fetch_stream(ref: StateRef, file: IO[bytes], check: Check) -> None:
    """Only bytes that were stored are written. If it returns, all were."""
    manifest = manifests.read(ref)
    if [(each.path, sum(piece.size for piece in each.pieces) - each.size) for each in manifest.entries] != [
        (NAME, 0)
    ]:
        raise damaged("it is not a stream")
    groups = packs.ranges(manifest.entries[0].pieces, manifest.places)
    requests = (partial(packs.fetch, ref, group, manifest.places) for group in groups)
    for chunks in packs.in_parallel(requests, packs.GETS_AT_ONCE):
        for _, data in chunks:
            check()
            file.write(data)
