"""A session's one snapshot, and whether it may be restored.

It is valid only while its manifest exists. The volume changes as soon as anything runs, and old memory over
newer files would corrupt them, so the manifest is durably removed first.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import zstandard

from runtimes.base import disk_space
from runtimes.base.durable import read_json, sync_path, write_json
from runtimes.base.sizes import MIB
from runtimes.protocol.specs import Origin
from runtimes.storage.checksums import checksum

FORMAT = 2
# The checksum of each format that can be read.
ALGORITHMS = {1: "sha256", 2: "xxh3"}
# A file may be there under this suffix instead, compressed. Its checksum is still that of the plain file.
PACKED = ".zst"


class Damaged(Exception):
    """The snapshot is not as it was written."""


class _Manifest(NamedTuple):
    format: int
    origin: Origin
    checksums: dict[str, str]


@contextmanager
def _atomic_write(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(path.name + ".new")
    try:
        with open(draft, "wb") as file:
            yield file
        sync_path(draft)
        draft.replace(path)
        sync_path(path.parent)
    finally:
        draft.unlink(missing_ok=True)


class Snapshot:
    def __init__(self, session_folder: Path) -> None:
        self.folder = session_folder / "snapshot"
        self.manifest = session_folder / "snapshot.json"

    @property
    def valid(self) -> bool:
        return self.manifest.exists()

    def begin(self) -> None:
        self.discard()
        self.folder.mkdir()

    def commit(self, origin: Origin) -> None:
        checksums = {}
        for path in self.folder.iterdir():
            checksums[path.name] = checksum(path, ALGORITHMS[FORMAT])
            sync_path(path)
        sync_path(self.folder)
        self._write(_Manifest(FORMAT, origin, checksums))

    def link_from(self, source: "Snapshot", *, sync: bool = True) -> None:
        """Become the same snapshot. Its files are replaced, and never written to, so they can be shared."""
        manifest = source._read()
        self.begin()
        for path in source.folder.iterdir():
            if path.suffix != ".new":
                os.link(path, self.folder / path.name)
        if sync:
            sync_path(self.folder)
        self._write(manifest, sync=sync)

    def origin(self) -> Origin:
        return self._read().origin

    def verify(self) -> None:
        """gVisor does not check its page file, and would restore altered memory without a word.

        It unpacks first. A host that has no room for that raises OSError, and the snapshot stays valid.
        """
        manifest = self._read()
        for name, expected in manifest.checksums.items():
            self._unpack(self.folder / name)
            try:
                if checksum(self.folder / name, ALGORITHMS[manifest.format]) != expected:
                    raise Damaged(f"Its file {name} does not match its checksum.")
            except OSError as error:
                raise Damaged(f"Its file {name} cannot be read: {error.strerror}.") from error

    def identity(self) -> bytes:
        return self.manifest.read_bytes()

    def unpacked_files(self) -> list[Path]:
        """Not those that a checkpoint has too, since packing them would only add a copy."""
        plain = [path for path in self.folder.iterdir() if path.suffix not in (PACKED, ".new")]
        return [path for path in plain if path.stat().st_nlink == 1]

    def packed_copy(self, path: Path) -> IO[bytes]:
        packed = tempfile.TemporaryFile(dir=self.folder.parent)  # noqa: SIM115  The caller closes it.
        with open(path, "rb") as plain:
            self._copy(zstandard.ZstdCompressor(level=3).stream_reader(plain), packed)
        packed.seek(0)
        return packed

    def replace_with_packed(self, path: Path, packed: IO[bytes]) -> None:
        with _atomic_write(path.with_name(path.name + PACKED)) as file:
            self._copy(packed, file)
        path.unlink()

    def _unpack(self, path: Path) -> None:
        if (packed := path.with_name(path.name + PACKED)).exists():
            try:
                with open(packed, "rb") as source, _atomic_write(path) as file:
                    self._copy(zstandard.ZstdDecompressor().stream_reader(source), file)
            except zstandard.ZstdError as error:
                raise Damaged(f"Its file {packed.name} cannot be unpacked: {error}.") from error
            packed.unlink()

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while data := source.read(MIB):
            disk_space.require_room(self.folder.parent, len(data))
            target.write(data)

    def invalidate(self) -> None:
        if self.valid:
            self.manifest.unlink()
            sync_path(self.manifest.parent)

    def discard(self) -> None:
        self.invalidate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def unlink_files(self) -> ExitStack:
        """Discard it, but free its files only when the result is closed. That takes 0.3 s for each GiB."""
        with ExitStack() as files:
            for path in self.folder.iterdir():
                files.enter_context(open(path, "rb"))
            self.discard()
            return files.pop_all()

    def _read(self) -> _Manifest:
        try:
            manifest = read_json(self.manifest)
            if (found := manifest["format"]) not in ALGORITHMS:
                raise Damaged(f"It has format {found}, which this release does not know.")
            return _Manifest(found, dict(manifest["origin"]), dict(manifest[ALGORITHMS[found]]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Damaged("Its manifest cannot be read.") from error

    def _write(self, manifest: _Manifest, *, sync: bool = True) -> None:
        content = {"format": manifest.format, "origin": manifest.origin}
        write_json(self.manifest, content | {ALGORITHMS[manifest.format]: manifest.checksums}, sync=sync)
