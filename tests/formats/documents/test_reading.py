"""What a reviewer is shown and told. Every file goes through the real, confined parser."""

import datetime
import io

from openpyxl.comments import Comment
from openpyxl.styles import Font, PatternFill
from openpyxl.workbook.defined_name import DefinedName
from PIL import Image

from sessions.formats.documents import sandbox
from tests.formats.documents.support import (
    TOKEN,
    WORD,
    findings,
    found_in,
    line,
    marked,
    pages,
    pdf,
    run,
    unzipped,
    word,
    workbook,
    zipped,
)


def picture(kind, data, number):
    return Image.open(io.BytesIO(sandbox.render_picture(kind, io.BytesIO(data), number, tenant=1)))


def test_a_plain_workbook_is_shown_whole_and_has_no_findings():
    def style(book):
        book.active["A1"].font = Font(color="FFFFFF")
        book.active["A1"].fill = PatternFill("solid", fgColor="1F3864")
        book.active["B2"].number_format = '#,##0.00 "€";[Red]-#,##0.00'
        book.active["XFD1048576"] = "corner"

    first = ["Zoë", 0.1 + 0.2, datetime.date(2026, 3, 1), True, "=IF(Sales[Net]>0,\"a|b\",'x|y'!A1)"]
    views = pages("a.xlsx", workbook(["name"], first, *([n] for n in range(3, 451)), change=style))
    tables = [block for view in views for block in view["blocks"] if block["type"] == "table"]
    assert tables[0]["rows"][1] == [
        "2",
        "Zoë",
        "0.3",
        "2026-03-01",
        "TRUE",
        [{"text": first[4], "mark": "formula"}],
    ]
    assert [row[0] for table in tables for row in table["rows"]] == [*map(str, range(1, 451)), "1048576"]
    assert tables[-1]["columns"] == ["A", "XFD"]
    assert found_in(views) == set()


def test_what_a_workbook_hides_is_shown_and_pointed_out():
    def hide(book):
        sheet = book.active
        sheet.row_dimensions[2].hidden = True
        sheet.column_dimensions.group("B", "C", hidden=True)
        sheet["A3"].font, sheet["A4"].font, sheet["A5"].number_format = (
            Font(color="FEFEFE"),
            Font(sz=1),
            ";;;",
        )
        sheet["A1"].comment = Comment("ask Ali", "Zoë")
        for title, state in (("Rates", "hidden"), ("Keys", "veryHidden")):
            book.create_sheet(title).sheet_state = state
        book["Keys"]["A1"] = TOKEN
        book.defined_names["call"] = DefinedName("call", attr_text='WEBSERVICE("https://example.com")')

    calls = ['=hyperlink("https://example.com")', "=cmd|'/c calc'!A0", "='C:\\[b.xlsx]S'!A1", "=[1]S!A1"]
    rows = [["a", None, "column"], ["row"], ["white"], ["tiny"], ["blank"], *([call] for call in calls)]
    parts = unzipped(workbook(*rows, change=hide))
    parts |= {
        "xl/vbaProject.bin": "x",
        "xl/embeddings/a.bin": "x",
        "xl/externalLinks/externalLink1.xml": "<a/>",
    }
    views = pages("a.xlsm", zipped(parts))
    assert found_in(views) == {
        ("hidden_content", "Hidden rows: Totals row 2."),
        ("hidden_content", "Hidden columns: Totals column C."),
        ("hidden_content", "Cells hidden by their colour, size or format: Totals!A3, Totals!A4, Totals!A5."),
        ("hidden_content", "Hidden sheets: Rates."),
        ("hidden_content", "Very hidden sheets, which Excel does not list: Keys."),
        ("comment", "Comments: Totals!A1."),
        ("secret", "What looks like a GitHub token: preview page 3."),
        ("external_link", "Formulas that call HYPERLINK: Totals!A6."),
        ("external_link", "Formulas that start a program (DDE): Totals!A7."),
        ("external_link", "Formulas that read another workbook: Totals!A8, Totals!A9."),
        ("external_link", "Formulas that call WEBSERVICE: a defined name."),
        ("external_link", "Data from other files or servers: xl/externalLinks/externalLink1.xml."),
        ("macro", "Macros: xl/vbaProject.bin."),
        ("embedded_file", "Embedded files, which are not shown: xl/embeddings/a.bin."),
    }
    assert {"column", "row", "white", "tiny", "blank"} < set(marked(views[0], "hidden"))
    assert marked(views, "comment") == ["ask Ali"]
    assert [(each["title"], each["hidden"]) for each in views[0]["sections"]][:3] == [
        ("Totals", False),
        ("Rates", True),
        ("Keys", True),
    ]
    assert views[2]["blocks"][1]["rows"] == [["1", TOKEN]]


def test_a_plain_word_document_has_no_findings():
    white = run("Net", '<w:color w:val="FFFFFF"/>')
    header = f'<w:tc><w:tcPr><w:shd w:fill="1F3864"/></w:tcPr><w:p>{white}</w:p></w:tc>'
    shown = run("Hel") + run("lo", '<w:vanish w:val="0"/>')
    views = pages(
        "a.docx",
        word(f"<w:p>{shown}</w:p><w:tbl><w:tr>{header}<w:tc><w:p>{run('1')}</w:p></w:tc></w:tr></w:tbl>"),
    )
    assert views[0]["blocks"] == [
        {"type": "paragraph", "text": "Hello"},
        {"type": "table", "columns": [], "rows": [["Net", "1"]]},
    ]
    assert found_in(views) == set()


