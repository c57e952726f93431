"""Parses an image's container for its size and for hidden data. Decodes nothing."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from sessions.formats.inspection import media
from sessions.formats.inspection.text import pluralize

MAX_PARTS = 200_000
MAX_METADATA_BYTES = 64 * 1024

_PNG_METADATA = frozenset(
    b"PLTE tRNS cHRM gAMA iCCP sBIT sRGB cICP mDCV cLLI tEXt iTXt bKGD hIST pHYs sPLT eXIf tIME oFFs iDOT "
    b"orNT vpAg caNv".split()
)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


@dataclass
class Structure:
    width: int = 0
    height: int = 0
    end: int | None = None  # None if parsing stopped early.
    animated: bool = False
    has_alpha: bool = False  # Only decoding tells whether any pixel uses it.
    metadata_bytes: int = 0
    unreadable_metadata: bool = False

    def hidden_data(self, size: int, *, whole: bool) -> list[str]:
        """Describes what the file holds besides one picture."""
        sentences = []
        if self.end is not None and self.end < size:
            sentences.append(
                f"The file goes on for {pluralize(size - self.end, 'byte')} after the image's end."
            )
        if whole and (self.end is None or self.end > size or not self.width or not self.height):
            sentences.append("The image is damaged or cut short, so it may hold other data.")
        if self.animated:
            sentences.append("The image has more than one frame, and only the first is shown.")
        if self.unreadable_metadata:
            sentences.append("The image holds compressed text or private chunks, which are not shown.")
        if self.metadata_bytes > MAX_METADATA_BYTES:
            sentences.append(
                f"The image holds {self.metadata_bytes:,} bytes of metadata, which is not shown."
            )
        return sentences


def _png(data: bytes, image: Structure) -> None:
    image.width, image.height = struct.unpack_from(">II", data, 16)
    image.has_alpha = bool(data[25] & 4)
    at = 33
    for _ in range(MAX_PARTS):
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            image.end = at + 12
            return
        image.has_alpha |= name == b"tRNS"
        if name in (b"acTL", b"fcTL", b"fdAT"):
            image.animated = True
        elif name != b"IDAT":
            image.metadata_bytes += length
            compressed = name == b"iTXt" and data[at + 8 : at + 90].partition(b"\0")[2].startswith(b"\1")
            image.unreadable_metadata |= compressed or name not in _PNG_METADATA
        at += length + 12


def _jpeg(data: bytes, image: Structure) -> None:
    at = 2
    for _ in range(MAX_PARTS):
        if not (found := _JPEG_MARKER.search(data, at)):
            return
        marker, at = found[0][1], found.end()
        if marker == 0xD9:
            image.end = at
            return
        (length,) = struct.unpack_from(">H", data, at)
        if marker in _JPEG_FRAMES:
            image.height, image.width = struct.unpack_from(">HH", data, at + 3)
        elif marker >= 0xE0:
            image.metadata_bytes += length
        at += length


def _gif_palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _gif(data: bytes, image: Structure) -> None:
    image.width, image.height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + _gif_palette_bytes(flags)
    frames = 0
    part = 0
    for _ in range(MAX_PARTS):
        if part:
            length = data[at]
            at += length + 1
            image.metadata_bytes += length if part == 0x21 else 0
            part = part if length else 0
        elif (part := data[at]) == 0x21:
            image.has_alpha |= not frames and data[at + 1] == 0xF9 and bool(data[at + 3] & 1)
            at += 2
        elif part == 0x2C:
            frames += 1
            image.animated = frames > 1
            at += 11 + _gif_palette_bytes(data[at + 9])
        else:
            image.end = at + 1 if part == 0x3B else None
            return


def _webp(data: bytes, image: Structure) -> None:
    end = struct.unpack_from("<I", data, 4)[0] + 8
    at = 12
    pictures = 0
    for _ in range(MAX_PARTS):
        if at >= end:
            image.end = end
            return
        name, length = struct.unpack_from("<4sI", data, at)
        body = data[at + 8 : at + 18]
        image.has_alpha |= name in (b"ALPH", b"ANMF") or (name == b"VP8L" and bool(body[4] & 0x10))
        if name == b"VP8X":
            image.has_alpha |= bool(body[0] & 0x10)
            image.width, image.height = (int.from_bytes(body[i : i + 3], "little") + 1 for i in (4, 7))
        elif name == b"VP8 " and not image.width:
            image.width, image.height = (side & 0x3FFF for side in struct.unpack_from("<HH", body, 6))
        elif name == b"VP8L" and not image.width:
            (bits,) = struct.unpack_from("<I", body, 1)
            image.width, image.height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        if name in (b"VP8 ", b"VP8L", b"ANMF"):
            pictures += 1
            image.animated = pictures > 1
        elif name != b"ALPH":
            image.metadata_bytes += length
            image.unreadable_metadata |= name not in (b"VP8X", b"ANIM", b"ICCP", b"EXIF", b"XMP ")
        at += 8 + length + length % 2


def _bmp(data: bytes, image: Structure) -> None:
    start, header = struct.unpack_from("<II", data, 10)
    if header == 12:
        width, height, _, depth, compression, length = *struct.unpack_from("<HHHH", data, 18), 0, 0
    else:
        width, height, _, depth, compression, length = struct.unpack_from("<iiHHII", data, 18)
    image.width, image.height, image.metadata_bytes = abs(width), abs(height), start
    image.has_alpha = depth == 32
    if compression in (0, 3):
        length = (image.width * depth + 31) // 32 * 4 * image.height
    # Photoshop pads the file to a multiple of four bytes.
    image.end = len(data) if data[start + length : start + length + 3] == b"\0\0" else start + length


_PARSERS: dict[str, Callable[[bytes, Structure], None]] = {
    "image/png": _png,
    "image/jpeg": _jpeg,
    "image/gif": _gif,
    "image/webp": _webp,
    "image/bmp": _bmp,
}


def image_structure(form: media.Format, data: bytes) -> Structure:
    image = Structure()
    try:
        _PARSERS[form.media_type](data, image)
    except (struct.error, IndexError):
        image.end = None
    return image
