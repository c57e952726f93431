"""Excel workbooks: every cell with its formula, whether or not Excel would show it."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from functools import cache
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.colors import COLOR_INDEX
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.constants import COMMENTS_NS, SHARED_STRINGS, SHEET_MAIN_NS

from sessions.formats.documents.messages import Paragraph, Span, Table, Text, Unreadable, plain
from sessions.formats.documents.parser.package import (
    check_names,
    name_of,
    open_package,
    parse,
    picture,
    read_other_parts,
)
from sessions.formats.documents.parser.report import (
    BLACK,
    FULL_PAGE_CHARACTERS,
    FULL_PAGE_ITEMS,
    MIN_POINTS,
    WHITE,
    Colour,
    Report,
    blends_in,
    joined,
)

__all__ = ["picture", "read"]

ROWS_PER_PAGE = 200
MAX_COLUMNS = 16_384
MIN_COLUMN_WIDTH = 0.5

_CALLS_OUT = re.compile(
    r"\b(WEBSERVICE|HYPERLINK|IMAGE|RTD|DDE|CALL|REGISTER(?:\.ID)?|EXEC|PY|STOCKHISTORY|COPILOT|TRANSLATE"
    r"|IMPORT(?:XML|DATA|HTML|FEED|RANGE|TEXT|CSV))\s*\(",
    re.I,
)
_STRING = re.compile(r'"[^"]*"')
_SHEET_NAME = re.compile(r"'[^']*'")
# A bracket after a name is a table's column. Before a sheet's name it is another workbook.
_OTHER_WORKBOOK = re.compile(r"(?<![\w\]\[])\[[^\[\]]+\](?:[^\[\]']*'|[\w.]*)!")
_SHOWS_VALUE = re.compile(r"[0#?@dmyhs]|general", re.I)
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\[(?![hms]+\])[^\]]*\]|[\\_*].')
_HIDDEN_SHEETS = {"hidden": "Hidden sheets", "veryHidden": "Very hidden sheets, which Excel does not list"}
_THEME_ORDER = ["lt1", "dk1", "lt2", "dk2", *(f"accent{n}" for n in range(1, 7)), "hlink", "folHlink"]


def _is_set(element: Element, attribute: str) -> bool:
    return element.get(attribute) in ("1", "true")


def _check_formula(formula: str, place: str, report: Report) -> None:
    code = _STRING.sub("", formula)
    for name in _CALLS_OUT.findall(formula):
        report.find("external_link", f"Formulas that call {name.upper()}", place)
    if "|" in code and "|" in _SHEET_NAME.sub("", code):
        report.find("external_link", "Formulas that start a program (DDE)", place)
    if "[" in code and _OTHER_WORKBOOK.search(code):
        report.find("external_link", "Formulas that read another workbook", place)


def _displayed(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")


class _Styles:
    def __init__(self, workbook: Any, package: zipfile.ZipFile) -> None:
        self._workbook = workbook
        self._theme: dict[str, str] = {}
        if "xl/theme/theme1.xml" in package.namelist():
            scheme = parse(package, "xl/theme/theme1.xml").iterfind("./*/{*}clrScheme/*")
            self._theme = {
                name_of(slot): value.get("lastClr") or value.get("val", "")
                for slot in scheme
                for value in slot
            }
        self.hides = cache(self._hides)

    def _colour(self, colour: Any, default: Colour) -> Colour:
        code = ""
        if colour is None:
            return default
        if colour.type == "rgb":
            code = colour.rgb
        elif colour.type == "indexed" and colour.indexed < len(COLOR_INDEX):
            code = COLOR_INDEX[colour.indexed]
        elif colour.type == "theme" and colour.theme < len(_THEME_ORDER):
            code = self._theme.get(_THEME_ORDER[colour.theme], "")
        if not re.fullmatch(r"[0-9A-Fa-f]{6,8}", code):
            return default
        target = 255 if colour.tint > 0 else 0
        return tuple(round(part + (target - part) * abs(colour.tint)) for part in bytes.fromhex(code[-6:]))

    def _hides(self, style_id: int) -> bool:
        book = self._workbook
        if style_id >= len(book._cell_styles):
            return False
        style = book._cell_styles[style_id]
        font, fill = book._fonts[style.fontId], book._fills[style.fillId]
        # Excel ignores what a file says of the first two fills.
        solid = style.fillId > 1 and getattr(fill, "patternType", None) == "solid"
        background = self._colour(fill.fgColor, WHITE) if solid else WHITE
        custom = style.numFmtId - BUILTIN_FORMATS_MAX_SIZE
        code = book._number_formats[custom] if custom >= 0 else BUILTIN_FORMATS.get(style.numFmtId, "0")
        return (
            blends_in(self._colour(font.color, BLACK), background)
            or (font.sz or MIN_POINTS) < MIN_POINTS
            or not _SHOWS_VALUE.search(_FORMAT_LITERAL.sub("", code or "0").partition(";")[0])
        )


class _Sheet:
    """Not openpyxl's worksheet, which either loads every cell or forgets what is hidden."""

    def __init__(self, title: str, reader: Any, styles: _Styles, unused: set[int], report: Report) -> None:
        self._title, self._styles, self._unused, self._report = title[:31], styles, unused, report
        book = reader.wb
        self._parser = WorkSheetParser(
            None, reader.shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        self._hidden_columns: set[int] = set()
        self._rows: list[tuple[Text, dict[int, Text]]] = []
        self._columns: set[int] = set()
        self._characters = 0

    def read(self, events: Iterator[tuple[str, Element]]) -> None:
        notes = []
        for _, element in events:
            if element.tag == ROW_TAG:
                self._read_row(element)
                element.clear()
            elif (name := name_of(element)) in ("c", "v"):
                continue
            elif name == "col":
                if _is_set(element, "hidden") or float(element.get("width", 1)) < MIN_COLUMN_WIDTH:
                    first, last = int(element.attrib["min"]), int(element.attrib["max"])
                    self._hidden_columns.update(range(max(first, 1), min(last, MAX_COLUMNS) + 1))
            elif name.startswith("formula") or (name == "f" and element.tag != FORMULA_TAG):
                _check_formula(element.text or "", f"a rule in {self._title}", self._report)
            elif name.endswith(("Header", "Footer")) and element.text:
                notes.append(Paragraph(f"Printed on each page: {element.text}"))
            elif name == "row":
                raise Unreadable("It is not in the usual Excel format.")
        self._show_rows()
        for note in notes:
            self._report.add(note)

    def _read_row(self, row: Element) -> None:
        self._report.check_time()
        number, parsed = self._parser.parse_row(row)
        self._parser.row_dimensions.clear()
        hidden = _is_set(row, "hidden") or float(row.get("ht", MIN_POINTS)) < MIN_POINTS
        cells: dict[int, Text] = {}
        for element, cell in zip(row, parsed, strict=True):
            if text := self._read_cell(element, cell, hidden):
                if cell["column"] in cells:
                    raise Unreadable(
                        "It has two values for one cell, so programs may differ on what it holds."
                    )
                cells[cell["column"]] = text
        if not cells:
            return
        if hidden:
            self._report.find("hidden_content", "Hidden rows", f"{self._title} row {number}")
        if (
            len(self._rows) == ROWS_PER_PAGE
            or len(self._rows) * len(self._columns | cells.keys()) > FULL_PAGE_ITEMS
            or self._characters > FULL_PAGE_CHARACTERS
        ):
            self._show_rows()
            self._report.end_page()
        self._rows.append(([Span(str(number), "hidden")] if hidden else str(number), cells))
        self._columns.update(cells)
        self._characters += sum(len(plain(text)) for text in cells.values())

    def _read_cell(self, element: Element, cell: dict[str, Any], hidden: bool) -> Text:
        value, formula = _displayed(cell["value"]), element.find(FORMULA_TAG)
        if element.get("t") == "s" and cell["value"] is not None:
            self._unused.discard(int(element.findtext(VALUE_TAG, "")))
        if not value and formula is None:
            return ""
        in_hidden_column, disguised = (
            cell["column"] in self._hidden_columns,
            self._styles.hides(cell["style_id"] or 0),
        )
        if not (hidden or in_hidden_column or disguised or formula is not None):
            return value
        letter = get_column_letter(cell["column"])
        place = f"{self._title}!{letter}{cell['row']}"
        if disguised:
            self._report.find("hidden_content", "Cells hidden by their colour, size or format", place)
        spans = [Span(value, "hidden" if hidden or in_hidden_column or disguised else "")]
        if formula is not None:
            code = f"={formula.text or ''}"
            if formula.get("t") == "shared" and element.get("r"):
                code = self._parser.parse_formula(element)
            _check_formula(code, place, self._report)
            spans.append(Span(code, "formula"))
        return joined(spans)

    def _show_rows(self) -> None:
        if not self._rows:
            return
        columns = sorted(self._columns)
        letters: list[Text] = []
        for column in columns:
            letter = get_column_letter(column)
            if column in self._hidden_columns:
                self._report.find("hidden_content", "Hidden columns", f"{self._title} column {letter}")
            letters.append([Span(letter, "hidden")] if column in self._hidden_columns else letter)
        rows = [[label, *(cells.get(column, "") for column in columns)] for label, cells in self._rows]
        self._report.add(Table(letters, rows))
        self._rows, self._columns, self._characters = [], set(), 0


def _read_comments(package: zipfile.ZipFile, part: str, title: str, report: Report) -> set[str]:
    """Returns the parts that it has shown."""
    relationships = get_rels_path(part)
    if relationships not in package.namelist():
        return set()
    names = {link.target for link in get_dependents(package, relationships).find(COMMENTS_NS)}
    for name in sorted(names):
        for comment in parse(package, name).iterfind(".//{*}comment"):
            cell = comment.get("ref", "")[:10]
            report.find("comment", "Comments", f"{title[:31]}!{cell}")
            text = "".join(run.text or "" for run in comment.iterfind(".//{*}t"))
            report.add(Paragraph([Span(f"{cell}: "), Span(text, "comment")]))
    return names


def _read_names(root: Element, report: Report) -> None:
    names = [name for name in root.iterfind(".//{*}definedName") if name.text]
    if names:
        report.start_section("Defined names")
    for name in names:
        label, formula = name.get("name", ""), name.text or ""
        _check_formula(formula, "a defined name", report)
        # Excel hides the names that it makes for itself.
        hidden = _is_set(name, "hidden") and (not label.startswith("_xl") or '"' in formula)
        if hidden:
            report.find("hidden_content", "Hidden names", report.place)
        report.add(Paragraph([Span(label, "hidden" if hidden else ""), Span(f"={formula}", "formula")]))


def read(data: bytes, report: Report) -> None:
    package = open_package(data)
    check_names(package, report)
    reader = ExcelReader(io.BytesIO(data), read_only=True, keep_links=False)
    reader.read_manifest()
    if not any(re.search("spreadsheetml|ms-excel", part.ContentType) for part in reader.package.Override):
        raise Unreadable("It is not an Excel workbook.")
    reader.read_strings()
    reader.read_workbook()
    root = parse(package, reader.parser.workbook_part_name)
    if root.tag != f"{{{SHEET_MAIN_NS}}}workbook":
        raise Unreadable("It is saved as Strict Open XML. Save it as an ordinary workbook.")
    apply_stylesheet(reader.archive, reader.wb)
    styles = _Styles(reader.wb, package)
    shown = {reader.parser.workbook_part_name}
    if strings := reader.package.find(SHARED_STRINGS):
        shown.add(strings.PartName[1:])
    unused = {index for index, text in enumerate(reader.shared_strings) if text.strip()}
    sheets = list(reader.parser.find_sheets())
    for sheet, link in sheets:
        if sheet.state in _HIDDEN_SHEETS:
            report.find("hidden_content", _HIDDEN_SHEETS[sheet.state], sheet.name[:31])
        if "macrosheet" in link.Type.lower():
            report.find("macro", "Macros", sheet.name[:31])
    for sheet, link in sheets:
        report.start_section(sheet.name, hidden=sheet.state in _HIDDEN_SHEETS)
        with package.open(link.target) as source:
            _Sheet(sheet.name, reader, styles, unused, report).read(ElementTree.iterparse(source))
        shown |= {link.target, *_read_comments(package, link.target, sheet.name, report)}
    _read_names(root, report)
    if unused:
        report.start_section("Text that no cell uses", hidden=True)
        report.find("hidden_content", "Text that no cell uses", report.place)
    for index in sorted(unused):
        report.add(Paragraph(_displayed(reader.shared_strings[index])))
    read_other_parts(package, len(data), shown, report)
