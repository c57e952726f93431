"""PDF files, with PDFium: each page as a picture and as text, and the text that the picture does not show."""

import ctypes
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2
from PIL import Image, ImageChops
from pypdfium2 import raw

from sessions.formats.documents.messages import (
    MAX_PAGES,
    MAX_PICTURE_SIDE,
    FindingKind,
    Heading,
    Paragraph,
    Picture,
    Span,
    Table,
    Unreadable,
)
from sessions.formats.documents.parser.report import MIN_CONTRAST, LimitReached, Report, joined

PICTURE_SCALE, CHECK_SCALE = 2.0, 1.5
# Lower-case letters of 3-point type are about this high.
MIN_INK_POINTS = 1.5
MAX_TRAILING_BYTES = 32

_STREAM = re.compile(rb"stream\r\n.*?endstream", re.S)
_NAME_END = rb"(?![^\s/<>\[\]()])"
_FEATURES: list[tuple[bytes, FindingKind, str]] = [
    (rb"/JS|/S/JavaScript", "script", "JavaScript"),
    (rb"/S/Launch", "script", "Actions that start a program"),
    (rb"/XFA", "script", "An XFA form, which is not shown"),
    (
        rb"/S/(?:SubmitForm|ImportData|GoToR)",
        "external_link",
        "Actions that send a form or open another file",
    ),
    (rb"/S/URI", "external_link", "Hyperlinks"),
    (rb"/EF|/RichMediaContent|/3DD|/Sound|/Movie", "embedded_file", "Embedded files, which are not shown"),
    (rb"/OCGs", "hidden_content", "Layers, which a reader can show or hide"),
]
_NOT_COMMENTS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_POPUP)
# PDFium's stand-ins for a hyphen at the end of a line.
_HYPHENS = {0x02: "-\n", 0xFFFE: "-\n"}


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("It is encrypted with a password.") from None
        raise Unreadable("It is damaged or cut short.") from None
    document.init_forms()
    return document


def _render(page: Any, scale: float) -> Any:
    return page.render(scale=min(scale, (MAX_PICTURE_SIDE - 1) / max(page.get_size())), rev_byteorder=True)


def picture(data: bytes, number: int) -> Image.Image:
    document = _open(data)
    if number > len(document):
        raise Unreadable("It has no such page.")
    return _render(document[number - 1], PICTURE_SCALE).to_pil().convert("RGB")


