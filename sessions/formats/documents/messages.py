"""What the parser answers: a line of JSON, and then a line for each page, or a picture's RGB pixels."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from runtimes.base.sizes import MIB

MAX_MEMORY_BYTES = 512 * MIB
# The parser stops reading after the first, and answers with what it has. The kernel enforces the others.
READING_CPU_SECONDS, MAX_CPU_SECONDS, MAX_SECONDS = 20, 30, 90
MAX_ANSWER_BYTES = 32 * MIB
MAX_SUMMARY_BYTES = MIB
MAX_PAGES = 5000
MAX_PAGE_BYTES = 2 * MIB
# Blocks, rows, cells and spans. A row as wide as Excel allows fits, with a formula in every cell.
MAX_PAGE_ITEMS = 100_000
MAX_SECTIONS = 1000
MAX_FINDINGS = 100
MAX_PICTURE_SIDE = 2048

Kind = Literal["pdf", "workbook", "word"]
Mark = Literal["", "hidden", "deleted", "inserted", "comment", "formula", "link"]
FindingKind = Literal[
    "secret",
    "macro",
    "script",
    "external_link",
    "embedded_file",
    "hidden_content",
    "hidden_characters",
    "tracked_change",
    "comment",
    "unscanned",
]
_Sentence = Annotated[str, Meta(max_length=1000)]
_Number = Annotated[int, Meta(ge=1, le=MAX_PAGES)]
_Side = Annotated[int, Meta(ge=1, le=MAX_PICTURE_SIDE)]


class Span(Struct, omit_defaults=True):
    text: str
    mark: Mark = ""


Text = str | list[Span]


class Heading(Struct, tag="heading"):
    text: Text


class Paragraph(Struct, tag="paragraph"):
    text: Text


class Table(Struct, tag="table"):
    """With `columns`, as on a sheet, each row starts with its number."""

    columns: list[Text]
    rows: list[list[Text]]


class Picture(Struct, tag="picture"):
    number: _Number


Block = Heading | Paragraph | Table | Picture


class Section(Struct):
    title: _Sentence
    page: _Number
    hidden: bool


class Summary(Struct, tag=True):
    sections: Annotated[list[Section], Meta(max_length=MAX_SECTIONS)]
    findings: Annotated[list[tuple[FindingKind, _Sentence]], Meta(max_length=MAX_FINDINGS)]
    # Why the pages end before the document does.
    stopped: _Sentence


class Pixels(Struct, tag=True):
    width: _Side
    height: _Side


class Failure(Struct, tag=True):
    reason: _Sentence


class Unreadable(Exception):
    """Its message tells a reviewer why there is no preview."""


def plain(text: Text) -> str:
    return text if isinstance(text, str) else "".join(span.text for span in text)


def lines_of(block: Block) -> list[list[Text]]:
    if isinstance(block, Table):
        return [block.columns, *block.rows]
    return [] if isinstance(block, Picture) else [[block.text]]


def count_items(line: list[Text]) -> int:
    return 1 + sum(1 if isinstance(text, str) else 1 + len(text) for text in line)
