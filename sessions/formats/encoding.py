"""Decodes names and text that do not say which encoding they are in."""

import codecs
import re

from sessions.formats.archives.entries import BadArchive

_CODE_PAGE = re.compile(
    r"utf-8|cp(437|7\d\d|8\d\d|9\d\d|125\d)|iso8859-\d+|koi8-[ru]|mac-\w+|shift_jis|euc_(jp|kr)|gb\w+|big5\w*"
)
# The letters on which the code pages of American and Western European Windows agree.
_WESTERN_LETTERS = set("ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜáíóúñÑß")
# UTF-32's mark starts with UTF-16's, so it has to be tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def code_page(name: str) -> str:
    """Python's name for it. Raises ValueError for codecs, such as `unicode_escape`, that are not one."""
    try:
        if re.fullmatch(r"[\w-]{1,20}", name) and _CODE_PAGE.fullmatch(found := codecs.lookup(name).name):
            return found
    except LookupError:
        pass
    raise ValueError("Name a code page, such as cp850, cp866, cp1252, cp932, gbk or utf-8.")


def _looks_western(name: str) -> bool:
    """Other scripts, read as code page 437, give symbols, or words that are half accents."""
    if not all(letter.isascii() or letter in _WESTERN_LETTERS for letter in name):
        return False
    return all(
        2 * sum(not letter.isascii() for letter in word) < len(word)
        and (word[1:].islower() or word.isupper())
        for word in re.findall(r"[^\W\d_]+", name)
        if not word.isascii()
    )


def decode_name(raw: bytes, encoding: str | None, *, from_windows: bool = False) -> str:
    """A wrong guess would silently give a file a name that no script opens, so in doubt this refuses."""
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if from_windows and not encoding and _looks_western(name := raw.decode("cp437")):
            return name
    raise BadArchive(
        f"has a name that is not {encoding or 'UTF-8'}. Set name_encoding to the code page of the computer "
        "that made the archive, such as cp850 (Western European), cp866 (Cyrillic) or cp932 (Japanese).",
        raw.decode(errors="backslashreplace"),
    )


def decode_text(data: bytes, encoding: str | None, *, whole: bool) -> tuple[str, str]:
    """The text of a file or of its start, and the encoding that it was read in."""

    def read_as(name: str, content: bytes = data) -> tuple[str, str]:
        return codecs.getincrementaldecoder(name)("replace").decode(content, whole), name

    for mark, marked in _MARKS:
        if data.startswith(mark):
            return read_as(marked, data.removeprefix(mark))
    if encoding:
        return read_as(encoding)
    text = read_as("utf-8")[0]
    wrong = text.count("\ufffd") - data.count("\ufffd".encode())
    right = len(text) - len(text.encode("ascii", "ignore")) - wrong
    # One stray byte must not garble all the other accents of a UTF-8 file.
    return (text, "utf-8") if wrong <= right else read_as("cp1252")
