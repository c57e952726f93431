"""The checksums of a snapshot's files. A wake waits for them, so they use several cores.

They find damage. No hash would find forgery, since whoever can write the files can write the manifest.
"""

import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from io import BufferedReader
from pathlib import Path

from xxhash import xxh3_128

from runtimes.base.sizes import MIB

# Part of the stored format.
PIECE_BYTES = 16 * MIB
MAX_THREADS = 8
_REREAD_SECONDS = 300


def _xxh3_of_piece(descriptor: int, start: int) -> bytes:
    # Not mmap: a block that the disk cannot read would kill the node with SIGBUS.
    digest, buffer, end = xxh3_128(), memoryview(bytearray(MIB // 2)), start + PIECE_BYTES
    while count := os.preadv(descriptor, [buffer[: end - start]], start):
        digest.update(buffer[:count])
        start += count
    return digest.digest()


def _xxh3(file: BufferedReader) -> str:
    """The hash of the hashes of its pieces."""
    starts = range(0, os.fstat(file.fileno()).st_size, PIECE_BYTES)
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as threads:
        return xxh3_128(b"".join(threads.map(partial(_xxh3_of_piece, file.fileno()), starts))).hexdigest()


def _sha256(file: BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


_ALGORITHMS = {"xxh3": _xxh3, "sha256": _sha256}


@dataclass
class _Reading:
    lock: threading.Lock = field(default_factory=threading.Lock)
    checksum: str = ""


@lru_cache(256)
def _reading_of(algorithm: str, *identity: int) -> _Reading:
    return _Reading()


def checksum(path: Path, algorithm: str) -> str:
    """Copies that start together read a checkpoint's file once between them."""
    with open(path, "rb") as file:
        status, period = os.fstat(file.fileno()), int(time.monotonic() // _REREAD_SECONDS)
        reading = _reading_of(
            algorithm, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, period
        )
        with reading.lock:
            if not reading.checksum or status.st_nlink == 1:
                reading.checksum = _ALGORITHMS[algorithm](file)
            return reading.checksum
