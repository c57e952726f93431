"""Tells text from binary and finds its encoding, with chardet. A hostile file can steer the guess."""

import codecs
import re
from dataclasses import dataclass

# Findings, previews and diffs all read at least this much, so they agree on what a file is.
SAMPLE_BYTES = 1024 * 1024
NAMES_SAMPLE_BYTES = 64 * 1024

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_EAST_ASIAN = ["cp932", "gb18030", "big5hkscs", "cp949"]
# What Windows saves. Each further candidate misreads more short files, and EBCDIC or UTF-7 would hide ASCII.
_GUESSED_CODE_PAGES = [*_EAST_ASIAN, "cp1250", "cp1251", "cp1252", "cp1253", "cp1254"]
_TEXT_ENCODINGS = [*_UNICODE, *_GUESSED_CODE_PAGES, "ascii"]
_NAME_ENCODINGS = [*_EAST_ASIAN, "cp850", "cp852", "cp866"]
_CODE_PAGE = re.compile(
    r"utf-8|cp(437|7\d\d|8\d\d|9\d\d|125\d)|iso8859-\d+|koi8-[ru]|mac-\w+|shift_jis|euc_(jp|kr)|gb\w+|big5\w*"
)
_UNICODE_NAME = re.compile(r"utf[-_]?(8|16|32)[-_]?(le|be|sig)?", re.I)


@dataclass(frozen=True)
class Encoding:
    """`codec` has a fixed byte order, so that it decodes from the middle of a file."""

    codec: str
    bom: bytes = b""

    @property
    def name(self) -> str:
        name = self.codec.upper().replace("CP125", "Windows-125").replace("-LE", "LE").replace("-BE", "BE")
        name = name.replace("CP932", "Shift JIS").replace("SHIFT_JIS", "Shift JIS")
        return f"{name} with a byte-order mark" if self.bom else name

    @property
    def is_evident(self) -> bool:
        """Whether the bytes themselves show the encoding, so that detecting it is no guess."""
        return bool(self.bom) or self.codec == "utf-8"

    @property
    def unit_bytes(self) -> int:
        return len("\n".encode(self.codec))

    def decode(self, data: bytes) -> str:
        return data.decode(self.codec, "backslashreplace")

    def decode_start(self, data: bytes, *, whole: bool, errors: str = "backslashreplace") -> str:
        """The text of a file's first bytes, without the BOM or a character that the end cuts in two."""
        return codecs.getincrementaldecoder(self.codec)(errors).decode(data[len(self.bom) :], whole)


def detect(data: bytes) -> tuple[str, Encoding | None]:
    """The media type of a file that starts with these bytes, and its encoding if it is text."""
    import chardet  # Imported late: it adds 0.1 s to every start.

    found = chardet.detect(
        # chardet counts the escapes of a coloured log as signs of binary data.
        data[:SAMPLE_BYTES].replace(b"\x1b", b" "),
        # One byte short of the sample, or a character that the sample cuts in two rules its encoding out.
        max_bytes=SAMPLE_BYTES - 1,
        include_encodings=_TEXT_ENCODINGS,
        compat_names=False,
    )
    media_type = found["mime_type"] or ""
    match codec := found["encoding"]:
        case None:
            return media_type, None
        case "utf-8-sig":
            encoding = Encoding("utf-8", codecs.BOM_UTF8)
        case "utf-16" | "utf-32":
            codec += "-le" if data.startswith(codecs.BOM_LE) else "-be"
            encoding = Encoding(codec, "\ufeff".encode(codec))
        case _ if codec in _GUESSED_CODE_PAGES:
            encoding = Encoding(_code_page_of_cells(data) or codec)
        case _:
            encoding = Encoding("utf-8" if codec == "ascii" else codec)
    return media_type, encoding


def _code_page_of_cells(data: bytes) -> str | None:
    """Counts each cell once, or one value that fills a column would outweigh all the others."""
    import chardet

    cells = dict.fromkeys(re.split(rb"[\r\n\t,;]+", data[:SAMPLE_BYTES]))
    sample = b"\n".join(cell for cell in cells if not cell.isascii()) + b"\n"
    # Stopping short tells chardet that the sample may end within a character.
    length = max(len(sample) - 2, 1) if len(data) >= SAMPLE_BYTES else len(sample) + 1
    codec = chardet.detect(
        sample, max_bytes=length, include_encodings=_GUESSED_CODE_PAGES, compat_names=False
    )["encoding"]
    return codec if codec in _GUESSED_CODE_PAGES else None


def detect_name_encoding(names: list[bytes]) -> str | None:
    """The code page in which Windows wrote these names into a zip."""
    import chardet

    return chardet.detect(
        b"\n".join(names),
        max_bytes=NAMES_SAMPLE_BYTES,
        include_encodings=_NAME_ENCODINGS,
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]


def code_page(name: str) -> str:
    """Python's name for a code page. Raises ValueError for other codecs, such as `unicode_escape`."""
    try:
        if re.fullmatch(r"[\w-]{1,20}", name) and _CODE_PAGE.fullmatch(found := codecs.lookup(name).name):
            return found
    except LookupError:
        pass
    raise ValueError("Name a code page, such as cp850, cp866, cp1252, cp932, gbk or utf-8.")


def text_codec(name: str) -> str:
    """Like `code_page`, but also takes ASCII, UTF-16 and UTF-32."""
    if found := _UNICODE_NAME.fullmatch(name):
        order = (found[2] or "").lower()
        return f"utf-{found[1]}" + (f"-{order}" if found[1] != "8" and order in ("le", "be") else "")
    return "ascii" if name.lower() in ("ascii", "us-ascii") else code_page(name)


def chosen_encoding(codec: str, data: bytes) -> Encoding:
    """For a codec from `text_codec`. It beats another codec's BOM, which could be there to mislead."""
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if data.startswith("\ufeff".encode(f"{codec}-be")) else "-le"
    bom = "\ufeff".encode(codec) if codec.startswith("utf") else b""
    return Encoding(codec, bom if data.startswith(bom) else b"")