def test_what_a_word_document_hides_is_shown_and_pointed_out():
    Image.new("RGBA", (3, 2), "red").save(png := io.BytesIO(), "PNG")
    ways = {
        "vanished": "<w:vanish/>",
        "white": '<w:color w:val="FFFFFF"/>',
        "tiny": '<w:sz w:val="2"/>',
        "styled": '<w:rStyle w:val="Child"/>',
        "blacked": '<w:highlight w:val="black"/>',
    }
    body = "".join(f"<w:p>{run('shown ')}{run(text, way)}</w:p>" for text, way in ways.items()) + (
        "<w:p><w:del><w:r><w:delText>the old price</w:delText></w:r></w:del></w:p>"
        "<w:p><w:r><w:instrText>DDE</w:instrText></w:r><w:r><w:instrText>AUTO calc</w:instrText></w:r></w:p>"
        f"<w:p>{run(TOKEN[:9])}{run(TOKEN[9:], '<w:b/>')}</w:p>"
        f"<w:p><w:r><w:pict><w:txbxContent><w:p>{run('boxed &#x202e;')}</w:p></w:txbxContent></w:pict></w:r></w:p>"
    )
    data = word(
        body,
        {
            "word/styles.xml": f'<w:styles {WORD}><w:style w:styleId="Base"><w:rPr><w:vanish/></w:rPr></w:style>'
            '<w:style w:styleId="Child"><w:basedOn w:val="Base"/></w:style></w:styles>',
            "word/comments.xml": f"<w:comments {WORD}><w:comment><w:p>{run('too low')}</w:p></w:comment></w:comments>",
            "word/_rels/settings.xml.rels": '<R><R Target="https://example.com/t.dotm" TargetMode="External"/></R>',
            "word/media/image1.png": png.getvalue() + b"stowaway",
        },
    )
    views = pages("a.docx", data)
    assert marked(views, "hidden") == list(ways)
    assert marked(views, "deleted") + marked(views, "comment") == ["the old price", "too low"]
    assert marked(views, "link") == ["https://example.com/t.dotm"]
    assert {"type": "paragraph", "text": "boxed \\u202e"} in views[0]["blocks"]
    assert sorted(kind for kind, _ in found_in(views)) == [
        *("comment", "embedded_file", "external_link", "external_link"),
        *("hidden_characters", "hidden_content", "secret", "tracked_change"),
    ]
    assert picture("word", data, 1).getcolors() == [(6, (255, 0, 0))]


def test_a_plain_pdf_is_shown_as_pictures_and_text_and_has_no_findings():
    on_blue = "0 0 0.5 rg 60 690 200 30 re f " + line("White on blue", before="1 g")
    data = pdf(line("Totals - in all, 1.50 . . . ill", size=6), on_blue, page="/Rotate 90")
    views = pages("report", data)
    assert views[1]["blocks"] == [
        {"type": "picture", "number": 2},
        {"type": "paragraph", "text": "White on blue"},
    ]
    assert findings("a.pdf", data) == []
    image = picture("pdf", data, 1)
    assert (image.size, image.info) == ((1584, 1224), {})
    assert image.convert("L").getextrema()[0] < 100


def test_what_a_pdf_hides_is_shown_and_pointed_out():
    hidden = {
        "white": line("white", 600, "1 g"),
        "invisible": line("invisible", 560, "3 Tr"),
        "tiny": line("tiny", 520, size=1),
        "covered": line("covered", 480) + "60 470 200 30 re f ",
        "clipped": line("clipped", 440, "0 0 9 9 re W n"),
        "outside": line("outside", -50),
    }
    in_pieces = f"BT /F 9 Tf 72 400 Td [({TOKEN[:9]})({TOKEN[9:]})] TJ ET"
    data = pdf(
        *(line("shown") + content for content in hidden.values()),
        in_pieces,
        catalog="/OpenAction<</S/Java#53cript/J#53(app.alert(1))>>/Names<</EmbeddedFiles<</Names[(a)<</EF<<>>>>]>>>>",
        page="/Annots[<</Subtype/Text/Rect[0 0 9 9]/Contents(too low)>>"
        "<</Subtype/Link/Rect[0 0 9 9]/A<</S/URI/URI(https://example.com)>>>>]",
    )
    views = pages("a.pdf", data + b"stowaway" * 9)
    assert marked(views, "hidden") == list(hidden)
    assert marked(views[0], "comment") + marked(views[0], "link") == ["too low", "https://example.com"]
    assert found_in(views) == {
        (
            "hidden_content",
            "Text that is invisible, tiny, covered or off the page: page 1, page 2, page 3, page 4 and 2 more.",
        ),
        ("hidden_content", "Data before the PDF's start or after its end, which is not shown."),
        ("comment", "Comments or other annotations: page 1, page 2, page 3, page 4 and 3 more."),
        ("secret", "What looks like a GitHub token: preview page 7."),
        ("script", "JavaScript."),
        ("external_link", "Hyperlinks."),
        ("embedded_file", "Embedded files, which are not shown."),
    }
