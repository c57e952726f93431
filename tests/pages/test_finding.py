"""Labels, files and uploads can be reached whatever they are called."""

from playwright.sync_api import expect

from tests.content.support import upload
from tests.pages.support import confirm, follow, press, says

LABELS = {"team": "data science", "note": 'O\'Brien said "a=b, c\\"'}


def search(page, query):
    page.get_by_label("Search").fill(query)
    press(page, "Filter")
    return page.locator("td.name > a.strong")


def test_a_label_is_found_by_its_link_and_by_typing_it(owner, page, operator_page):
    owner.session(name="wanted", labels=LABELS)
    owner.session(name="other", labels={"team": "data"})
    for each, address in [(page, "/"), (operator_page, f"/admin/sessions?in={owner.tenant}")]:
        each.goto(address)
        for query in ("team=data science", "team='data science' want", f"note={LABELS['note']}"):
            expect(search(each, query)).to_have_text(["wanted"])
        expect(search(each, "team=data")).to_have_text(["other"])
        for key, value in LABELS.items():
            each.goto(address)
            follow(each, f"{key}={value}")
            expect(each.locator("td.name > a.strong")).to_have_text(["wanted"])


def test_a_file_whose_name_is_not_utf8_is_opened_and_removed(page, session):
    session.sh(r"mkdir $'d\xe9'; cd $'d\xe9'; echo backslash > 'a\xff'; echo byte > $'a\xff'")
    page.goto(f"{session.path}/files")
    follow(page, r"d\xe9/")
    page.locator("#upload").set_input_files({"name": "b c.txt", "mimeType": "text/plain", "buffer": b"b"})
    expect(page.get_by_role("link", name="b c.txt", exact=True)).to_be_visible()
    invalid = page.get_by_role("row").filter(has_text="not UTF-8")
    follow(invalid, r"a\xff")
    expect(page.locator("#text")).to_have_text("byte")
    follow(page, r"d\xe9")
    press(invalid, r"Delete a\xff")
    confirm(page, "Delete")
    says(page, r"Deleted /workspace/d\xe9/a\xff.")
    follow(page, r"a\xff")
    expect(page.locator("#text")).to_have_text("backslash")


def test_a_session_is_started_from_an_upload(owner, page):
    made = upload(owner, b"a,b\n", name="data.csv")
    page.goto(f"/uploads/{made['id']}")
    follow(page, "Start a session on it…")
    press(page, "Create session")
    follow(page, "Files")
    page.goto(f"{page.url}?path=/input")
    says(page, "data.csv")
