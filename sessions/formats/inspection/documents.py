"""Findings and previews of Excel, Word and PDF files, from what the confined parser says of them."""

import time
from collections import OrderedDict
from threading import Lock
from typing import IO, Any

import msgspec

from sessions.formats.documents import sandbox
from sessions.formats.documents.messages import Kind, Summary, Unreadable
from sessions.formats.documents.sandbox import Document
from sessions.formats.inspection import media, rendering
from sessions.formats.inspection.secrets import without_secrets
from sessions.formats.inspection.text import escaped, one_line, read_at

# Without it, a publication of slow files would hold one of the few importers for days.
PUBLICATION_SECONDS = 300
CACHED_DOCUMENTS = 4
MAX_SENTENCE_CHARACTERS = 300

_BY_SUFFIX: dict[str, Kind] = {"xlsx": "workbook", "xlsm": "workbook", "docx": "word", "docm": "word"}
_NOTES = {
    "workbook": "Values are as stored, without number formats, and nothing is calculated. "
    "Empty rows and columns are left out, and charts are not drawn.",
    "word": "This is the text, without its layout. Charts are not drawn.",
    "pdf": "Each page is a fresh picture, followed by its text. Fonts that the file lacks are replaced.",
}

_cache: OrderedDict[tuple[int, str, Kind], Document] = OrderedDict()
_cache_lock = Lock()


def kind_of(path: str, file: IO[bytes]) -> Kind | None:
    head, suffix = read_at(file, 0, 1024), media.suffix_of(path)
    if head.startswith(b"%PDF-") or (suffix == "pdf" and b"%PDF-" in head):
        return "pdf"
    if suffix in _BY_SUFFIX and head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return _BY_SUFFIX[suffix]
    return None


def _sentence(text: str) -> str:
    return one_line(without_secrets(text), MAX_SENTENCE_CHARACTERS)


def _findings(summary: Summary) -> list[tuple[str, str]]:
    stop = [("unscanned", f"Only a part of it was read: {summary.stopped}.")] if summary.stopped else []
    return [(kind, _sentence(detail)) for kind, detail in [*stop, *summary.findings]]


class Scanner:
    """Reads the documents and images of one publication, for a limited time in all."""

    def __init__(self, tenant: int) -> None:
        self._tenant, self._seconds_left = tenant, float(PUBLICATION_SECONDS)

    def scan(self, kind: Kind, file: IO[bytes]) -> tuple[bool, list[tuple[str, str]]]:
        """Whether it was parsed, and each finding's kind and detail. Anything left unread has a finding."""
        if self._seconds_left <= 0:
            return False, [
                ("unscanned", "Earlier documents took too long. This one is scanned at its preview.")
            ]
        started = time.monotonic()
        try:
            return True, _findings(sandbox.read_document(kind, file, tenant=self._tenant).summary)
        except Unreadable as error:
            return False, [("unreadable", why_unreadable(error))]
        finally:
            self._seconds_left -= time.monotonic() - started

    def transparency_of(self, file: IO[bytes], size: int) -> rendering.Transparency:
        if self._seconds_left <= 0:
            return rendering.Transparency.UNKNOWN
        started = time.monotonic()
        found = rendering.transparency_of(file, size)
        self._seconds_left -= time.monotonic() - started
        return found


def _cached(kind: Kind, file: IO[bytes], tenant: int, sha256: str) -> Document:
    """So that turning a page does not parse the whole file again."""
    key = (tenant, sha256, kind)
    document = _cache.get(key) or sandbox.read_document(kind, file, tenant=tenant)
    with _cache_lock:
        _cache[key] = document
        _cache.move_to_end(key)
        if len(_cache) > CACHED_DOCUMENTS:
            _cache.popitem(last=False)
    return document


def _escaped_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped_throughout(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped_throughout(each) for each in value]
    return escaped(value) if isinstance(value, str) else value


def why_unreadable(error: Unreadable) -> str:
    return _sentence(f"This document could not be read. {error}")


def preview(kind: Kind, file: IO[bytes], page: int, *, tenant: int, sha256: str) -> dict[str, Any]:
    """Raises `Unreadable`."""
    document = _cached(kind, file, tenant, sha256)
    summary = document.summary
    notes = [_NOTES[kind]]
    if summary.stopped:
        notes.insert(0, _sentence(f"The preview may end before the document does: {summary.stopped}."))
    return {
        "kind": "document",
        "format": kind,
        "page": page,
        "page_count": len(document.pages),
        "has_more": page < len(document.pages),
        "notes": notes,
        "findings": [{"kind": name, "detail": detail} for name, detail in _findings(summary)],
        "sections": _escaped_throughout(msgspec.to_builtins(summary.sections)),
        "blocks": _escaped_throughout(msgspec.to_builtins(document.blocks(page))),
    }
