"""What a file is by its content, and what its name claims."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from sessions.formats.inspection.text import Encoding, encoding_of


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


PNG = _format(Family.IMAGE, "image/png", "a PNG image", "png apng")
JPEG = _format(Family.IMAGE, "image/jpeg", "a JPEG image", "jpg jpeg jfif")
GIF = _format(Family.IMAGE, "image/gif", "a GIF image", "gif")
WEBP = _format(Family.IMAGE, "image/webp", "a WebP image", "webp")
BMP = _format(Family.IMAGE, "image/bmp", "a BMP image", "bmp")
ZIP = _format(
    Family.ARCHIVE,
    "application/zip",
    "a zip archive",
    "zip jar whl apk epub npz docx docm xlsx xlsm xlsb pptx pptm odt ods odp",
)
TAR = _format(Family.ARCHIVE, "application/x-tar", "a tar archive", "tar")
GZIP = _format(Family.ARCHIVE, "application/gzip", "a gzip file", "gz tgz")
BZIP2 = _format(Family.ARCHIVE, "application/x-bzip2", "a bzip2 file", "bz2 tbz2")
XZ = _format(Family.ARCHIVE, "application/x-xz", "an xz file", "xz txz")
ZSTD = _format(Family.ARCHIVE, "application/zstd", "a Zstandard file", "zst tzst")
PDF = _format(Family.OPAQUE, "application/pdf", "a PDF document", "pdf")
OLE = _format(Family.OPAQUE, "application/x-ole-storage", "an Office 97 or installer file", "doc xls ppt msi")
BINARY = _format(Family.OPAQUE, "application/octet-stream", "binary data")
TEXT = _format(Family.TEXT, "text/plain", "text")

_SIGNATURES = [
    (rb"\x89PNG\r\n\x1a\n", PNG),
    (rb"\xff\xd8\xff", JPEG),
    (rb"GIF8[79]a", GIF),
    (rb"RIFF.{4}WEBP", WEBP),
    (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", BMP),
    (rb"PK\x03\x04|PK\x05\x06|PK\x07\x08", ZIP),
    (rb"\x1f\x8b\x08", GZIP),
    (rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)", BZIP2),
    (rb"\xfd7zXZ\0", XZ),
    (rb"\x28\xb5\x2f\xfd", ZSTD),
    (rb"7z\xbc\xaf\x27\x1c", _format(Family.ARCHIVE, "application/x-7z-compressed", "a 7z archive", "7z")),
    (rb"Rar!\x1a\x07", _format(Family.ARCHIVE, "application/vnd.rar", "a RAR archive", "rar")),
    (rb"\x7fELF", _format(Family.PROGRAM, "application/x-elf", "an ELF program or library")),
    (
        rb"MZ.{0,61}\0",
        _format(
            Family.PROGRAM,
            "application/vnd.microsoft.portable-executable",
            "a Windows (PE) program or library",
            "exe dll",
        ),
    ),
    (
        rb"\xfe\xed\xfa[\xce\xcf]|[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba[\xbe\xbf]\0\0\0[\0-\x20]",
        _format(Family.PROGRAM, "application/x-mach-binary", "a Mach-O program or library", "dylib"),
    ),
    (rb"\xca\xfe\xba\xbe", _format(Family.PROGRAM, "application/java-vm", "a Java class")),
    (rb"\0asm", _format(Family.PROGRAM, "application/wasm", "a WebAssembly module", "wasm")),
    (rb"%PDF-", PDF),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", OLE),
    (
        rb"SQLite format 3\0",
        _format(Family.OPAQUE, "application/vnd.sqlite3", "an SQLite database", "sqlite"),
    ),
    (rb".{257}ustar(?:\0|  \0)", TAR),
]
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern, _ in _SIGNATURES), re.DOTALL)
_BINARY_SUFFIXES = frozenset().union(*(form.suffixes for _, form in _SIGNATURES))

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


def suffix_of(path: str) -> str:
    # Windows drops the dots and spaces that end a name, so `run.bat.` is saved as `run.bat`.
    _, dot, suffix = path.rpartition("/")[2].rstrip(". ").rpartition(".")
    return suffix.lower() if dot else ""


def identify(data: bytes) -> tuple[Format, Encoding | None]:
    """The format of a file that starts with these bytes, and its encoding if it is text."""
    if (found := _SIGNATURE.match(data)) and found.lastindex:
        return _SIGNATURES[found.lastindex - 1][1], None
    encoding = encoding_of(data)
    return (TEXT if encoding else BINARY), encoding


def media_type(form: Format, suffix: str) -> str:
    return _TEXT_TYPES.get(suffix, form.media_type) if form is TEXT else form.media_type


def contradicts(form: Format, suffix: str) -> bool:
    if suffix in _TEXT_TYPES:
        return form is not TEXT
    return suffix in _BINARY_SUFFIXES and suffix not in form.suffixes
