import io
import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.client import Session
from tests.pages.support import confirm, follow, press, says, state_is

REPORT = b"\xef\xbb\xbfTotals for March\r\n\r\nname;sum\r\nZo\xc3\xab;1,50\r\nAli;2,25\r\n"
PNG = r"""python3 - <<'END'
import struct, zlib
def chunk(data): return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
parts = b"IHDR" + struct.pack(">IIBBBBB", 3, 2, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(bytes(8)), b"IEND"
open("chart.png", "wb").write(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)) + b"stowaway")
END"""


@pytest.fixture
def reviewer(operator_page):
    """An operator reviews for every tenant."""
    return operator_page


def publish(session, script, **fields):
    session.sh(f"cd /output; {script}")
    return {artifact["path"]: artifact for artifact in session.publish(**fields)["artifacts"]}


def visit(page, artifact):
    page.goto(f"/artifacts/{artifact['id']}")


def keys(page, *pressed):
    page.wait_for_load_state()
    for key in pressed:
        page.keyboard.press(key)


def paths_in(client, state):
    return {each["path"] for each in client.ok("GET", f"/artifacts?state={state}&limit=500")["items"]}


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name, exact=True).click()
    return started.value.path().read_bytes()


def test_a_report_is_published_seen_as_a_table_approved_and_downloaded(stack, owner, session, page, reviewer):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    session.sh(f"cd /output; ln -s /etc/passwd link; printf {str(REPORT)[1:]} > report.csv")
    asleep = session.suspend()
    page.goto(session.path)
    follow(page, "Publications")
    page.get_by_label("Note for the reviewer").fill("March")
    press(page, "Publish /output")
    expect(page.locator("#skipped")).to_contain_text("It is a symbolic link")
    assert session.get().items() >= {"state": "suspended", "generation": asleep["generation"]}.items()
    publication = page.url
    follow(page, "report.csv")
    says(page, "Only reviewers see a preview")
    assert "Zoë" not in page.content()
    assert {page.request.get(f"{page.url}/{part}").status for part in ("download", "image")} == {403}

    reviewer.goto(f"/?tenant={owner.tenant}")
    follow(reviewer, "Reviews 1 pending")
    follow(reviewer, "report.csv")
    expect(reviewer.locator(".sheet thead th")).to_have_text(["name", "sum"])
    expect(reviewer.locator(".sheet tbody td")).to_have_text(["Zoë", "1,50", "Ali", "2,25"])
    expect(reviewer.locator("#commands")).to_contain_text("ln -s /etc/passwd")
    follow(reviewer, "Show as text")
    expect(reviewer.locator(".lines")).to_contain_text("Ali;2,25")
    press(reviewer, "Approve")
    says(reviewer, "Nothing is waiting for review")

    page.reload()
    assert download(page, "Download") == REPORT
    artifact = page.url
    page.goto(publication)
    packed = zipfile.ZipFile(io.BytesIO(download(page, "Download 1 approved as a zip")))
    assert packed.read("report.csv") == REPORT

    follow(reviewer, "History")
    reviewer.get_by_label("Select report.csv").check()
    reviewer.get_by_label("Note").fill("Wrong month")
    press(reviewer, "Withdraw approval")
    confirm(reviewer, "Withdraw")
    says(reviewer, "Withdrew the approval of report.csv.")
    page.goto(artifact)
    expect(page.locator("#facts")).to_contain_text(re.compile("Withdrawn by.*Wrong month.*Approved by"))
    assert page.request.get(f"{artifact}/download").status == 403


def test_deciding_by_keyboard_and_in_bulk(owner, session, reviewer):
    publish(session, "for n in 1 2 3 4 5; do echo $n > $n.txt; done", note="Plain")
    publish(session, "echo a > a.txt; echo '<p>y' > y.html; echo '<p>z' > z.html", note="Flagged")
    reviewer.goto(f"/tenants/{owner.tenant}/reviews")
    expect(reviewer.locator("[data-row] a")).to_have_text(
        ["y.html", "z.html", "a.txt", *(f"{n}.txt" for n in range(1, 6))]
    )
    keys(reviewer, *"jjjjxjxn", *"a draft", "Enter", "r")
    says(reviewer, "Rejected 2 artifacts.")
    rejected = owner.ok("GET", "/artifacts?state=rejected")["items"]
    assert {(each["path"], each["decision_note"]) for each in rejected} == {
        ("1.txt", "a draft"),
        ("2.txt", "a draft"),
    }
    expect(reviewer.get_by_role("link", name="3.txt")).to_be_focused()
    keys(reviewer, "a")
    says(reviewer, "Approved 3.txt.")
    keys(reviewer, "c", "a")
    says(reviewer, "Approved 3 artifacts.")
    assert paths_in(owner, "pending") == {"y.html", "z.html"}

    follow(reviewer, "y.html")
    keys(reviewer, "r")
    expect(reviewer.locator("h1")).to_have_text("z.html")
    keys(reviewer, "a")
    says(reviewer, "Nothing is waiting for review")
    assert paths_in(owner, "approved") == {"3.txt", "4.txt", "5.txt", "a.txt", "z.html"}


