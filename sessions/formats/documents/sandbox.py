"""Runs the parser, and checks its answer. A document may have taken it over, so it may crash, hang or lie."""

import io
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from runtimes.base import python_child
from runtimes.base.sizes import MIB
from sessions.formats.documents import messages
from sessions.formats.documents.messages import Block, Failure, Kind, Pixels, Summary, Unreadable

MAX_FILE_BYTES = 64 * MIB
# For each web or worker process.
MAX_AT_ONCE, MAX_AT_ONCE_PER_TENANT = 3, 1
MAX_WAIT_SECONDS = 60

_COMMAND = [sys.executable, "-P", "-m", "sessions.formats.documents.parser"]
_INVALID_ANSWER = "The parser's answer was not valid. The file may be built to attack it."
_running: Counter[int] = Counter()
_changed = threading.Condition()


@dataclass(frozen=True)
class Document:
    summary: Summary
    # Still as JSON, which takes a tenth of the memory.
    pages: list[bytes]

    def blocks(self, page: int) -> list[Block]:
        if page > len(self.pages):
            return []
        blocks = _decode(self.pages[page - 1], list[Block], messages.MAX_PAGE_BYTES)
        lines = (line for block in blocks for line in messages.lines_of(block))
        if len(blocks) + sum(map(messages.count_items, lines)) > messages.MAX_PAGE_ITEMS:
            raise Unreadable(_INVALID_ANSWER)
        return blocks


def read_document(kind: Kind, file: IO[bytes], *, tenant: int) -> Document:
    summary, rest = _ask([kind], file, tenant, Summary)
    *pages, unended = rest.split(b"\n", messages.MAX_PAGES)
    if unended:
        raise Unreadable(_INVALID_ANSWER)
    return Document(summary, pages)


def render_picture(kind: Kind, file: IO[bytes], number: int, *, tenant: int) -> bytes:
    """A PDF's page, or a picture in another document. The parser gives only pixels, and the PNG is ours."""
    from PIL import Image  # Imported late: few processes need it.

    size, pixels = _ask([kind, str(number)], file, tenant, Pixels)
    if len(pixels) != size.width * size.height * 3:
        raise Unreadable(_INVALID_ANSWER)
    png = io.BytesIO()
    Image.frombytes("RGB", (size.width, size.height), pixels).save(png, "PNG", compress_level=3)
    return png.getvalue()


def _decode(line: bytes, expected: Any, max_bytes: int) -> Any:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        if len(line) <= max_bytes:
            return msgspec.json.decode(line, type=expected)
    raise Unreadable(_INVALID_ANSWER)


@contextmanager
def _turn(tenant: int) -> Iterator[None]:
    with _changed:
        if not _changed.wait_for(
            lambda: _running.total() < MAX_AT_ONCE and _running[tenant] < MAX_AT_ONCE_PER_TENANT,
            MAX_WAIT_SECONDS,
        ):
            raise Unreadable("Too many other documents are being read. Try again in a minute.")
        _running[tenant] += 1
    try:
        yield
    finally:
        with _changed:
            _running[tenant] -= 1
            _changed.notify_all()


def _ask(arguments: list[str], file: IO[bytes], tenant: int, expected: type) -> tuple[Any, bytes]:
    with _turn(tenant):
        file.seek(0)
        data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Unreadable(f"It is larger than {MAX_FILE_BYTES // MIB} MiB.")
        try:
            answer = _run(arguments, data)
        except OSError as error:
            raise Unreadable(f"The parser could not be started: {error.strerror}.") from error
    line, _, rest = answer.partition(b"\n")
    header = _decode(line, expected | Failure, messages.MAX_SUMMARY_BYTES)
    if isinstance(header, Failure):
        raise Unreadable(header.reason)
    return header, rest


def _run(arguments: list[str], data: bytes) -> bytes:
    # Pipes, since with a file's descriptor the parser could map the file and change it.
    with subprocess.Popen(
        [*_COMMAND, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=python_child.environment(),
        start_new_session=True,
    ) as child:
        assert child.stdin
        assert child.stdout
        # The parser's own alarm ends both of these waits. Once confined, it cannot cancel or catch that.
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(data)
        answer = child.stdout.read(messages.MAX_ANSWER_BYTES + 1)
        if len(answer) > messages.MAX_ANSWER_BYTES:
            child.kill()
            raise Unreadable(_INVALID_ANSWER)
    if -child.returncode in (signal.SIGALRM, signal.SIGXCPU):
        raise Unreadable("It takes too long to read.")
    if child.returncode:
        raise Unreadable(
            f"The parser crashed (status {child.returncode}). The file may be damaged, or need more than "
            f"{messages.MAX_MEMORY_BYTES // MIB} MiB of memory."
        )
    return answer