class _Ink:
    """Where a page changes when its text is taken away. That finds white, covered and clipped text alike."""

    def __init__(self, page: Any, text: Any) -> None:
        self._text = text
        with_text = _render(page, CHECK_SCALE)
        self._to_pixels = with_text.get_posconv(page).to_bitmap
        # Such text may lie over other text, whose ink would vouch for it.
        self._invisible: set[int] = set()
        for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
            if raw.FPDFTextObj_GetTextRenderMode(each) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                self._invisible.add(ctypes.addressof(each.raw.contents))
            raw.FPDFTextObj_SetTextRenderMode(each, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
        change = ImageChops.difference(with_text.to_pil(), _render(page, CHECK_SCALE).to_pil())
        self._mask = change.point(lambda value: 255 * (value >= MIN_CONTRAST // 2))

    def shows(self, index: int) -> bool:
        owner = self._invisible and raw.FPDFText_GetTextObject(self._text, index)
        if owner and ctypes.addressof(owner.contents) in self._invisible:
            return False
        left, bottom, right, top = self._text.get_charbox(index)
        if max(right - left, top - bottom) < MIN_INK_POINTS:
            return False
        xs, ys = zip(self._to_pixels(left, top), self._to_pixels(right, bottom), strict=True)
        width, height = self._mask.size
        # With a pixel around it, since letters are moved to fit the grid.
        box = (max(min(xs) - 1, 0), max(min(ys) - 1, 0), min(max(xs) + 1, width), min(max(ys) + 1, height))
        return box[0] < box[2] and box[1] < box[3] and self._mask.crop(box).getbbox() is not None


def _spans(page: Any) -> Iterator[Span]:
    text = page.get_textpage()
    codes = [raw.FPDFText_GetUnicode(text, index) for index in range(text.count_chars())]
    # One character for each index, so that a match gives the indexes of its boxes.
    characters = "".join(chr(code if code < 0x110000 else 0xFFFD) for code in codes)
    ink = _Ink(page, text)
    hidden = False
    for word in re.finditer(r"[^\s\x02\ufffe]+[\s\x02\ufffe]*", characters):
        # Dots and dashes leave too little ink to judge, so they go with the word before.
        if letters := [index for index in range(*word.span()) if characters[index].isalnum()]:
            hidden = not all(map(ink.shows, {letters[0], letters[-1]}))
        whole = word[0].encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        yield Span(whole.replace("\r\n", "\n").translate(_HYPHENS), "hidden" if hidden else "")


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")


def _link_target(document: Any, annotation: Any) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
    size = raw.FPDFAction_GetURIPath(document, action, None, 0)
    buffer = ctypes.create_string_buffer(size)
    raw.FPDFAction_GetURIPath(document, action, buffer, size)
    return buffer.value.decode(errors="replace")


def _read_annotations(document: Any, page: Any, place: str, report: Report) -> None:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        if subtype not in _NOT_COMMENTS:
            report.find("comment", "Comments or other annotations", place)
        if comment := _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"):
            report.add(Paragraph([Span(comment, "comment")]))
        if subtype == raw.FPDF_ANNOT_LINK and (target := _link_target(document, annotation)):
            report.add(Paragraph([Span(target, "link")]))
        if subtype == raw.FPDF_ANNOT_WIDGET and (
            value := _string(raw.FPDFAnnot_GetFormFieldValue, document.formenv, annotation)
        ):
            name = _string(raw.FPDFAnnot_GetFormFieldName, document.formenv, annotation)
            hidden = raw.FPDFAnnot_GetFlags(annotation) & (
                raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
            )
            if hidden:
                report.find("hidden_content", "Hidden form fields", place)
            report.add(Paragraph([Span(f"{name}: "), Span(value, "hidden" if hidden else "")]))
        raw.FPDFPage_CloseAnnot(annotation)


def _check_structure(data: bytes, document: Any, report: Report) -> None:
    *revisions, trailing = data.split(b"%%EOF")
    if len(trailing.strip(b"\0\r\n\t ")) > MAX_TRAILING_BYTES or not data.startswith(b"%PDF-"):
        report.find("hidden_content", "Data before the PDF's start or after its end, which is not shown")
    # A linearized file has two ends from the start.
    if sum(b"endobj" in revision for revision in revisions) > 1 + (b"/Linearized" in data[:1024]):
        report.find("hidden_content", "Earlier versions of the document, which are not shown")
    # PDFium lists few kinds of action. Its copy has every object decrypted, unpacked and spelled one way.
    copy = io.BytesIO()
    document.save(copy, flags=raw.FPDF_REMOVE_SECURITY)
    objects = _STREAM.sub(b"", copy.getbuffer())
    for pattern, kind, what in _FEATURES:
        if re.search(rb"(?:%b)%b" % (pattern, _NAME_END), objects):
            report.find(kind, what)
    report.scan(objects.replace(b"\0", b"").decode("latin-1"), "the file's structure")


def read(data: bytes, report: Report) -> None:
    document = _open(data)
    _check_structure(data, document, report)
    for number in range(1, len(document) + 1):
        report.check_time()
        if number > MAX_PAGES:
            raise LimitReached("it has too many pages")
        page, place = document[number - 1], f"page {number}"
        report.add(Picture(number))
        text = joined(list(_spans(page)))
        if isinstance(text, list):
            report.find("hidden_content", "Text that is invisible, tiny, covered or off the page", place)
        if text:
            report.add(Paragraph(text))
        elif any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
            report.find("unscanned", "Pages with pictures and no text", place)
        _read_annotations(document, page, place, report)
        page.close()
        if number < len(document):
            report.end_page()
    properties = [[name, value] for name, value in document.get_metadata_dict().items() if value]
    if properties:
        report.add(Heading("Properties"))
        report.add(Table([], properties))
