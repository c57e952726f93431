"""The bodies that a signature covers: held to be hashed, or signed chunk by chunk."""

import hashlib
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

from runtimes.base.sizes import MIB
from runtimes.protocol.leases import Denied

# Lambda takes the largest: 50 MB of code, in base64.
MAX_HELD_BYTES = 80 * MIB
MAX_HELD_BYTES_PER_SESSION = 2 * MAX_HELD_BYTES
# The rest of a held body is in a temporary file.
MEMORY_BYTES = 64 * 1024
# A chunk's signature goes before its data. SDKs send 64 to 128 KiB.
MAX_CHUNK_BYTES = MIB // 4
MAX_TRAILER_BYTES = 4096

_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,16});chunk-signature=[0-9a-f]{64}\r\n")
_MAX_CHUNK_HEAD_BYTES = 100
_TRAILER = re.compile(rb"(.*x-amz-trailer-signature:)[0-9a-f]{64}(\s*)", re.DOTALL)


@dataclass
class Allowance:
    """How much more one session may have held."""

    left: int = MAX_HELD_BYTES_PER_SESSION


class HeldBody:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._size = allowance, 0
        self._file = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115

    async def fill(self, body: AsyncIterator[bytes], limit: int) -> str:
        """Returns its SHA-256."""
        digest = hashlib.sha256()
        async for data in body:
            if self._size + len(data) > limit:
                raise too_large(limit)
            if len(data) > self._allowance.left:
                detail = f"A session's AWS requests may have {MAX_HELD_BYTES_PER_SESSION // MIB} MiB"
                raise Denied("aws_too_large", f"{detail} waiting to be signed. Try again.", status=503)
            self._size += len(data)
            self._allowance.left -= len(data)
            digest.update(data)
            with _disk_errors():
                self._file.write(data)
        with _disk_errors():
            self._file.flush()
        return digest.hexdigest()

    def text(self) -> str:
        self._file.seek(0)
        return self._file.read().decode("latin-1")

    async def replay(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while data := self._file.read(MEMORY_BYTES):
            yield data
        self.close()

    def close(self) -> None:
        self._allowance.left += self._size
        self._size = 0
        self._file.close()

    # A request can be dropped before its body is read, and then no `finally` in `replay` would run.
    __del__ = close


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"The gateway could not hold the body to sign it: {error.strerror}."
        raise Denied("aws_too_large", detail, status=503) from None


def too_large(limit: int) -> Denied:
    detail = f"The gateway must read this AWS request's body to sign it, so it may have {limit // 1024} KiB."
    return Denied("aws_too_large", detail, status=413)


async def with_chunks_signed(
    body: AsyncIterator[bytes], sign_next: Callable[[bytes, bool], bytes], *, trailer: bool
) -> AsyncIterator[bytes]:
    """The same aws-chunked body, of the same length. `sign_next` is told whether it signs the trailer."""
    malformed = Denied("bad_request", "The body is not in signed aws-chunked encoding.", status=400)
    waiting, ended = bytearray(), False
    async for data in body:
        waiting += data
        signed = bytearray()
        while not ended and (head := _CHUNK_HEAD.match(bytes(waiting[:_MAX_CHUNK_HEAD_BYTES]))):
            if (size := int(head[1], 16)) > MAX_CHUNK_BYTES:
                detail = f"A signed chunk may have at most {MAX_CHUNK_BYTES // 1024} KiB."
                raise Denied("aws_too_large", detail, status=413)
            if len(waiting) < (end := head.end() + (size + 2 if size else 0)):
                break
            chunk, ended = bytes(waiting[head.end() : end]), not size
            signed += b"%s;chunk-signature=%s\r\n%s" % (head[1], sign_next(chunk[:size], False), chunk)
            del waiting[:end]
        else:
            if len(waiting) > (MAX_TRAILER_BYTES if ended else _MAX_CHUNK_HEAD_BYTES):
                raise malformed
        if signed:
            yield bytes(signed)
    if not ended:
        raise malformed
    if not trailer:
        yield bytes(waiting)
    elif found := _TRAILER.fullmatch(bytes(waiting)):
        lines = b"".join(line + b"\n" for line in found[1].splitlines()[:-1] if line)
        yield found[1] + sign_next(lines, True) + found[2]
    else:
        raise malformed
