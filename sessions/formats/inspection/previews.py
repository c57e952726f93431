"""Inert, paged views of a file, as plain data. Whatever a view leaves out, its notes say."""

from typing import IO, Any

from runtimes.base.sizes import MIB
from sessions.formats.archives.entries import Entry
from sessions.formats.archives.listing import list_archive
from sessions.formats.encoding import SAMPLE_BYTES, Encoding, chosen_encoding
from sessions.formats.inspection import media, rendering
from sessions.formats.inspection.diffs import diff
from sessions.formats.inspection.images import image_structure
from sessions.formats.inspection.rendering import TRANSPARENCY_WARNINGS, Transparency, render_image
from sessions.formats.inspection.tables import read_table, table_page
from sessions.formats.inspection.text import (
    encoding_note,
    escaped,
    line_end,
    one_line,
    read_at,
    with_newlines,
)

__all__ = ["diff", "preview", "render_image"]

TEXT_PAGE_BYTES = 64 * 1024
LINE_SEARCH_BYTES = 4096
MAX_COUNTED_BYTES = 256 * MIB
MAX_TABLE_BYTES = 8 * MIB
HEX_PAGE_BYTES = 4096
ENTRIES_PER_PAGE = 500
MAX_PATH_CHARACTERS = 500
MAX_PAGE = 2**40  # Far past any file's end, and small enough for every offset to be a valid one.

_PRINTABLE = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))


def preview(
    path: str, file: IO[bytes], size: int, *, page: int = 1, as_text: bool = False, codec: str | None = None
) -> dict[str, Any]:
    """One page of a file. `as_text` gives a table's plain text, and an image's or archive's hex dump.

    With a `codec` from `encoding.text_codec`, any file is read as text in it.
    """
    page = min(max(page, 1), MAX_PAGE)
    head = read_at(file, 0, min(size, SAMPLE_BYTES))
    form, encoding = media.identify(head)
    encoding = chosen_encoding(codec, head) if codec else encoding
    suffix = media.suffix_of(path)
    if encoding:
        view = _table(file, size, encoding, suffix, page) if not as_text else None
        view = view or _text(file, size, encoding, line_end(encoding.decode(head)), page)
        view["notes"].insert(0, encoding_note(encoding, chosen=bool(codec)))
        if suffix in media.MARKUP_TYPES:
            view["notes"].append("HTML and SVG are shown as source, never rendered.")
    elif form.family is media.Family.IMAGE and not as_text:
        view = _image(form, file, size, page)
    elif form.family is media.Family.ARCHIVE and not as_text:
        view = _archive(form, file, size, page)
    else:
        view = _binary(form, file, size, page)
    return {"page": page, "encoding": encoding and encoding.codec, **view}


def _table(file: IO[bytes], size: int, encoding: Encoding, suffix: str, page: int) -> dict[str, Any] | None:
    if suffix not in media.TABLE_SUFFIXES:
        return None
    whole = size <= MAX_TABLE_BYTES
    text = encoding.decode_start(read_at(file, 0, min(size, MAX_TABLE_BYTES)), whole=whole)
    view = table_page(read_table(text, suffix), page, whole=whole)
    return view and {"kind": "table", **view}


def _text(file: IO[bytes], size: int, encoding: Encoding, ending: str, page: int) -> dict[str, Any]:
    start, end = (_page_start(file, size, encoding, ending, number) for number in (page, page + 1))
    raw = with_newlines(encoding.decode(read_at(file, start, end - start)), ending)
    text = escaped(raw)
    notes = []
    if text != raw:
        notes.append("Control and invisible characters are shown as escapes, such as \\x1b.")
    if end < size and not raw.endswith("\n"):
        notes.append("The last line continues on the next page.")
    first_line = None
    if start <= MAX_COUNTED_BYTES // encoding.unit_bytes:
        first_line = 1 + sum(
            _count_lines(read_at(file, at, min(MIB, start - at)), encoding, ending)
            for at in range(0, start, MIB)
        )
    else:
        notes.append(f"Lines are not numbered this far into a file. This page starts at byte {start:,}.")
    return {"kind": "text", "has_more": end < size, "notes": notes, "text": text, "first_line": first_line}