def test_a_publication_larger_than_a_form_is_decided_only_as_it_was_shown(stack, owner, session, reviewer):
    made = publish(session, "for n in $(seq 1100); do echo $n > $n.txt; done; echo '<p>' > page.html")
    reviewer.goto(f"/tenants/{owner.tenant}/reviews")
    reviewer.get_by_label("Select all 1,100 without findings").check()
    stack.operator.review("reject", made["999.txt"]).raise_for_status()
    press(reviewer, "Approve")
    says(reviewer, "The publication has changed since it was shown.")
    assert paths_in(owner, "approved") == set()

    reviewer.get_by_label("Select the publication").check()
    expect(reviewer.locator("#selected")).to_have_text("1,100 selected")
    reviewer.get_by_label("Select page.html").uncheck()
    expect(reviewer.locator("#selected")).to_have_text("249 selected")
    reviewer.get_by_label("Select all 1,099 without findings").check()
    press(reviewer, "Approve")
    says(reviewer, "Approved 1,099 artifacts.")
    assert paths_in(owner, "pending") == {"page.html"}


def test_markup_names_and_images_stay_inert(owner, session, reviewer):
    script = "<script>document.title=1</script><img src=x onerror=alert(1)>"
    made = publish(
        session,
        f"echo '{script}' > page.html; echo '<svg onload=\"alert(1)\"/>' > logo.svg; "
        f"printf 'a,b\\n{script},=1+1\\n' > cells.csv; tar cf pack.tar page.html; head -c 5000 /bin/ls > ls; "
        f"echo hi > $'<img src=x>\"\\n\\xe2\\x80\\xaetxt.exe'; {PNG}",
        note=script,
    )
    reviewer.goto(f"/tenants/{owner.tenant}/reviews")
    says(reviewer, '<img src=x>"\\')
    expect(reviewer.locator("main :is(img, svg, script)")).to_have_count(0)
    shown = {
        "page.html": script,
        "cells.csv": script,
        "logo.svg": "<svg onload",
        "pack.tar": "page.html",
        "ls": "7f 45 4c 46",
        '<img src=x>"\n\u202etxt.exe': "hi",
    }
    for path, text in shown.items():
        visit(reviewer, made[path])
        expect(reviewer.locator("#preview")).to_contain_text(text)
        expect(reviewer.locator("main :is(img, svg, script)")).to_have_count(0)
        assert "\u202e" not in reviewer.content()
    assert reviewer.request.get(f"/artifacts/{made['logo.svg']['id']}/image").status == 409

    visit(reviewer, made["ls"])
    expect(reviewer.locator("#findings")).to_contain_text("Executable")
    follow(reviewer, "Next page")
    expect(reviewer.locator("#preview")).to_contain_text("00001000")

    visit(reviewer, made["chart.png"])
    expect(reviewer.locator("#preview img")).to_have_js_property("naturalWidth", 3)
    assert b"stowaway" not in reviewer.request.get(f"{reviewer.url}/image").body()


def test_a_change_is_shown_as_a_diff_and_its_owner_cannot_approve_it(stack, owner, session, page):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="reviewer")
    stack.operator.review("approve", publish(session, "seq 20 > list.txt")["list.txt"]).raise_for_status()
    visit(page, publish(session, "sed -i 's/^12$/<b>twelve/' list.txt")["list.txt"])
    expect(page.locator(".diff .removed td:last-child")).to_have_text(["12"])
    expect(page.locator(".diff .added td:last-child")).to_have_text(["<b>twelve"])
    says(page, "someone else must approve it")
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    follow(page, "the last approved version")
    state_is(page, "Approved")


def test_a_tenants_review_settings_and_a_new_sessions_uploads(owner, page, operator_page):
    operator_page.goto(f"/admin/tenants/{owner.tenant}")
    operator_page.get_by_label("Allow self review").check()
    operator_page.get_by_label("Approve files without findings").check()
    press(operator_page, "Save")
    expect(operator_page.get_by_label("Allow self review")).to_be_checked()

    owner.post("/uploads", params={"name": "data.csv"}, content=b"1,2\n").raise_for_status()
    follow(page, "With options…")
    page.get_by_label("data.csv").check()
    press(page, "Create session")
    state_is(page, "Running")
    made = publish(Session(owner, page.url.rpartition("/")[2]), "cp /input/* .; echo '<p>' > page.html")
    assert made["data.csv"]["state"] == "approved"
    visit(page, made["page.html"])
    press(page, "Approve")
    says(page, "Approved page.html.")
