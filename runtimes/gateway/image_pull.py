"""Downloads an image from a registry into a folder, laid out as `images.oci` reads it."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from runtimes.base.sizes import MIB
from runtimes.base.waiting import uninterruptible
from runtimes.gateway.registry import Registry
from runtimes.images import oci
from runtimes.protocol.images import ImportFailed

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)


class Platform(Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""


class Descriptor(Struct, frozen=True):
    """Its `urls` are not read: every part comes from the registry."""

    # It becomes part of a URL, and a file's name.
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0)]
    platform: Platform | None = None


class _Document(Struct):
    """A manifest, or an index of them."""

    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


@dataclass(frozen=True)
class Manifest:
    content: bytes
    blobs: list[Descriptor]


async def fetch_manifest(registry: Registry, version: str) -> Manifest:
    """Of an index, the one for this host."""
    content, document = await _fetch_document(registry, version)
    if document.manifests:
        content, document = await _fetch_document(registry, _for_this_host(document.manifests).digest)
    if document.config is None:
        raise _not_an_image()
    if len(document.layers) > oci.MAX_LAYERS:
        raise ImportFailed("too_large", f"The image has more than {oci.MAX_LAYERS} layers.")
    return Manifest(
        content, list({each.digest: each for each in (document.config, *document.layers)}.values())
    )


async def _fetch_document(registry: Registry, version: str) -> tuple[bytes, _Document]:
    async with registry.get(f"manifests/{version}", _MANIFEST_TYPES) as response:
        content = await response.read(oci.MAX_JSON_BYTES)
    if version.startswith("sha256:") and version != f"sha256:{hashlib.sha256(content).hexdigest()}":
        raise ImportFailed("bad_image", f"The image's manifest does not match its digest, {version}.")
    try:
        return content, msgspec.json.decode(content, type=_Document)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise _not_an_image() from None


def _not_an_image() -> ImportFailed:
    return ImportFailed(
        "bad_image", "It is not an OCI image, or a Docker one of schema 2, with SHA-256 digests."
    )


def _for_this_host(manifests: list[Descriptor]) -> Descriptor:
    architecture = oci.own_architecture()
    by_variant = {
        each.platform.variant: each
        for each in reversed(manifests)
        if each.platform and (each.platform.os, each.platform.architecture) == ("linux", architecture)
    }
    if not by_variant:
        raise ImportFailed(
            "bad_image", f"The image has no version for linux/{architecture}, which this host runs."
        )
    # The lowest variant asks the least of the CPU.
    return by_variant[min(by_variant)]


async def download(
    registry: Registry, manifest: Manifest, folder: Path, on_bytes: Callable[[int], None]
) -> None:
    """No blob may pass its stated size. Their digests are checked when the folder is read."""
    await uninterruptible(asyncio.to_thread((folder / "manifest.json").write_bytes, manifest.content))
    for blob in manifest.blobs:
        with (folder / blob.digest.removeprefix("sha256:")).open("xb") as file:
            unwritten = bytearray()
            async with registry.get(f"blobs/{blob.digest}") as response:
                async for piece in response.pieces(blob.size):
                    on_bytes(len(piece))
                    unwritten += piece
                    if len(unwritten) >= MIB:
                        await uninterruptible(asyncio.to_thread(file.write, unwritten))
                        unwritten.clear()
            await uninterruptible(asyncio.to_thread(file.write, unwritten))
