import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.client import refusal
from tests.formats.documents.support import line, pdf, run, word, workbook
from tests.pages.checks import accessibility_violations, out_of_keyboard_reach, sideways_overflows
from tests.pages.support import follow, says

MARKUP = "<img src=x onerror=alert(1)>"


def publish(session, files):
    for name, content in files.items():
        session.request(
            "PUT", "/files", params={"path": f"/output/{name}"}, content=content
        ).raise_for_status()
    return {artifact["path"]: artifact for artifact in session.publish()["artifacts"]}


def with_hidden_sheet(book):
    sheet = book.create_sheet(MARKUP)
    sheet.sheet_state, sheet["A1"] = "veryHidden", MARKUP
    sheet.row_dimensions[1].hidden = True


def test_a_reviewer_sees_what_documents_hold_and_hide(stack, owner, session, operator_page):
    page, operator = operator_page, stack.operator
    operator.ok("PATCH", f"/tenants/{owner.tenant}", auto_approve=True)
    published = publish(
        session,
        {
            "book.xlsx": workbook(["Zoë", "=1+1"], change=with_hidden_sheet),
            "letter.docx": word(f"<w:p>{run('Dear Ali')}</w:p>"),
            "report.pdf": pdf(line("Totals"), line("shown") + line("white", 600, "1 g")),
            "cut.docx": word("")[:-30],
        },
    )
    assert [path for path, each in published.items() if each["state"] == "approved"] == ["letter.docx"]

    def visit(path):
        page.goto(f"/artifacts/{published[path]['id']}")

    visit("book.xlsx")
    expect(page.locator("#standing")).to_contain_text("Excel workbook")
    expect(page.locator("#findings")).to_contain_text("Very hidden sheets")
    expect(page.locator("#more-findings")).to_have_count(0)
    expect(page.locator(".document tbody td")).to_have_text(["Zoë", "=1+1"])
    follow(page, f"{MARKUP} (hidden)")
    expect(page.locator(".document td [data-mark=hidden]")).to_have_text(MARKUP)
    page.set_viewport_size({"width": 390, "height": 800})
    assert accessibility_violations(page) + sideways_overflows(page) + out_of_keyboard_reach(page) == []

    visit("letter.docx")
    expect(page.locator(".document p")).to_have_text("Dear Ali")

    visit("cut.docx")
    expect(page.locator("#preview")).to_contain_text("could not be read. It is damaged or cut short")

    # As an earlier release stored it.
    report = published["report.pdf"]["id"]
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        opaque = '[{"kind": "opaque", "detail": "This is a PDF document, whose content cannot be checked."}]'
        update = "UPDATE sandboxes_artifact SET findings = ? WHERE id = ?"
        assert database.execute(update, [opaque, report.replace("-", "")]).rowcount == 1
    visit("report.pdf")
    expect(page.locator("#more-findings")).to_contain_text("covered or off the page: page 2.")
    follow(page, "Next page")
    expect(page.locator(".document [data-mark=hidden]")).to_have_text("white")
    page.locator(".document img").scroll_into_view_if_needed()
    expect(page.locator(".document img")).to_have_js_property("naturalWidth", 1224)
    says(page, "Page 2")
    assert accessibility_violations(page) + sideways_overflows(page) == []

    preview = f"/artifacts/{report}/preview"
    assert operator.ok("GET", preview)["page_count"] == 2
    assert operator.ok("GET", f"{preview}?as=text")["kind"] == "binary"
    assert refusal(operator.get(f"{preview}/image?page=3")) == (409, "not_an_image")
    assert {owner.get(path).status_code for path in (preview, f"{preview}/image")} == {403}
