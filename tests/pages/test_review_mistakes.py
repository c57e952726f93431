"""What could make a reviewer decide on something that they did not see, or did not mean."""

import base64
import io
import zipfile

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.client import refusal
from tests.formats.test_images import HIDING, saved
from tests.pages.support import confirm, follow, press, says, state_is
from tests.pages.test_reviews import download, keys, paths_in, publish, visit


@pytest.fixture
def reviewer(operator_page):
    return operator_page


def writing(files):
    return "; ".join(
        f"echo {base64.b64encode(data).decode()} | base64 -d > {name}" for name, data in files.items()
    )


def test_hidden_and_long_images_can_be_read(session, reviewer):
    tall, wide = (saved(Image.new("1", size)) for size in [(600, 9000), (3000, 100)])
    made = publish(session, writing({"blank.png": HIDING["alpha 0"], "tall.png": tall, "wide.png": wide}))
    visit(reviewer, made["blank.png"])
    expect(reviewer.locator("#findings")).to_contain_text("Transparency hides")
    colours = reviewer.get_by_alt_text("The colours alone")
    colours.scroll_into_view_if_needed()
    expect(colours).to_have_js_property("naturalWidth", 200)
    assert Image.open(io.BytesIO(colours.screenshot())).convert("L").getextrema() == (0, 255)

    visit(reviewer, made["tall.png"])
    follow(reviewer, "Next page")
    says(reviewer, "Page 2, and more follows")
    expect(reviewer.locator("#preview img")).to_have_js_property("width", 600)
    visit(reviewer, made["wide.png"])
    expect(reviewer.locator("#preview img")).to_have_js_property("width", 3000)


def test_a_chosen_encoding_applies_to_the_table_the_text_and_the_diff(stack, session, reviewer):
    old = publish(session, writing({"a.csv": "n;name\n1;Rīga\n".encode("cp1257")}))["a.csv"]
    stack.operator.review("approve", old).raise_for_status()
    new = publish(session, writing({"a.csv": "n;name\n2;Rīga\n".encode("cp1257")}))["a.csv"]
    visit(reviewer, new)
    says(reviewer, "a guess")
    reviewer.get_by_label("Encoding").select_option("cp1257")
    press(reviewer, "Read again")
    says(reviewer, "Read as Windows-1257, as you chose.")
    expect(reviewer.locator(".sheet tbody td")).to_have_text(["2", "Rīga"])
    expect(reviewer.locator(".diff :is(.removed, .added) td:last-child")).to_have_text(["1;Rīga", "2;Rīga"])
    follow(reviewer, "Show as text")
    expect(reviewer.locator(".lines")).to_contain_text("2;Rīga")

    preview = f"/artifacts/{new['id']}/preview"
    shown = stack.operator.ok("GET", f"{preview}?encoding=windows-1257")
    assert (shown["encoding"], shown["rows"]) == ("cp1257", [["2", "Rīga"]])
    assert stack.operator.ok("GET", f"{preview}/diff?encoding=cp1257")["lines"][-1]["text"] == "2;Rīga"
    for address in (f"{preview}?encoding=klingon", f"{preview}/diff?encoding=base64"):
        assert refusal(stack.operator.get(address)) == (422, "invalid")


def test_keys_decide_only_on_what_is_on_screen(stack, owner, session, page):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="reviewer")
    publish(session, "for n in $(seq 10 60); do echo $n > $n.txt; done")
    page.goto(f"/tenants/{owner.tenant}/reviews")
    keys(page, "j", "a")
    says(page, "Someone else must approve it")
    keys(page, "j", "r")
    says(page, "Rejected 11.txt.")

    current = page.get_by_role("link", name="12.txt")
    expect(current).to_be_focused()
    page.get_by_role("link", name="60.txt").scroll_into_view_if_needed()
    expect(current).not_to_be_in_viewport()
    keys(page, "r")
    expect(current).to_be_in_viewport()
    keys(page, "j", "r")
    says(page, "Rejected 13.txt.")
    assert paths_in(owner, "rejected") == {"11.txt", "13.txt"}


def test_a_conflict_keeps_the_selection_and_moves_the_keys_to_no_other_file(stack, owner, session, reviewer):
    made = publish(session, "for n in 1 2 3 4 5; do echo $n > $n.txt; done")
    reviewer.goto(f"/tenants/{owner.tenant}/reviews")
    stack.operator.review("reject", made["1.txt"]).raise_for_status()
    keys(reviewer, "j", "a")
    says(reviewer, "1.txt is rejected, not pending")
    keys(reviewer, "r")

    keys(reviewer, *"jxjxjxn", *"fine", "Enter")
    stack.operator.review("reject", made["3.txt"]).raise_for_status()
    keys(reviewer, "a")
    says(reviewer, "3.txt is rejected, not pending")
    expect(reviewer.locator("#selected")).to_have_text("2 selected")
    expect(reviewer.get_by_label("Note")).to_have_value("fine")
    keys(reviewer, "a")
    says(reviewer, "Approved 2 artifacts.")
    assert (paths_in(owner, "approved"), paths_in(owner, "pending")) == ({"2.txt", "4.txt"}, {"5.txt"})


def test_withdrawing_asks_first_and_leaves_the_sessions_zip(stack, session, page, reviewer):
    made = publish(session, "echo 1 > one; echo 2 > two") | publish(session, "echo 3 > three")
    stack.operator.review("approve", *made.values()).raise_for_status()
    visit(reviewer, made["two"])
    press(reviewer, "Withdraw approval")
    says(reviewer, "Withdraw the approval of two?")
    keys(reviewer, "u", "Escape")
    expect(reviewer.get_by_role("dialog")).to_be_hidden()
    state_is(reviewer, "Approved")
    press(reviewer, "Withdraw approval")
    confirm(reviewer, "Withdraw")
    state_is(reviewer, "Withdrawn")

    page.goto(f"{session.path}/publications")
    packed = download(page, "Zip of the session's 2 approved")
    assert zipfile.ZipFile(io.BytesIO(packed)).namelist() == ["one", "three"]
