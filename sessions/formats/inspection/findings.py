"""What a reviewer should know about a file. No finding means that all of it was scanned, and looks plain."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from runtimes.base.sizes import MIB
from sessions.formats.archives.listing import list_archive
from sessions.formats.encoding import Encoding
from sessions.formats.inspection import documents, media, rendering
from sessions.formats.inspection.hooks import git_hooks, package_scripts
from sessions.formats.inspection.images import image_structure
from sessions.formats.inspection.secrets import TooManyCandidates, find_secrets, without_secrets
from sessions.formats.inspection.tables import TableTooLarge, find_formulas
from sessions.formats.inspection.text import (
    BIDI,
    HIDDEN,
    line_at,
    line_end,
    one_line,
    pluralize,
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
    "script": "Script in a document",
    "unreadable": "Unreadable document",
    "formula": "Spreadsheet formula",
    "external_link": "Document that calls out",
    "embedded_file": "Embedded file",
    "hidden_content": "Hidden content in a document",
    "tracked_change": "Tracked change",
    "comment": "Comment",
    "type_mismatch": "Type contradicts name",
    "markup": "HTML or SVG",
    "hidden_characters": "Hidden characters",
    "archive": "Archive",
    "hidden_data": "Hidden data in an image",
    "opaque": "Opaque binary",
    "unscanned": "Not wholly scanned",
}

_BIDI = re.compile(f"[{BIDI}]")
# In UTF-8 these take three bytes or more. Text in a code page often has shorter ones by chance.
_LONG_HIDDEN = re.compile(rf"(?=[^\0-\u07ff]){HIDDEN.pattern}")
_PLAIN_ASCII = bytes([*b"\t\n\f", *range(0x20, 0x7F)])
_WIDE_ASCII = re.compile(rb"\0[!-~](?:\0{1,3}[!-~]){3}")
_SHEBANG = re.compile(r"#![ \t]{0,16}[/\w]")
_RUN_WHEN_OPENED = re.compile(r"bat|cmd|ps1|vb[se]|jse|ws[fh]|scr|lnk|reg|url|scf|desktop|command|iqy|slk")
_MARKUP_START = re.compile(r"\s*+<(?:!doctype\s++(html|svg)|(html|svg|head|body|script|iframe)[\s>/])", re.I)
_MARKUP_IN_XML = re.compile(r"<(svg|html|script)[\s>]|www\.w3\.org/(?:2000/(svg)|1999/(xhtml))", re.I)
_ACTIVE_TAG = re.compile(r"<(script|iframe|object|embed)[\s>/]", re.I)
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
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


def inspect(
    path: str, file: IO[bytes], size: int, *, executable: bool, scanner: documents.Scanner | None = None
) -> Report:
    """Without a `scanner`, a document counts as an archive or an opaque file."""
    data = read_at(file, 0, min(size, SCAN_BYTES))
    whole = len(data) >= size
    form, encoding = media.identify(data)
    suffix = media.suffix_of(path)
    media_type = media.media_type(form, suffix)
    found = list(_name_findings(path))
    was_parsed = False
    if scanner and (document := documents.kind_of(path, file)):
        was_parsed, in_document = scanner.scan(document, file)
        found += (Finding(*each) for each in in_document)
    text = source = ""
    if encoding:
        raw = encoding.decode_start(data, whole=whole)
        text = with_newlines(raw, line_end(raw))
        found += _text_findings(text, suffix)
        found += _undecodable(data, encoding, whole=whole)
        # Git, npm and editors read UTF-8 whatever the guess, and a code page can swallow a backslash.
        source = text
        if encoding.unit_bytes == 1 and encoding.codec != "utf-8":
            source = with_newlines(data.decode("utf-8-sig", "replace"), line_end(raw))
            found += _hidden_characters(source, _LONG_HIDDEN, _BIDI)
        if markup := _markup_type(text, suffix):
            media_type = markup
            found.append(Finding("markup", "A browser that opens this file may run scripts or load content."))
    elif not was_parsed:
        found += _binary_findings(form, data, file, size, scanner)
    found += _secret_findings(data, text if encoding else None)
    if data.startswith(_OLE_SIGNATURE) and "_VBA_PROJECT".encode("utf-16le") in data:
        found.append(Finding("macro", "This Office file holds macros."))
    found += _executable_findings(form, text, suffix, executable)
    found += (Finding("git_hook", detail) for detail in git_hooks(path, source))
    found += (Finding("package_script", detail) for detail in package_scripts(path, source))
    if size and media.contradicts(form, suffix):
        found.append(Finding("type_mismatch", f"The name ends in .{suffix}, but the content is {form.name}."))
    if not whole and not was_parsed:
        found.append(Finding("unscanned", f"Only the first {len(data):,} of {size:,} bytes were scanned."))
    return Report(media_type, _limit_findings(found))


def _limit_findings(found: list[Finding]) -> list[Finding]:
    """Shares the limit among the kinds, so that a flood of one cannot push another out."""
    if not found:
        return []
    groups = [[finding.detail for finding in dict.fromkeys(found) if finding.kind == kind] for kind in KINDS]
    per_kind = MAX_PER_KIND
    while sum(min(len(details), per_kind) for details in groups) > MAX_FINDINGS:
        per_kind -= 1
    findings = []
    for kind, details in zip(KINDS, groups, strict=True):
        if len(details) > per_kind:
            details[per_kind - 1] += " There are more."
        findings += [Finding(kind, one_line(detail, MAX_DETAIL_CHARACTERS)) for detail in details[:per_kind]]
    return findings


def _describe_character(character: str) -> str:
    if _BIDI.match(character):
        kind = "a bidirectional control, which can reorder what is shown"
    else:
        kind = "a control character" if character <= "\x9f" else "an invisible character"
    return f"U+{ord(character):04X}, {kind}"


def _name_findings(path: str) -> Iterator[Finding]:
    if hidden := _BIDI.search(path) or HIDDEN.search(path) or re.search("[\t\n]", path):
        yield Finding("hidden_characters", f"The name holds {_describe_character(hidden[0])}.")
    if without_secrets(path) != path:
        yield Finding("secret", "The name holds what looks like a key or a token.")


def _readings(data: bytes, text: str | None) -> Iterator[tuple[str, str]]:
    """The text and every other way to read ASCII in the bytes, so that no wrong guess hides a secret.

    A false BOM makes ASCII read as Chinese, a stray byte takes the next letter with it in Shift JIS, and
    UTF-16 can be appended to anything.
    """
    if text:
        yield "Line {line}", text
    place = "The binary data" if text is None else "Read another way, line {line}"
    if (as_bytes := data.decode("latin-1")) != text:
        yield place, as_bytes
    if "\0" in as_bytes:
        yield place, as_bytes.replace("\0", "")
    if _WIDE_ASCII.search(data):
        for codec in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
            yield place, data.decode(codec, "replace")


def _secret_findings(data: bytes, text: str | None) -> Iterator[Finding]:
    reported: Counter[str] = Counter()
    for place, reading in _readings(data, text):
        secrets: list[tuple[int, str]] = []
        try:
            secrets.extend(find_secrets(reading))
        except TooManyCandidates:
            yield Finding("unscanned", "So many values look like secrets that not all of them were checked.")
        # The readings number lines differently, so a later one reports only the kinds that it has more of.
        counts = Counter(kind for _, kind in secrets)
        for line, kind in sorted(secrets):
            if counts[kind] > reported[kind]:
                yield Finding("secret", f"{place.format(line=line)} holds what looks like {kind}.")
        reported |= counts


def _hidden_characters(text: str, *patterns: re.Pattern[str]) -> Iterator[Finding]:
    text = text.replace("\f", " ")
    for offset in sorted({found.start() for pattern in patterns if (found := pattern.search(text))}):
        detail = f"Line {line_at(text, offset)} is the first to hold {_describe_character(text[offset])}."
        yield Finding("hidden_characters", detail)


def _text_findings(text: str, suffix: str) -> Iterator[Finding]:
    if not text.isascii() or text.encode().translate(None, _PLAIN_ASCII):
        yield from _hidden_characters(text, HIDDEN, _BIDI)
    if suffix in media.TABLE_SUFFIXES:
        try:
            for row, column in islice(find_formulas(text, suffix), MAX_PER_KIND + 1):
                yield Finding("formula", f"A spreadsheet may run row {row}, column {column} as a formula.")
        except TableTooLarge:
            yield Finding("unscanned", "Not every cell was checked for formulas: too many, or too long.")


def _undecodable(data: bytes, encoding: Encoding, *, whole: bool) -> Iterator[Finding]:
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


def _executable_findings(form: media.Format, text: str, suffix: str, mode_bit: bool) -> Iterator[Finding]:
    if form.family is media.Family.PROGRAM:
        yield Finding("executable", f"This is {form.name}.")
    elif _SHEBANG.match(text):
        yield Finding("executable", "This is a script: its first line names a program to run it with.")
    elif _RUN_WHEN_OPENED.fullmatch(suffix):
        yield Finding("executable", f"Opening a .{suffix} file can run commands.")
    elif mode_bit:
        yield Finding("executable", "The file was marked as executable.")


def _binary_findings(
    form: media.Format, data: bytes, file: IO[bytes], size: int, scanner: documents.Scanner | None
) -> Iterator[Finding]:
    if form.family is media.Family.IMAGE:
        image = image_structure(form, data)
        for sentence in image.hidden_data(size, whole=len(data) >= size):
            yield Finding("hidden_data", sentence)
        examine = scanner.transparency_of if scanner else rendering.transparency_of
        if image.has_alpha and (warning := rendering.TRANSPARENCY_WARNINGS.get(examine(file, size))):
            yield Finding("hidden_data", warning)
    elif form.family is media.Family.ARCHIVE:
        yield from _archive_findings(form, file, size)
    elif form.family is media.Family.OPAQUE:
        yield Finding("opaque", f"This is {form.name}, whose content cannot be checked.")


def _archive_findings(form: media.Format, file: IO[bytes], size: int) -> Iterator[Finding]:
    listing = list_archive(file, size, is_zip=form is media.ZIP)
    paths = [entry.name for entry in listing.entries]
    sentences = [f"This is {form.name}, whose contents were not scanned.", listing.note]
    if paths:
        total = pluralize(sum(entry.size for entry in listing.entries), "byte")
        more = ", …" if len(paths) > 5 else "."
        sentences.append(
            f"It lists {pluralize(len(paths), 'entry', 'entries')} of {total}: {_names(paths)}{more}"
        )
    yield Finding("archive", " ".join(filter(None, sentences)))
    paths += [entry.legacy_name for entry in listing.entries if entry.legacy_name]
    if escaping := [path for path in paths if _ESCAPING_PATH.search(path[:1000])]:
        yield Finding("archive", f"Some entries point outside the folder they unpack in: {_names(escaping)}.")
    if links := [entry.name for entry in listing.entries if entry.is_link]:
        yield Finding("archive", f"Some entries are links: {_names(links)}.")
    if form is media.ZIP and (macros := [path for path in paths if _MACRO_PART.search(path)]):
        yield Finding("macro", f"This Office file holds macros: {_names(macros)}.")


def _names(paths: list[str]) -> str:
    return ", ".join(one_line(without_secrets(path), 40) for path in paths[:5])
