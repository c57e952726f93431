"""Tars to send to the engine. What is in them belongs to root unless it is said otherwise."""

import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from runtimes.drivers.docker.engine import streamed


def of_folder(folder: Path, name: str) -> Iterator[bytes]:
    def for_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mode = 0o755 if member.mode & 0o100 else 0o644
        return member

    def write(file: BinaryIO) -> None:
        with tarfile.open(fileobj=file, mode="w|") as tar:
            tar.add(folder, name, filter=for_root)

    return streamed(write)


def of_files(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def of_empty_folders(names: Iterable[str], owner: int) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.uid, member.gid = tarfile.DIRTYPE, 0o755, owner, owner
            tar.addfile(member)
    return packed.getvalue()
