"""Holds many files in one temporary file, so that a refusal or a crash leaves nothing to clear away."""

import hashlib
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any


@dataclass(frozen=True, slots=True)
class Content:
    offset: int
    size: int
    sha256: str


class _Slice(io.RawIOBase):
    def __init__(self, descriptor: int, content: Content) -> None:
        self._descriptor, self._content, self._at = descriptor, content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._content.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._content.size - self._at)]
        count = os.preadv(self._descriptor, [wanted], self._content.offset + self._at)
        self._at += count
        return count


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, chunks: Iterable[bytes]) -> Content:
        offset, digest = self._file.tell(), hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            self._file.write(chunk)
        return Content(offset, self._file.tell() - offset, digest.hexdigest())

    def open(self, content: Content) -> IO[bytes]:
        self._file.flush()
        return io.BufferedReader(_Slice(self._file.fileno(), content))
