import stat

from playwright.sync_api import expect

from tests.content.support import zip_entry, zip_of
from tests.pages.conftest import chromium, visitors  # noqa: F401
from tests.pages.support import PASSWORD, confirm, follow, press, says


def choose(page, name, content):
    page.get_by_label("Files or archives").set_input_files(
        {"name": name, "mimeType": "application/zip", "buffer": content}
    )


def test_upload_read_and_delete_in_a_browser(stack, visitors):  # noqa: F811
    page = visitors.signed_in(stack.member(stack.tenant(), password=PASSWORD))
    follow(page, "Uploads")
    says(page, "No uploads yet")

    visitors.expect_status(422)
    choose(page, "bad.zip", zip_of({"../<b>out": b""}))
    expect(page.get_by_label("Unpack")).to_be_checked()
    press(page, "Upload")
    says(page, 'bad.zip was not uploaded. "../<b>out" has ".." in its path.')

    files = {"ledger/<i>&#.html": b"<script>alert(1)</script>", zip_entry("ledger/b", stat.S_IFLNK): b"<b>"}
    choose(page, "ledger.zip", zip_of(files))
    press(page, "Upload")
    says(page, "top folder, ledger, is left out")
    says(page, "b → <b>")
    follow(page, "<i>&#.html")
    expect(page.locator("#text")).to_have_text("<script>alert(1)</script>")
    expect(page.get_by_label("Encoding")).to_have_value("")

    press(page, "Delete ledger.zip")
    confirm(page, "Delete")
    says(page, "Deleted ledger.zip.")
    says(page, "No uploads yet")
