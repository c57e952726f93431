"""Double clicks, Back and reload, and a second sign-in tab."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
from playwright.sync_api import expect

from tests.pages.support import PASSWORD, confirm, follow, press, says


@contextmanager
def sent_twice(page):
    """As after a double click: the server gets the next form twice, and the browser only the last answer."""
    dropped = []

    def send_first(route):
        request = route.request
        if request.method == "POST" and not dropped:
            headers = request.all_headers()
            dropped.append(
                httpx.post(
                    request.url, content=request.post_data, headers=headers, trust_env=False, timeout=60
                )
            )
        route.continue_()

    page.route("**", send_first)
    yield
    page.unroute("**")
    assert dropped[0].status_code in (200, 302)


def csrf_of(page):
    return {"csrfmiddlewaretoken": page.locator("[name=csrfmiddlewaretoken]").first.input_value()}


def test_a_token_is_issued_shown_and_revoked_once(stack, owner, page):
    follow(page, "Tokens")
    page.get_by_label("Purpose").fill("laptop")
    with sent_twice(page):
        press(page, "Issue token")
        secret = page.locator("#new-token").inner_text()
    with closing(sqlite3.connect(f"file:{stack.layout.database}?mode=ro", uri=True)) as database:
        kept = database.execute("SELECT sealed_response FROM sandboxes_formsubmission").fetchall()
    assert kept
    assert secret not in str(kept)
    page.reload()
    expect(page.get_by_role("row", name="laptop")).to_have_count(1)
    assert secret not in page.content()
    with sent_twice(page):
        press(page.get_by_role("row", name="laptop"), "Revoke")
        confirm(page, "Revoke")
        expect(page.locator(".notice:visible")).to_have_text(["Revoked the token."])


def test_requests_at_the_same_moment_get_one_token(owner, page):
    follow(page, "Tokens")
    form = csrf_of(page) | {"name": "laptop", "username": owner.username, "days": 7}
    options = {"cookies": {each["name"]: each["value"] for each in page.context.cookies()}, "timeout": 60}
    url = page.url
    with ThreadPoolExecutor() as pool:
        pages = pool.map(lambda _: httpx.post(url, data=form, trust_env=False, **options).text, range(4))
    assert len({re.search(r"stk_\w+", text)[0] for text in pages}) == 1


def test_making_a_tenant_inviting_joining_and_changing_a_password(stack, visitors, operator_page):
    page, name = operator_page, f"twice-{stack.tenant()}"
    page.goto("/admin/tenants")
    page.get_by_label("Slug").fill(name)
    page.get_by_label("Join it as a manager").uncheck()
    with sent_twice(page):
        press(page, "Create tenant")
        says(page, f"Created {name}.")
    with sent_twice(page):
        press(page, "Create invitation")
        link = page.locator("#new-link").inner_text()
    follow(page, "Tokens")
    page.go_back()
    expect(page.get_by_role("row", name="Anyone with the link")).to_have_count(1)
    expect(page.locator("#new-link")).to_have_count(0)

    theirs = visitors.new(stack.url)
    theirs.goto(link)
    theirs.get_by_label("User name").fill(name)
    for label in ("New password", "Repeat the password"):
        theirs.get_by_label(label).fill(PASSWORD)
    with sent_twice(theirs):
        press(theirs, "Create account and join")
        says(theirs, f"You have joined {name} as a member.")
    theirs.go_back()
    expect(theirs.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()

    theirs.goto("/account")
    theirs.get_by_label("Current password").fill(PASSWORD)
    for label in ("New password", "Repeat the password"):
        theirs.get_by_label(label).fill(f"{PASSWORD}, changed")
    with sent_twice(theirs):
        theirs.keyboard.press("Enter")
        says(theirs, "Your password is set.")


def test_approving(stack, owner, session, operator_page):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    session.sh("cd /output; echo 1 > a.txt; echo 2 > b.txt")
    first = session.publish()["artifacts"][0]
    page = operator_page
    page.goto(f"/artifacts/{first['id']}")
    approve = page.locator("button[value=approve]")
    with sent_twice(page):
        approve.click()
        says(page, f"Approved {first['path']}.")
    # When the next file's page comes quickly, the second click lands on its button.
    page.wait_for_load_state()
    expect(approve).to_be_enabled()
    assert not approve.evaluate("it => it.dispatchEvent(new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true}))")  # fmt: skip
    assert len(owner.ok("GET", "/artifacts?state=approved")["items"]) == 1


def test_back_and_reload_after_a_refused_form(visitors, owner, operator_page):
    visitors.expect_status(422)
    page = operator_page
    page.goto(f"/tenants/{owner.tenant}/members")
    for go_on in (page.reload, lambda: (follow(page, "Tokens"), page.go_back())):
        page.get_by_label("Name", exact=True).fill("not a name")
        press(page, "Add service member")
        expect(page.locator(".field-error")).to_be_visible()
        go_on()
        expect(page).to_have_url(f"/tenants/{owner.tenant}/members")
        expect(page.get_by_role("heading", name="Members", exact=True)).to_be_visible()


def test_a_second_sign_in_tab(stack, visitors, owner):
    first = visitors.new(stack.url)
    same, other = first.context.new_page(), first.context.new_page()
    for tab, name in ((first, owner.username), (same, owner.username), (other, "someone")):
        tab.goto("/login?next=/account")
        tab.get_by_label("User name").fill(name)
        tab.get_by_label("Password").fill(PASSWORD)
    outdated = csrf_of(same)
    for tab in (first, same):
        press(tab, "Sign in")
        expect(tab).to_have_url("/account")
    press(other, "Sign in")
    says(other, f"Another tab has signed in as {owner.username}.")
    assert first.request.post("/logout", form=outdated).status == 403
    foreign = {"Origin": "https://example.com"}
    assert first.request.post("/login", form=outdated, headers=foreign).status == 403


def test_a_repeat_gives_no_other_browser_the_login(stack, owner):
    with httpx.Client(base_url=stack.url, trust_env=False) as own, httpx.Client(base_url=stack.url, trust_env=False) as other:  # fmt: skip
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', own.get("/login").text)[1]
        form = {"username": owner.username, "password": PASSWORD, "csrfmiddlewaretoken": token}
        other.get("/login")
        for browser, status in ((own, 200), (other, 302)):
            browser.post("/login", data=form)
            assert browser.get("/account").status_code == status
