"""Storing files as a state, without the chunks that an earlier state has."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from uuid import UUID

from msgspec import structs

from runtimes.bucket import manifests, packs
from runtimes.bucket.manifests import Manifest
from runtimes.bucket.packs import Check
from runtimes.bucket.sources import Source, entry_of, read
from runtimes.protocol.bucket import StateRef
from runtimes.protocol.errors import NodeError

# Each costs a wake at least one request.
MAX_NEEDS = 8

log = logging.getLogger(__name__)


def store(
    ref: StateRef, sources: Iterable[Source], base: UUID | None, check: Check
) -> tuple[int, list[UUID]]:
    """Blocks. Returns the size of its own objects, and the other states that it needs."""
    earlier = _read_base(structs.replace(ref, id=base)) if base else Manifest()
    by_name = {entry.path: entry for entry in earlier.entries}
    scanned = [(source, entry_of(source, by_name.get(source.name), check)) for source in sources]
    manifest = Manifest([entry for _, entry in scanned])
    _refer_to(earlier, manifest)
    needs = list(manifest.pack_bytes)

    def new_chunks() -> Iterator[tuple[bytes, bytes]]:
        for source, entry in scanned:
            if any(piece.digest not in manifest.places for piece in entry.pieces):
                with source.opened() as file:
                    for piece in entry.pieces:
                        if piece.digest not in manifest.places:
                            yield piece.digest, read(file, piece.offset, piece.size)

    return packs.send(ref, manifest, new_chunks(), check), needs


def _read_base(ref: StateRef) -> Manifest:
    try:
        return manifests.read(ref)
    except NodeError as error:
        if error.code == "storage_unavailable":
            raise
        log.warning("State %s cannot serve as a base, so everything is sent: %s", ref.id.hex, error)
        return Manifest()


def _refer_to(earlier: Manifest, manifest: Manifest) -> None:
    """Only to states that are at least half in use, so that the bucket keeps at most twice what is needed."""
    digests = {piece.digest for entry in manifest.entries for piece in entry.pieces}
    places = {digest: place for digest, place in earlier.places.items() if digest in digests}
    used: Counter[UUID] = Counter()
    for place in places.values():
        used[place.state] += place.length
    worth_keeping = [state for state, size in used.most_common() if 2 * size >= earlier.pack_bytes[state]]
    manifest.pack_bytes = {state: earlier.pack_bytes[state] for state in worth_keeping[:MAX_NEEDS]}
    manifest.places = {digest: each for digest, each in places.items() if each.state in manifest.pack_bytes}