def _count_lines(data: bytes, encoding: Encoding, ending: str) -> int:
    if encoding.unit_bytes == 1:
        return data.count(ending.encode())
    return data.decode(encoding.codec, "ignore").count(ending)


def _page_start(file: IO[bytes], size: int, encoding: Encoding, ending: str, page: int) -> int:
    """Just after a fixed offset, between lines or else characters, so that any page is one seek away."""
    if page == 1:
        return len(encoding.bom)
    offset = (page - 1) * TEXT_PAGE_BYTES
    if offset >= size:
        return size
    window = read_at(file, offset, LINE_SEARCH_BYTES)
    wanted = ending.encode(encoding.codec)
    for at in range(0, len(window), encoding.unit_bytes):
        if window.startswith(wanted, at):
            return offset + at + encoding.unit_bytes
    if encoding.codec == "utf-8":
        return offset + next((at for at, byte in enumerate(window[:4]) if byte & 0xC0 != 0x80), 0)
    if encoding.unit_bytes == 2:
        unit = int.from_bytes(window[:2], "little" if encoding.codec.endswith("le") else "big")
        return offset + 2 * (0xDC00 <= unit <= 0xDFFF)
    return offset


def _image(form: media.Format, file: IO[bytes], size: int, page: int) -> dict[str, Any]:
    whole = size <= rendering.MAX_IMAGE_BYTES
    image = image_structure(form, read_at(file, 0, size if whole else SAMPLE_BYTES))
    notes = image.hidden_data(size, whole=whole)
    if not whole or image.width * image.height > rendering.MAX_PIXELS:
        notes.append("The image is too large to show.")
    elif image.width and image.height:
        notes.append("This is a fresh copy of the pixels. The file's metadata is not shown.")
        if min(image.width, image.height) > rendering.MAX_SHORT_SIDE:
            notes.append(f"It is scaled down to {rendering.MAX_SHORT_SIDE:,} pixels on its shorter side.")
        if (pages := rendering.page_count(image)) > 1:
            notes.append(f"It is so long that it is shown on {pages:,} pages, which overlap a little.")
        transparency = rendering.transparency_of(file, size) if image.has_alpha else Transparency.NONE
        if transparency in TRANSPARENCY_WARNINGS:
            notes.append(TRANSPARENCY_WARNINGS[transparency])
        return {
            "kind": "image",
            "has_more": page < pages,
            "notes": notes,
            "width": image.width,
            "height": image.height,
            "pages": pages,
            "transparency": transparency.value,
        }
    view = _binary(form, file, size, page)
    view["notes"] += notes
    return view


def _archive(form: media.Format, file: IO[bytes], size: int, page: int) -> dict[str, Any]:
    listing = list_archive(file, size, is_zip=form is media.ZIP)
    end = page * ENTRIES_PER_PAGE
    entries = [
        {"path": one_line(_entry_name(entry), MAX_PATH_CHARACTERS), "size": entry.size}
        for entry in listing.entries[end - ENTRIES_PER_PAGE : end]
    ]
    notes = [f"This is {form.name}. Names and sizes are as it claims them, and contents are not shown."]
    if listing.note:
        notes.append(listing.note)
    if any(len(str(entry["path"])) == MAX_PATH_CHARACTERS for entry in entries):
        notes.append(f"Names are cut at {MAX_PATH_CHARACTERS} characters.")
    return {"kind": "archive", "has_more": end < len(listing.entries), "notes": notes, "entries": entries}


def _entry_name(entry: Entry) -> str:
    return f"{entry.name} -> {entry.link_target or '(a link)'}" if entry.is_link else entry.name


def _binary(form: media.Format, file: IO[bytes], size: int, page: int) -> dict[str, Any]:
    start = min((page - 1) * HEX_PAGE_BYTES, size)
    data = read_at(file, start, HEX_PAGE_BYTES)
    rows = ((start + at, data[at : at + 16]) for at in range(0, len(data), 16))
    return {
        "kind": "binary",
        "has_more": start + HEX_PAGE_BYTES < size,
        "notes": [f"This is {form.name}, shown as a hex dump."],
        "text": "".join(
            f"{at:08x}  {row.hex(' '):47}  |{row.translate(_PRINTABLE).decode()}|\n" for at, row in rows
        ),
    }
