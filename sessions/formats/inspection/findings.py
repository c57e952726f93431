"""What a reviewer should know about a file. No finding means that all of it was scanned, and looks plain."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from sessions.formats.archives.listing import list_archive
from sessions.formats.inspection import media
from sessions.formats.inspection.hooks import git_hooks, package_scripts
from sessions.formats.inspection.images import outline_of
from sessions.formats.inspection.secrets import TooManyCandidates, find_secrets, without_secrets
from sessions.formats.inspection.tables import NotWhollyRead, find_formulas
from sessions.formats.inspection.text import (
    BIDI,
    HIDDEN,
    MIB,
    Encoding,
    counted,
    line_at,
    line_end,
    one_line,
    read_at,
    with_newlines,
)

SCAN_BYTES = 4 * MIB
MAX_FINDINGS = 20
MAX_PER_KIND = 5
MAX_DETAIL_CHARACTERS = 300

# Each kind with its title, gravest first.
KINDS = {
    "secret": "Likely secret",
    "executable": "Executable",
    "git_hook": "Git hook",
    "package_script": "Package script",
    "macro": "Office macros",
    "formula": "Spreadsheet formula",
    "type_mismatch": "Type contradicts name",
    "markup": "HTML or SVG",
    "hidden_characters": "Hidden characters",
    "archive": "Archive",
    "hidden_data": "Hidden data in an image",
    "opaque": "Opaque binary",
    "unscanned": "Not wholly scanned",
}

_BIDI = re.compile(f"[{BIDI}]")
_PLAIN_ASCII = bytes([*b"\t\n\f", *range(0x20, 0x7F)])
_SHEBANG = re.compile(r"#![ \t]{0,16}[/\w]")
_RUN_WHEN_OPENED = re.compile(r"bat|cmd|ps1|vb[se]|jse|ws[fh]|scr|lnk|reg|url|scf|desktop|command|iqy|slk")
_MARKUP_START = re.compile(r"\s*+<(?:!doctype\s++(html|svg)|(html|svg|head|body|script|iframe)[\s>/])", re.I)
_MARKUP_IN_XML = re.compile(r"<(svg|html|script)[\s>]|www\.w3\.org/(?:2000/(svg)|1999/(xhtml))", re.I)
_ACTIVE_TAG = re.compile(r"<(script|iframe|object|embed)[\s>/]", re.I)
_MACRO_PART = re.compile(r"vbaproject\.bin\Z|\Axl/macrosheets/|\Abasic/.{1,200}\.xml\Z", re.I)
_ESCAPING_PATH = re.compile(r"\A[/\\]|\A[A-Za-z]:|(?:\A|[/\\])\.\.(?:[/\\]|\Z)")


@dataclass(frozen=True)
class Finding:
    kind: str
    detail: str


@dataclass(frozen=True)
class Report:
    media_type: str
    findings: list[Finding]


def inspect(path: str, file: IO[bytes], size: int, *, executable: bool) -> Report:
    data = read_at(file, 0, min(size, SCAN_BYTES))
    whole = len(data) >= size
    form, encoding = media.identify(data)
    suffix = media.suffix_of(path)
    media_type = media.media_type(form, suffix)
    found = list(_in_name(path))
    text = ""
    if encoding:
        raw = encoding.decode_start(data, whole=whole)
        text = with_newlines(raw, line_end(raw))
        found += _in_text(text, suffix)
        found += _in_undecoded(data, encoding, found, whole=whole)
        if markup := _markup_type(text, suffix):
            media_type = markup
            found.append(Finding("markup", "A browser that opens this file may run scripts or load content."))
    else:
        found += _in_binary(form, data, file, size)
    found += _executable(form, text, suffix, executable)
    found += (Finding("git_hook", detail) for detail in git_hooks(path, text))
    found += (Finding("package_script", detail) for detail in package_scripts(path, text))
    if size and media.contradicts(form, suffix):
        found.append(Finding("type_mismatch", f"The name ends in .{suffix}, but the content is {form.name}."))
    if not whole:
        found.append(Finding("unscanned", f"Only the first {len(data):,} of {size:,} bytes were scanned."))
    return Report(media_type, _within_limits(found))


def _within_limits(found: list[Finding]) -> list[Finding]:
    """Takes turns among the kinds, so that a flood of one cannot push another out."""
    if not found:
        return []
    groups = [[finding.detail for finding in found if finding.kind == kind] for kind in KINDS]
    room = MAX_PER_KIND
    while sum(min(len(details), room) for details in groups) > MAX_FINDINGS:
        room -= 1
    findings = []
    for kind, details in zip(KINDS, groups, strict=True):
        if len(details) > room:
            details[room - 1] += " There are more."
        findings += [Finding(kind, one_line(detail, MAX_DETAIL_CHARACTERS)) for detail in details[:room]]
    return findings


def _character(character: str) -> str:
    if _BIDI.match(character):
        sort = "a bidirectional control, which can reorder what is shown"
    else:
        sort = "a control character" if character <= "\x9f" else "an invisible character"
    return f"U+{ord(character):04X}, {sort}"


def _in_name(path: str) -> Iterator[Finding]:
    if hidden := _BIDI.search(path) or HIDDEN.search(path) or re.search("[\t\n]", path):
        yield Finding("hidden_characters", f"The name holds {_character(hidden[0])}.")
    if without_secrets(path) != path:
        yield Finding("secret", "The name holds what looks like a key or a token.")


def _secrets(text: str, place: str) -> Iterator[Finding]:
    secrets: list[tuple[int, str]] = []
    try:
        secrets.extend(find_secrets(text))
    except TooManyCandidates:
        yield Finding("unscanned", "So many values look like secrets that not all of them were checked.")
    details = (f"{place.format(line=line)} holds what looks like {sort}." for line, sort in sorted(secrets))
    yield from (Finding("secret", detail) for detail in dict.fromkeys(details))


def _in_text(text: str, suffix: str) -> Iterator[Finding]:
    yield from _secrets(text, "Line {line}")
    if not text.isascii() or text.encode().translate(None, _PLAIN_ASCII):
        text_without_page_breaks = text.replace("\f", " ")
        first, bidi = HIDDEN.search(text_without_page_breaks), _BIDI.search(text)
        for offset in sorted({hidden.start() for hidden in (first, bidi) if hidden}):
            detail = f"Line {line_at(text, offset)} is the first to hold {_character(text[offset])}."
            yield Finding("hidden_characters", detail)
    if suffix in media.TABLE_SUFFIXES:
        try:
            for row, column in islice(find_formulas(text, suffix), MAX_PER_KIND + 1):
                yield Finding("formula", f"A spreadsheet may run row {row}, column {column} as a formula.")
        except NotWhollyRead:
            yield Finding("unscanned", "Not every cell was checked for formulas: too many, or too long.")


def _in_undecoded(data: bytes, encoding: Encoding, found: list[Finding], *, whole: bool) -> Iterator[Finding]:
    """Two bytes of mark make any ASCII read as Chinese, and UTF-16 can be appended to other text."""
    if not any(finding.kind == "secret" for finding in found):
        if encoding.unit > 1:
            yield from _secrets(data.decode("latin-1"), "Read as ASCII, line {line}")
        elif b"\0" in data:
            yield from _secrets(data.replace(b"\0", b"").decode("latin-1"), "Read as UTF-16, line {line}")
    try:
        data.decode(encoding.codec)
    except UnicodeDecodeError as error:
        if whole or error.end < len(data):
            yield Finding("opaque", f"Byte {error.start:,} is the first that is not valid {encoding.name}.")


def _markup_type(text: str, suffix: str) -> str | None:
    if suffix in media.MARKUP_TYPES:
        return media.MARKUP_TYPES[suffix]
    found = _MARKUP_START.match(text)
    if not found and suffix in ("md", "markdown"):
        return "text/markdown" if _ACTIVE_TAG.search(text) else None
    if not found and text.lstrip().startswith("<"):
        found = _MARKUP_IN_XML.search(text)
    if not found:
        return None
    return "image/svg+xml" if found[found.lastindex or 0].lower() == "svg" else "text/html"


def _executable(form: media.Format, text: str, suffix: str, mode_bit: bool) -> Iterator[Finding]:
    if form.family is media.Family.PROGRAM:
        yield Finding("executable", f"This is {form.name}.")
    elif _SHEBANG.match(text):
        yield Finding("executable", "This is a script: its first line names a program to run it with.")
    elif _RUN_WHEN_OPENED.fullmatch(suffix):
        yield Finding("executable", f"Opening a .{suffix} file can run commands.")
    elif mode_bit:
        yield Finding("executable", "The file was marked as executable.")


def _in_binary(form: media.Format, data: bytes, file: IO[bytes], size: int) -> Iterator[Finding]:
    secrets = list(_secrets(data.decode("latin-1"), "The binary data"))
    yield from secrets or _secrets(data.replace(b"\0", b"").decode("latin-1"), "The binary data")
    if form.family is media.Family.IMAGE:
        for sentence in outline_of(form, data).unseen(size, whole=len(data) >= size):
            yield Finding("hidden_data", sentence)
    elif form.family is media.Family.ARCHIVE:
        yield from _in_archive(form, file, size)
    elif form.family is media.Family.OPAQUE:
        yield Finding("opaque", f"This is {form.name}, whose content cannot be checked.")
        if form is media.OLE and "_VBA_PROJECT".encode("utf-16le") in data:
            yield Finding("macro", "This Office file holds macros.")


def _in_archive(form: media.Format, file: IO[bytes], size: int) -> Iterator[Finding]:
    listing = list_archive(form, file, size)
    paths = [entry.path for entry in listing.entries]
    sentences = [f"This is {form.name}, whose contents were not scanned.", listing.shortfall]
    if paths:
        total = counted(sum(entry.size for entry in listing.entries), "byte")
        more = ", …" if len(paths) > 5 else "."
        sentences.append(
            f"It lists {counted(len(paths), 'entry', 'entries')} of {total}: {_names(paths)}{more}"
        )
    yield Finding("archive", " ".join(filter(None, sentences)))
    if escaping := [path for path in paths if _ESCAPING_PATH.search(path[:1000])]:
        yield Finding("archive", f"Some entries point outside the folder they unpack in: {_names(escaping)}.")
    if links := [entry.path for entry in listing.entries if entry.link is not None]:
        yield Finding("archive", f"Some entries are links: {_names(links)}.")
    if form is media.ZIP and (macros := [path for path in paths if _MACRO_PART.search(path)]):
        yield Finding("macro", f"This Office file holds macros: {_names(macros)}.")


def _names(paths: list[str]) -> str:
    return ", ".join(one_line(without_secrets(path), 40) for path in paths[:5])
