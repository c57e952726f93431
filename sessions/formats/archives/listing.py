"""Lists an archive for a reviewer, within tighter limits than an upload has. Nothing is unpacked."""

import time
from dataclasses import dataclass
from typing import IO

from runtimes.base.sizes import MIB
from sessions.formats.archives.entries import BadArchive, Entry, Limits, OverLimit, UnknownFormat
from sessions.formats.archives.tars import tar_entries
from sessions.formats.archives.zips import zip_entries

MAX_ENTRIES = 10_000
MAX_SECONDS = 1.0
MAX_EXPANDED_BYTES = 128 * MIB

_LIMITS = Limits(zip_directory_bytes=2 * MIB, tar_header_bytes=4 * MIB)


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    # Why there may be more entries than these.
    note: str = ""


def list_archive(file: IO[bytes], size: int, *, is_zip: bool) -> Listing:
    deadline, total = time.monotonic() + MAX_SECONDS, 0

    def metered(chunk: bytes) -> bytes:
        nonlocal total
        total += len(chunk)
        if total > MAX_EXPANDED_BYTES or time.monotonic() > deadline:
            raise OverLimit("is too large to list.")
        return chunk

    entries: list[Entry] = []
    try:
        for entry in (
            zip_entries(file, size, _LIMITS) if is_zip else tar_entries(file, _LIMITS, meter=metered)
        ):
            if len(entries) == MAX_ENTRIES:
                raise OverLimit("has too many entries to list.")
            entries.append(entry)
    except OverLimit:
        return Listing(entries, "It is too large to list in full.")
    except UnknownFormat:
        return Listing(entries, "It holds no zip or tar archive, so it is not listed.")
    except BadArchive:
        return Listing(entries, "It is damaged, so it may hold more than is listed.")
    return Listing(entries)
