"""A state's manifest: its files, and where each chunk of them lies. Fields are stored by position."""

from typing import Annotated, Literal
from uuid import UUID

from msgspec import DecodeError, Meta, Struct, msgpack

from runtimes.base.sizes import MIB
from runtimes.bucket import objects
from runtimes.bucket.sealing import FINGERPRINT_BYTES, Cipher, damaged, fingerprint
from runtimes.protocol.bucket import StateRef
from runtimes.protocol.errors import NodeError

MAGIC = b"stockade-state 1\n"
MAX_MANIFEST_BYTES, MAX_CHUNK_BYTES = 256 * MIB, 16 * MIB

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Piece(Struct, array_like=True, frozen=True, gc=False):
    """A chunk as part of a file. What no piece covers is zeros."""

    offset: Count
    size: Annotated[int, Meta(gt=0, le=MAX_CHUNK_BYTES)]
    digest: bytes


class Entry(Struct, array_like=True, gc=False):
    path: bytes
    kind: Literal["folder", "file", "link"]
    mode: Annotated[int, Meta(ge=0, le=0o777)] = 0o600
    mtime_ns: int = 0
    size: Count = 0
    target: bytes = b""
    pieces: list[Piece] = []


class Place(Struct, array_like=True, frozen=True, gc=False):
    """Where a sealed chunk lies."""

    state: UUID
    pack: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\.pack\Z")]
    offset: Count
    length: Annotated[int, Meta(gt=0, le=2 * MAX_CHUNK_BYTES)]


class Manifest(Struct, array_like=True):
    # Each after its folder.
    entries: list[Entry] = []
    # By the SHA-256 of the chunk.
    places: dict[bytes, Place] = {}
    # For each state that a place names, the size of all its packs.
    pack_bytes: dict[UUID, Count] = {}


def write(ref: StateRef, manifest: Manifest) -> int:
    """This makes the state whole. Returns the object's size."""
    if len(plain := msgpack.encode(manifest)) > MAX_MANIFEST_BYTES:
        raise NodeError("not_storable", f"The list of its files is over {MAX_MANIFEST_BYTES // MIB} MiB.")
    data = MAGIC + fingerprint(ref.key) + Cipher(ref.key, ref.id).seal(plain, MAGIC)
    objects.put(ref.bucket, ref.id, objects.MANIFEST, data)
    return len(data)


def read(ref: StateRef) -> Manifest:
    data = objects.get(ref.bucket, ref.id, objects.MANIFEST, MAX_MANIFEST_BYTES + MIB)
    sealed_at = len(MAGIC) + FINGERPRINT_BYTES
    if not data.startswith(MAGIC) or len(data) < sealed_at:
        raise damaged("its manifest is in no format that this release knows")
    if data[len(MAGIC) : sealed_at] != fingerprint(ref.key):
        raise NodeError("wrong_key", "The stored state was written under another key.")
    plain = Cipher(ref.key, ref.id).open(data[sealed_at:], MAGIC, MAX_MANIFEST_BYTES)
    try:
        manifest = msgpack.decode(plain, type=Manifest)
    except DecodeError:
        raise damaged("its manifest is malformed") from None
    _validate(manifest)
    return manifest


def _validate(manifest: Manifest) -> None:
    """Another node wrote it, and root will write what it names. So no path passes through a link."""
    kinds: dict[bytes, str] = {}
    for entry in manifest.entries:
        parent, slash, name = entry.path.rpartition(b"/")
        in_folder = not slash or kinds.get(parent) == "folder"
        if not in_folder or name in (b"", b".", b"..") or b"\0" in name + entry.target or entry.path in kinds:
            raise damaged("a path in it is not allowed")
        kinds[entry.path], end = entry.kind, 0
        for piece in entry.pieces:
            if entry.kind != "file" or piece.offset < end or piece.digest not in manifest.places:
                raise damaged("a file in it is malformed")
            end = piece.offset + piece.size
        if end > entry.size:
            raise damaged("a file in it is malformed")
    if not {place.state for place in manifest.places.values()} <= manifest.pack_bytes.keys():
        raise damaged("its manifest is malformed")
