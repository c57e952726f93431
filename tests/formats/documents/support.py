import io
import zipfile

import openpyxl

from sessions.formats.inspection import documents
from sessions.formats.inspection.findings import inspect

TOKEN = "ghp_" + "Zk3vQ9xT1mB7nR5cW2yL8dH4jF6sA0pE3uGi"
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def zipped(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as package:
        for name, content in parts.items():
            package.writestr(name, content)
    return data.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as package:
        return {name: package.read(name) for name in package.namelist()}


def workbook(*rows, change=lambda book: None):
    book = openpyxl.Workbook()
    book.active.title = "Totals"
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(data := io.BytesIO())
    return data.getvalue()


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word(body, parts=None):
    main = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    return zipped(
        {
            "[Content_Types].xml": f'<Types><Override PartName="/word/document.xml" ContentType="{main}"/></Types>',
            "word/document.xml": f"<w:document {WORD}><w:body>{body}</w:body></w:document>",
            **(parts or {}),
        }
    )


def line(text, y=700, before="", size=12):
    return f"q {before} BT /F {size} Tf 72 {y} Td ({text}) Tj ET Q "


def pdf(*pages, catalog="", page="", trailer=""):
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for content in pages:
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {len(objects) + 2} 0 R{page}"
            "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    text, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{each}\nendobj\n"
    size = len(objects) + 1
    end = f"xref\n0 {size}\n{table}trailer\n<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + end).encode("latin-1")


def findings(path, data, scanner=None):
    report = inspect(
        path, io.BytesIO(data), len(data), executable=False, scanner=scanner or documents.Scanner(1)
    )
    return [(finding.kind, finding.detail) for finding in report.findings]


def pages(path, data):
    file = io.BytesIO(data)
    options = {"tenant": 1, "sha256": str(hash(data))}
    found = [documents.preview(documents.kind_of(path, file), file, 1, **options)]
    while found[-1]["has_more"]:
        found.append(documents.preview(found[0]["format"], file, len(found) + 1, **options))
    return found


def found_in(views):
    return {(finding["kind"], finding["detail"]) for finding in views[0]["findings"]}


def marked(value, mark):
    """Every text with that mark, anywhere in a preview."""
    if isinstance(value, dict):
        return [value["text"].strip()] if value.get("mark") == mark else marked(list(value.values()), mark)
    return [text for each in value for text in marked(each, mark)] if isinstance(value, list) else []
