"""Reads a CSV as spreadsheets and people write it. Cell values are never interpreted."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median_low
from typing import Any

from sessions.formats.inspection.text import escaped, pluralize

ROWS_PER_PAGE = 200
MAX_COLUMNS = 200
MAX_CELL_CHARACTERS = 2000
MAX_PAGE_CHARACTERS = 1_000_000
MAX_TITLE_ROWS = 30
MAX_SCANNED_ROWS = 200_000
SAMPLE_CHARACTERS = 64 * 1024
SAMPLE_ROWS = 200
# CleverCSV's time grows with the cube of a line's length, and with the square of the sample's.
DIALECT_SAMPLE_CHARACTERS = 2048
DIALECT_LINE_CHARACTERS = 256

_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas"}
_DELIMITER_BY_SUFFIX = {"tsv": "\t", "tab": "\t", "psv": "|"}
_DECLARED = re.compile(r'"?sep=([^\r\n"])"?[,;\t]{0,200}(?:\r\n|\r|\n)', re.I)
_NUMBER = r"[\d.,]++(?:[eE][+-]?\d++)?"
# A cheap first pass, so that a table of plain values is never parsed.
_MAYBE_FORMULA = re.compile(rf'[=+@-](?<![^\s,;|"].)(?!(?<=[+-]){_NUMBER}(?:(?<=,)|"?(?:[;\t|\r\n]|\Z)))')
_HARMLESS = re.compile(rf"[+-][^\w(]?(?:{_NUMBER}|[\d .,()/-]++)|[=+@ -]++")
_OPERATION = re.compile(r"[|!+*/^&=\[]|\w\(|^.\(|^.\$?[A-Z]{1,3}\$?\d+\Z")
# A spreadsheet splits at its own locale's delimiter, whichever one the file was written with.
_FORMULA_AFTER_DELIMITER = re.compile(r'[,;\t\r\n]"?(?:=[^\s=]|[+@-][\w.+]{1,40}+[(|])')


class TableTooLarge(Exception):
    pass


@dataclass(frozen=True)
class Table:
    text: str
    delimiter: str
    declared: bool = False

    def rows(self, characters: int | None = None, *, trim: bool = True) -> Iterator[list[str]]:
        """Without `trim`, the space in `a, "b, c"` makes the quotes literal, as in a spreadsheet."""
        source = io.StringIO(self.text[:characters], newline="")
        return csv.reader(source, delimiter=self.delimiter, skipinitialspace=trim and self.delimiter != " ")

    def sample(self) -> list[list[str]]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(self.rows(SAMPLE_CHARACTERS), SAMPLE_ROWS))
        return rows


def read_table(text: str, suffix: str) -> Table:
    if declared := _DECLARED.match(text):
        return Table(text[declared.end() :], declared[1], declared=True)
    import clevercsv  # Imported late: it adds 0.2 s to every start.

    # CleverCSV refuses a NUL.
    lines = text[:SAMPLE_CHARACTERS].replace("\0", "").splitlines()
    sample = "\n".join(line[:DIALECT_LINE_CHARACTERS] for line in lines)[:DIALECT_SAMPLE_CHARACTERS]
    dialect = clevercsv.Detector().detect(sample, delimiters=list(_DELIMITERS))
    # One column has no delimiter. The quote is always that of a spreadsheet, or it could hide a formula.
    return Table(text, (dialect and dialect.delimiter) or _DELIMITER_BY_SUFFIX.get(suffix, ","))


def _filled_cells(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _header_index(sample: list[list[str]]) -> int:
    used = [(index, row) for index, row in enumerate(sample) if _filled_cells(row)]
    if not used or used[0][0] > MAX_TITLE_ROWS:
        return 0
    body = [row for _, row in used[len(used) // 2 :]]
    width, filled = median_low(map(len, body)), median_low(map(_filled_cells, body))
    for (index, row), (_, following) in pairwise([*used, (0, [])]):
        count = _filled_cells(row)
        above_numbers = any(cell.lstrip("-")[:1].isdigit() for cell in following)
        if index <= MAX_TITLE_ROWS and (
            count >= max(filled, min(width, 2))
            or (count * 2 > width and (len(row) >= width or count > 2))
            or (count == len(row) - 1 and not row[0])
            or (count > 1 and count * 2 >= width and above_numbers)
        ):
            return index
    return used[0][0]


def table_page(table: Table, page: int, *, whole: bool) -> dict[str, Any] | None:
    """One page, or None if there is no header to read. Rows are numbered as a spreadsheet numbers them."""
    sample = table.sample()
    if not sample:
        return None
    at = _header_index(sample)
    skipped = (page - 1) * ROWS_PER_PAGE
    reader = table.rows()
    top = list(islice(reader, at))
    rows: list[list[str]] = []
    header: list[str] = []
    notes = [_delimiter_note(table), "Spaces at the start of a cell are not shown."]
    try:
        header = next(reader)
        rows.extend(islice(reader, skipped, skipped + ROWS_PER_PAGE + 1))
    except csv.Error:
        if not header:
            return None
        notes.append("The table stops at a very long cell or an unclosed quote. The plain text has the rest.")
    has_more = len(rows) > ROWS_PER_PAGE
    del rows[ROWS_PER_PAGE:]
    if not whole:
        notes.append("The table covers only the start of this large file. The plain text has all of it.")
        if not has_more:
            del rows[-1:]  # It was cut short, and half a number reads as a whole one.
    if ragged := sum(1 for row in rows if row and len(row) != len(header)):
        notes.append(f"This page has {pluralize(ragged, 'row')} with more or fewer cells than the header.")
    titles = [[table.delimiter.join(row).rstrip(table.delimiter)] for row in top if _filled_cells(row)]
    width = max(map(len, [header, *rows]))
    if width > MAX_COLUMNS:
        notes.append(f"Only {MAX_COLUMNS} of {width:,} columns are shown. The plain text has the rest.")
        width = MAX_COLUMNS
    grid = _displayed_cells(
        [*titles, *(row[:width] + [""] * (width - len(row)) for row in [header, *rows])], notes
    )
    return {
        "has_more": has_more,
        "notes": notes,
        "title_lines": [row[0] for row in grid[: len(titles)]],
        "header": grid[len(titles)],
        "rows": grid[len(titles) + 1 :],
        "first_row": at + 2 + skipped,
    }


def _delimiter_note(table: Table) -> str:
    name = _DELIMITERS.get(table.delimiter) or f'"{escaped(table.delimiter)}"'
    return f"Cells are separated by {name}{', as the first line (sep=) says' if table.declared else ''}."


def _displayed_cells(grid: list[list[str]], notes: list[str]) -> list[list[str]]:
    lengths = [len(cell) for row in grid for cell in row]
    limit = MAX_CELL_CHARACTERS
    while sum(min(length, limit) for length in lengths) > MAX_PAGE_CHARACTERS:
        limit //= 2
    if cut := sum(length > limit for length in lengths):
        notes.append(
            f"This page cuts {pluralize(cut, 'cell')} at {limit:,} characters. The plain text is whole."
        )
    return [
        [escaped(cell[:limit].replace("\r\n", "\n")) + "…" * (len(cell) > limit) for cell in row]
        for row in grid
    ]


def _is_formula(cell: str) -> bool:
    if _FORMULA_AFTER_DELIMITER.search(cell):
        return True
    cell = cell.strip().lstrip('"')
    if not cell.startswith(("=", "+", "-", "@")) or _HARMLESS.fullmatch(cell):
        return False
    return cell[0] == "=" or bool(_OPERATION.search(" " + cell[1:]))


def find_formulas(text: str, suffix: str) -> Iterator[tuple[int, int]]:
    """Yield the row and column of each formula. Raises `TableTooLarge` where it has to give up."""
    if not _MAYBE_FORMULA.search(text) and not _DECLARED.match(text):
        return
    table = read_table(text, suffix)
    cells = 0
    try:
        for number, row in enumerate(table.rows(trim=False), 1):
            if number > MAX_SCANNED_ROWS:
                raise TableTooLarge
            if not _MAYBE_FORMULA.search("\n".join(row)):
                continue
            cells += len(row)
            if cells > 2 * MAX_SCANNED_ROWS:
                raise TableTooLarge
            yield from ((number, column) for column, cell in enumerate(row, 1) if _is_formula(cell))
    except csv.Error:
        raise TableTooLarge from None
