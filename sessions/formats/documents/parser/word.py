"""Word documents, from their XML: python-docx leaves out tracked changes, text boxes and footnotes."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from xml.etree.ElementTree import Element

from sessions.formats.documents.messages import Heading, Mark, Paragraph, Span, Table, Text, Unreadable, plain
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
    MIN_POINTS,
    WHITE,
    Colour,
    Report,
    blends_in,
    joined,
)

__all__ = ["picture", "read"]

ROWS_PER_TABLE = 200
MAX_STYLE_DEPTH = 20

_MAIN_PART = re.compile(r"wordprocessingml\.(document|template)\.main|ms-word\.\w+\.macroEnabled\w*\.main")
_OTHER_STORY = re.compile(r"word/(header|footer|footnotes|endnotes|comments|glossary/document)\d*\.xml")
_TITLES = {"header": "Header", "footer": "Footer", "glossary/document": "Building blocks"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_TRACKED: dict[str, Mark] = {"del": "deleted", "moveFrom": "deleted", "ins": "inserted", "moveTo": "inserted"}
_FIELD = re.compile(
    r"\b(DDEAUTO|DDE|INCLUDETEXT|INCLUDEPICTURE|IMPORT|LINK|DATABASE|HYPERLINK(?!\s+\\l))\b", re.I
)
_HIGHLIGHTS = {"white": WHITE, "black": BLACK, "yellow": (255, 255, 0), "red": (255, 0, 0)}
_GREY = (128, 128, 128)

Properties = dict[str, dict[str, str]]


def _attributes(element: Element) -> dict[str, str]:
    return {key.rpartition("}")[2]: value for key, value in element.attrib.items()}


def _properties(parent: Element, path: str) -> Properties:
    return {name_of(child): _attributes(child) for child in parent.iterfind(f"{path}/*")}


def _value(properties: Properties, name: str, attribute: str = "val") -> str:
    return properties.get(name, {}).get(attribute, "")


def _colour(code: str) -> Colour | None:
    return tuple(bytes.fromhex(code)) if re.fullmatch(r"[0-9A-Fa-f]{6}", code) else None


@dataclass(frozen=True)
class _Context:
    """What an element inherits from those around it."""

    font: Properties
    background: Colour = WHITE
    mark: Mark = ""

    def shaded(self, properties: Properties) -> "_Context":
        colour = _colour(_value(properties, "shd", "fill"))
        return replace(self, background=colour) if colour else self


class _Reader:
    def __init__(self, package: zipfile.ZipFile, report: Report) -> None:
        self._report = report
        styles = parse(package, "word/styles.xml") if "word/styles.xml" in package.namelist() else Element("")
        self._styles = {_attributes(style).get("styleId"): style for style in styles.iterfind("{*}style")}
        self._default_style = next(
            (
                key
                for key, style in self._styles.items()
                if _attributes(style).items() >= {"type": "paragraph", "default": "1"}.items()
            ),
            None,
        )
        self._defaults = _properties(styles, "{*}docDefaults/{*}rPrDefault/{*}rPr")
        self._style = cache(self._inherited)

    def _inherited(self, style_id: str | None, group: str, depth: int = 0) -> Properties:
        if (style := self._styles.get(style_id)) is None or depth > MAX_STYLE_DEPTH:
            return {}
        parent = self._style(_value(_properties(style, "."), "basedOn"), group, depth + 1)
        return parent | _properties(style, group)

    def read_story(self, root: Element, mark: Mark = "") -> None:
        background = _colour(_value(_properties(root, "."), "background", "color")) or WHITE
        self._read_blocks(root, _Context(self._defaults, background, mark))

    def _read_blocks(self, parent: Element, context: _Context) -> None:
        for element in parent:
            self._report.check_time()
            name = name_of(element)
            if name == "tbl":
                self._read_table(element, context)
            elif name in ("p", "r"):
                if text := self._text(element, context):
                    style = _value(_properties(element, "{*}pPr"), "pStyle")
                    is_heading = "outlineLvl" in self._style(style, "{*}pPr") or style == "Title"
                    self._report.add(Heading(text) if is_heading else Paragraph(text))
            else:
                self._read_blocks(element, self._within(element, context))

    def _read_table(self, table: Element, context: _Context) -> None:
        context = self._within(table, context)
        rows: list[list[Text]] = []
        characters = 0
        for row in _nearest(table, "tr"):
            self._report.check_time()
            rows.append([])
            for cell in _nearest(row, "tc"):
                rows[-1].append(self._text(cell, context))
                span = _value(_properties(cell, "{*}tcPr"), "gridSpan")
                rows[-1] += [""] * (int(span) - 1 if re.fullmatch(r"[0-9]{1,2}", span) else 0)
            characters += sum(len(plain(text)) for text in rows[-1])
            if len(rows) == ROWS_PER_TABLE or characters > FULL_PAGE_CHARACTERS:
                self._report.add(Table([], rows))
                rows, characters = [], 0
        if rows:
            self._report.add(Table([], rows))

    def _within(self, element: Element, context: _Context) -> _Context:
        match name := name_of(element):
            case "p":
                own = _properties(element, "{*}pPr")
                style = _value(own, "pStyle") or self._default_style
                context = context.shaded(self._style(style, "{*}pPr") | own)
                return replace(context, font=self._defaults | self._style(style, "{*}rPr"))
            case "r":
                own = _properties(element, "{*}rPr")
                font = context.font | self._style(_value(own, "rStyle"), "{*}rPr") | own
                return replace(context.shaded(font), font=font)
            case "tbl":
                own = _properties(element, "{*}tblPr")
                # Such styles give their header a dark fill, under text that authors then make white.
                header = self._style(_value(own, "tblStyle"), "{*}tblStylePr/{*}tcPr")
                is_dark = max(_colour(_value(header, "shd", "fill")) or WHITE) < 255
                return (replace(context, background=_GREY) if is_dark else context).shaded(own)
            case "wsp" if (fill := element.find("{*}spPr/{*}solidFill/*")) is not None:
                code = fill.get("val", "")
                return replace(
                    context, background=_colour(code) or (WHITE if code in ("bg1", "lt1") else _GREY)
                )
            case "tc":
                return context.shaded(_properties(element, "{*}tcPr"))
        return replace(context, mark=_TRACKED[name]) if name in _TRACKED else context

    def _text(self, element: Element, context: _Context) -> Text:
        spans = list(self._spans(element, context))
        while spans and spans[-1].text == "\n":
            spans.pop()
        text = joined(spans)
        for span in text if isinstance(text, list) else []:
            self._note(span)
        return text if plain(text).strip() else ""

    def _note(self, span: Span) -> None:
        report = self._report
        if span.mark == "hidden":
            report.find(
                "hidden_content", "Text that is hidden, tiny or the colour of its background", report.place
            )
        elif span.mark in ("deleted", "inserted"):
            report.find("tracked_change", f"Text marked as {span.mark}", report.place)
        elif span.mark == "comment":
            report.find("comment", "Comments", report.place)
        elif span.mark == "formula":
            for name in _FIELD.findall(span.text):
                report.find("external_link", f"Fields of the kind {name.upper()}", report.place)

    def _spans(self, element: Element, context: _Context) -> Iterator[Span]:
        name = name_of(element)
        if name in ("t", "delText"):
            text = element.text or ""
            yield Span(text, "hidden" if text.strip() and _hides(context) else context.mark)
        elif name in ("instrText", "delInstrText"):
            yield Span(element.text or "", "formula")
        elif name in _CHARACTERS:
            yield Span(_CHARACTERS[name], context.mark)
        elif name in ("docPr", "textpath"):  # A picture's description, and a watermark.
            if label := element.get("descr") or element.get("string"):
                yield Span(f"[{label}]", context.mark)
        elif name == "AlternateContent":
            # The same text box for new and for old programs, unless someone has made them differ.
            seen = set()
            for version in element:
                spans = list(self._spans(version, context))
                if plain(spans) not in seen:
                    seen.add(plain(spans))
                    yield from spans
        elif name not in ("pPr", "rPr"):
            if name == "fldSimple":
                yield Span(_attributes(element).get("instr", ""), "formula")
            context = self._within(element, context)
            for child in element:
                yield from self._spans(child, context)
            if name == "p":
                yield Span("\n")


def _nearest(parent: Element, name: str) -> Iterator[Element]:
    """Content controls can wrap rows and cells."""
    for child in parent:
        if name_of(child) in (name, "p"):
            yield child
        else:
            yield from _nearest(child, name)


def _hides(context: _Context) -> bool:
    font = context.font
    colour, half_points = _colour(_value(font, "color")), _value(font, "sz")
    highlight = _value(font, "highlight")
    background = context.background if highlight in ("", "none") else _HIGHLIGHTS.get(highlight, _GREY)
    return (
        ("vanish" in font and _value(font, "vanish") not in ("0", "false", "off"))
        or (half_points.isdecimal() and int(half_points) < 2 * MIN_POINTS)
        # Word turns automatic text white on dark shading, but not under a highlighter.
        or (blends_in(colour, background) if colour else highlight == "black")
    )


def read(data: bytes, report: Report) -> None:
    package = open_package(data)
    check_names(package, report)
    types = (
        parse(package, "[Content_Types].xml") if "[Content_Types].xml" in package.namelist() else Element("")
    )
    main = [
        each.get("PartName", "/word/document.xml")[1:]
        for each in types
        if _MAIN_PART.search(each.get("ContentType", ""))
    ]
    if len(main) != 1:
        raise Unreadable("It is not a Word document.")
    reader = _Reader(package, report)
    reader.read_story(parse(package, main[0]))
    shown = set(main)
    for name in sorted(package.namelist()):
        if (story := _OTHER_STORY.fullmatch(name)) and name not in shown:
            root = parse(package, name)
            if "".join(root.itertext()).strip() or root.find(".//{*}textpath") is not None:
                report.add(Heading(_TITLES.get(story[1], story[1].capitalize())))
            reader.read_story(root, "comment" if story[1] == "comments" else "")
            shown.add(name)
    read_other_parts(package, len(data), shown, report)
