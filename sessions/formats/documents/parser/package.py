"""The zip that holds an Excel or Word file. Each of its parts is shown, is plumbing, or gets a finding."""

import io
import re
import zipfile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from PIL import Image

from runtimes.base.sizes import MIB
from sessions.formats.documents.messages import (
    MAX_PAGES,
    MAX_PICTURE_SIDE,
    FindingKind,
    Heading,
    Paragraph,
    Picture,
    Span,
    Unreadable,
)
from sessions.formats.documents.parser.report import FULL_PAGE_CHARACTERS, Report

MAX_PARTS = 10_000
MAX_UNPACKED_BYTES = 512 * MIB
MAX_PIXELS = 50_000_000
PICTURES_PER_PAGE = 10
SCAN_BYTES, SCAN_OVERLAP_BYTES = 4 * MIB, 1024
# A part's two headers and its descriptor, with time stamps. Office pads a few parts with some hundred more.
HEADER_BYTES, PADDING_BYTES = 200, 4096

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_PICTURE_FORMATS = ["PNG", "JPEG", "GIF", "BMP"]
_PICTURE = re.compile(r"((word|xl)/)?media/[^/]+\.(png|jpe?g|gif|bmp)|docProps/thumbnail\.(png|jpe?g)", re.I)
_PLUMBING = re.compile(
    r"\[Content_Types]\.xml|(\w+/){0,2}_rels/[\w.]*\.rels|docProps/app\.xml|customXml/itemProps\d+\.xml"
    r"|(word|word/glossary|xl)/(theme/\w+|styles\w*|settings|webSettings|fontTable|numbering|people"
    r"|comments(Extended|Ids|Extensible)|calcChain|metadata|(tables|pivotTables|persons)/\w+"
    r"|charts/(style|colors)\d*|diagrams/(layout|colors|quickStyle|drawing)\d*)\.xml"
    r"|(word|xl)/printerSettings/\w+\.bin"
)
_WITH_TEXT = re.compile(
    r"docProps/(core|custom)\.xml|customXml/item\d+\.xml"
    r"|(word|xl)/(charts|chartsheets|drawings|diagrams|threadedComments)/\w+\.[xv]ml"
)
_SUSPECT: list[tuple[str, FindingKind, str]] = [
    (r"vba(Project|Data)|macrosheets/", "macro", "Macros"),
    (r"activeX/|webextensions/|customUI/", "script", "ActiveX controls or add-ins"),
    (r"externalLinks/|connections\.xml|queryTables/", "external_link", "Data from other files or servers"),
    (r"pivotCache/", "hidden_content", "A pivot table's own copy of its data, which is not shown"),
]

Image.preinit()


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def open_package(data: bytes) -> zipfile.ZipFile:
    if data.startswith(_OLE_SIGNATURE):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise Unreadable("It is encrypted with a password.")
        raise Unreadable("It is in the binary format of Office 97 to 2003.")
    try:
        package = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:
        raise Unreadable("It is damaged or cut short.") from None
    parts = package.infolist()
    if len(parts) > MAX_PARTS or sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise Unreadable(f"It unpacks to over {MAX_UNPACKED_BYTES // MIB} MiB or {MAX_PARTS:,} parts.")
    if any(part.flag_bits & 1 for part in parts):
        raise Unreadable("It is encrypted with a password.")
    if len({part.filename.lower() for part in parts}) < len(parts):
        raise Unreadable("It has two parts with one name, so programs may differ on what it holds.")
    return package


def parse(package: zipfile.ZipFile, name: str) -> Element:
    with package.open(name) as part:
        return ElementTree.parse(part).getroot()


def _pictures(package: zipfile.ZipFile) -> list[str]:
    return sorted(filter(_PICTURE.fullmatch, package.namelist()))[:MAX_PAGES]


