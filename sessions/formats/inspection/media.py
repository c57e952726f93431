"""What a file is by its content, and what its name claims."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from sessions.formats.encoding import Encoding, detect


class Family(Enum):
    TEXT = auto()
    IMAGE = auto()
    ARCHIVE = auto()
    PROGRAM = auto()
    OPAQUE = auto()


@dataclass(frozen=True)
class Format:
    family: Family
    media_type: str
    name: str
    suffixes: frozenset[str]


def _format(family: Family, media_type: str, name: str, suffixes: str = "") -> Format:
    return Format(family, media_type, name, frozenset(suffixes.split()))


TEXT = _format(Family.TEXT, "text/plain", "text")
BINARY = _format(Family.OPAQUE, "application/octet-stream", "binary data", "doc xls ppt msi")
ZIP = _format(
    Family.ARCHIVE,
    "application/zip",
    "a zip archive",
    "zip jar whl apk epub npz docx docm xlsx xlsm xlsb pptx pptm odt ods odp",
)
_FORMATS = {
    form.media_type: form
    for form in [
        _format(Family.IMAGE, "image/png", "a PNG image", "png apng"),
        _format(Family.IMAGE, "image/jpeg", "a JPEG image", "jpg jpeg jfif"),
        _format(Family.IMAGE, "image/gif", "a GIF image", "gif"),
        _format(Family.IMAGE, "image/webp", "a WebP image", "webp"),
        _format(Family.IMAGE, "image/bmp", "a BMP image", "bmp"),
        ZIP,
        _format(Family.ARCHIVE, "application/x-tar", "a tar archive", "tar"),
        _format(Family.ARCHIVE, "application/gzip", "a gzip file", "gz tgz"),
        _format(Family.ARCHIVE, "application/x-bzip2", "a bzip2 file", "bz2 tbz2"),
        _format(Family.ARCHIVE, "application/x-xz", "an xz file", "xz txz"),
        _format(Family.ARCHIVE, "application/zstd", "a Zstandard file", "zst tzst"),
        _format(Family.ARCHIVE, "application/x-7z-compressed", "a 7z archive", "7z"),
        _format(Family.ARCHIVE, "application/vnd.rar", "a RAR archive", "rar"),
        _format(Family.PROGRAM, "application/x-elf", "an ELF program or library"),
        _format(
            Family.PROGRAM,
            "application/vnd.microsoft.portable-executable",
            "a Windows (PE) program or library",
            "exe dll",
        ),
        _format(Family.PROGRAM, "application/x-mach-binary", "a Mach-O program or library", "dylib"),
        _format(Family.PROGRAM, "application/java-vm", "a Java class"),
        _format(Family.PROGRAM, "application/wasm", "a WebAssembly module", "wasm"),
        _format(Family.OPAQUE, "application/pdf", "a PDF document", "pdf"),
        _format(Family.OPAQUE, "application/x-sqlite3", "an SQLite database", "sqlite"),
        BINARY,
    ]
}
_BINARY_SUFFIXES = frozenset().union(*(form.suffixes for form in _FORMATS.values()))
_ZIP_BASED = re.compile(r"\+zip|-archive|openxmlformats|opendocument")

TABLE_SUFFIXES = frozenset({"csv", "tsv", "tab", "psv"})
MARKUP_TYPES = {
    **dict.fromkeys(["html", "htm", "xhtml", "shtml", "hta", "mht", "mhtml"], "text/html"),
    "svg": "image/svg+xml",
}
_TEXT_TYPES = {
    **dict.fromkeys(
        re.findall(
            r"\w+",
            "txt log rst tex ini cfg conf env sql py sh js mjs jsx tsx css c h cpp go rs java rb php ps1 bat",
        ),
        "text/plain",
    ),
    **MARKUP_TYPES,
    **dict.fromkeys(["csv", "psv"], "text/csv"),
    **dict.fromkeys(["tsv", "tab"], "text/tab-separated-values"),
    **dict.fromkeys(["json", "ipynb"], "application/json"),
    **dict.fromkeys(["yaml", "yml"], "application/yaml"),
    "jsonl": "application/jsonl",
    "md": "text/markdown",
    "toml": "application/toml",
    "xml": "application/xml",
}
_OPEN_XML = "application/vnd.openxmlformats-officedocument"
_OPEN_DOCUMENT = "application/vnd.oasis.opendocument"
# Zip archives by their content. For each suffix, the media type and a name for people.
_OFFICE = {
    "docx": (f"{_OPEN_XML}.wordprocessingml.document", "Word document"),
    "xlsx": (f"{_OPEN_XML}.spreadsheetml.sheet", "Excel workbook"),
    "pptx": (f"{_OPEN_XML}.presentationml.presentation", "PowerPoint presentation"),
    "docm": ("application/vnd.ms-word.document.macroEnabled.12", "Word document (macros)"),
    "xlsm": ("application/vnd.ms-excel.sheet.macroEnabled.12", "Excel workbook (macros)"),
    "xlsb": ("application/vnd.ms-excel.sheet.binary.macroEnabled.12", "Excel binary workbook"),
    "pptm": ("application/vnd.ms-powerpoint.presentation.macroEnabled.12", "PowerPoint (macros)"),
    "odt": (f"{_OPEN_DOCUMENT}.text", "OpenDocument text"),
    "ods": (f"{_OPEN_DOCUMENT}.spreadsheet", "OpenDocument spreadsheet"),
    "odp": (f"{_OPEN_DOCUMENT}.presentation", "OpenDocument presentation"),
}
OFFICE_NAMES = dict(_OFFICE.values())


def suffix_of(path: str) -> str:
    # Windows drops the dots and spaces that end a name, so `run.bat.` is saved as `run.bat`.
    _, dot, suffix = path.rpartition("/")[2].rstrip(". ").rpartition(".")
    return suffix.lower() if dot else ""


def identify(data: bytes) -> tuple[Format, Encoding | None]:
    """The format of a file that starts with these bytes, and its encoding if it is text."""
    detected, encoding = detect(data)
    if encoding:
        return TEXT, encoding
    return _FORMATS.get(detected, ZIP if _ZIP_BASED.search(detected) else BINARY), None


def media_type(form: Format, suffix: str) -> str:
    if form is ZIP and suffix in _OFFICE:
        return _OFFICE[suffix][0]
    return _TEXT_TYPES.get(suffix, form.media_type) if form is TEXT else form.media_type


def contradicts(form: Format, suffix: str) -> bool:
    if suffix in _TEXT_TYPES:
        return form is not TEXT
    return suffix in _BINARY_SUFFIXES and suffix not in form.suffixes
