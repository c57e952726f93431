"""As much of a file as a model can take at once: some of its lines, or its picture."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from runtimes.base.sizes import MIB
from runtimes.protocol.client import Download
from runtimes.protocol.files import ReadFile
from runtimes.terminal.safe_text import SafeText
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, OutOfRange, TooLarge
from sessions.formats.inspection import media, rendering
from sessions.formats.inspection.images import image_structure
from sessions.models import Session, Tenant
from sessions.work.files import as_user, errors_about, full_path, path_detail

# Enough to know a format by.
SAMPLE_BYTES = 512
MAX_SKIPPED_BYTES = 256 * MIB


@dataclass(frozen=True)
class Lines:
    """Safe text, of the bytes from `start` up to `end`."""

    size: int
    text: str
    start: int
    end: int
    count: int
    more: bool
    ends_within_line: bool


@dataclass(frozen=True)
class Picture:
    """`png` is None if the tenant's exports are reviewed."""

    size: int
    width: int
    height: int
    png: bytes | None


def read_excerpt(
    session: Session,
    path: str,
    *,
    actor: Actor,
    max_bytes: int,
    offset: int = 0,
    first_line: int = 1,
    lines: int | None = None,
) -> Lines | Picture:
    """Lines are counted from `offset`."""
    request = ReadFile(session.id, path := full_path(path), offset=offset)
    with errors_about(path):
        size, call = as_user(session, request.user, actor, lambda client: client.open(request))
        with call:
            chunks, found = _chunks(call), None
            head = _take(chunks, SAMPLE_BYTES)
            if not offset and (form := media.identify(head[:SAMPLE_BYTES])[0]).family is media.Family.IMAGE:
                found = _picture(session, form, size, chain([head], chunks))
            excerpt = found or _lines(chain([head], chunks), size, offset, first_line, lines, max_bytes)
    audit.record("file_read", session, actor=actor, **path_detail(path), size=size)
    return excerpt


def _chunks(call: Download) -> Iterator[bytes]:
    while (chunk := call.receive()) is not None:
        yield chunk


def _take(chunks: Iterator[bytes], least: int) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= least:
            break
    return bytes(data)


def _picture(session: Session, form: media.Format, size: int, chunks: Iterator[bytes]) -> Picture:
    if session.tenant.exports != Tenant.Exports.OPEN:
        return Picture(size, 0, 0, None)
    if len(data := _take(chunks, rendering.MAX_IMAGE_BYTES + 1)) > rendering.MAX_IMAGE_BYTES:
        raise TooLarge("image_too_large", f"An image may have at most {rendering.MAX_IMAGE_BYTES:,} bytes.")
    if not (png := rendering.fit_for_model(data)):
        raise Conflict(
            "image_unreadable",
            f"It could not be decoded. It may be damaged, or have over {rendering.MAX_PIXELS:,} pixels.",
        )
    image = image_structure(form, data)
    return Picture(size, image.width, image.height, png)


def _lines(
    chunks: Iterator[bytes], size: int, offset: int, first_line: int, lines: int | None, max_bytes: int
) -> Lines:
    skipped, rest = _skip_lines(chunks, first_line - 1)
    data = _take(chain([rest], chunks), max_bytes + 1)
    if not data and (offset or skipped):
        raise OutOfRange("past_end", f"The file ends before that. It has {size} bytes.")
    *whole, partial = data[:max_bytes].split(b"\n", min(lines or max_bytes, max_bytes))
    # A line is cut only if it is too long by itself.
    if whole and (len(whole) == lines or len(data) > max_bytes):
        partial = b""
    taken, stream = b"\n".join([*whole, partial]), SafeText()
    text, more = stream.feed(taken), len(taken) < len(data)
    if not more:
        text += stream.finish()
    start = offset + skipped
    end = start + len(taken) - stream.held
    return Lines(size, text, start, end, len(whole) + bool(partial), more, more and bool(partial))


def _skip_lines(chunks: Iterator[bytes], count: int) -> tuple[int, bytes]:
    """How many bytes those lines have, and what is left of the last chunk."""
    skipped, left = 0, count
    for chunk in chunks:
        if (ends := chunk.count(b"\n")) >= left:
            rest = chunk.split(b"\n", left)[-1]
            return skipped + len(chunk) - len(rest), rest
        skipped, left = skipped + len(chunk), left - ends
        if skipped > MAX_SKIPPED_BYTES:
            raise TooLarge("too_far", f"That line is over {MAX_SKIPPED_BYTES:,} bytes in. Give an offset.")
    raise OutOfRange("past_end", f"The file ends on line {count - left + 1}.")