def picture(data: bytes, number: int) -> Image.Image:
    package = open_package(data)
    if number > len(names := _pictures(package)):
        raise Unreadable("It has no such picture.")
    image: Image.Image = Image.open(io.BytesIO(package.read(names[number - 1])), formats=_PICTURE_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable("The picture is too large to show.")
    image.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE))
    image = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def check_names(package: zipfile.ZipFile, report: Report) -> None:
    """First, so that a document that is too long to read cannot hide its macros."""
    for name in package.namelist():
        for pattern, kind, what in _SUSPECT:
            if re.search(pattern, name, re.I) and not name.endswith((".rels", "/")):
                report.find(kind, what, name[-40:])


def read_other_parts(package: zipfile.ZipFile, size: int, shown: set[str], report: Report) -> None:
    """All but the parts that have been `shown`."""
    parts, pictures = package.infolist(), _pictures(package)
    needed = sum(part.compress_size + 2 * len(part.filename) + HEADER_BYTES for part in parts)
    if size > needed + PADDING_BYTES or package.comment:
        report.find("hidden_content", "Data outside the document's parts, which is not shown")
    details: list[Heading | Paragraph] = []
    handled = shown | set(pictures)
    for name in (part.filename for part in parts if part.file_size):
        report.check_time()
        if name.endswith(".rels") and _PLUMBING.fullmatch(name):
            details += _links(parse(package, name), report)
        elif name in handled or _PLUMBING.fullmatch(name):
            pass
        elif _WITH_TEXT.fullmatch(name):
            details += _text_of(package, name, report)
        elif not any(re.search(pattern, name, re.I) for pattern, _, _ in _SUSPECT):
            report.find("embedded_file", "Embedded files, which are not shown", name[-40:])
    for index, name in enumerate(pictures):
        if not index:
            report.start_section("Pictures")
        elif not index % PICTURES_PER_PAGE:
            report.end_page()
        # The thumbnail comes with python-docx's template, and so with most of what agents write.
        if not name.startswith("docProps/"):
            report.find("embedded_file", "Pictures, which are shown but not scanned", report.place)
        report.add(Paragraph(name))
        report.add(Picture(index + 1))
    if details:
        report.start_section("Properties, links and other text")
    for block in details:
        report.add(block)
    report.end_page()
    for part in parts:
        _scan_source(package, part, report)


def _links(relationships: Element, report: Report) -> list[Paragraph]:
    links = []
    for link in relationships:
        if link.get("TargetMode") == "External":
            is_hyperlink = link.get("Type", "").endswith("/hyperlink")
            report.find(
                "external_link", "Hyperlinks" if is_hyperlink else "Content that loads from elsewhere"
            )
            links.append(Paragraph([Span(link.get("Target", ""), "link")]))
    return links


def _text_of(package: zipfile.ZipFile, name: str, report: Report) -> list[Heading | Paragraph]:
    """Charts, shapes and properties, without their layout."""
    if "threadedComments/" in name:
        report.find("comment", "Comments", name[-40:])
    root = parse(package, name)
    for element in root.iter():
        if name_of(element) in ("from", "to", "ClientData"):  # Where a shape is anchored.
            element.clear()
        elif name_of(element) == "p":
            element[:], element.text = [], "".join(element.itertext())
    text = " · ".join(filter(None, map(str.strip, root.itertext())))
    starts = range(0, len(text), FULL_PAGE_CHARACTERS)
    return (
        [Heading(name), *(Paragraph(text[at : at + FULL_PAGE_CHARACTERS]) for at in starts)] if text else []
    )


def _scan_source(package: zipfile.ZipFile, part: zipfile.ZipInfo, report: Report) -> None:
    with package.open(part) as source:
        data = b""
        while more := source.read(SCAN_BYTES):
            report.check_time()
            data = data[-SCAN_OVERLAP_BYTES:] + more
            report.scan(data.replace(b"\0", b"").decode("latin-1"), part.filename[-40:], only_new=True)
