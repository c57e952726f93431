from playwright.sync_api import expect

from tests.pages.support import PASSWORD, follow, press, says
from tests.pages.test_repeated_forms import sent_twice
from tests.people.test_second_factor import app_code


def add_factor(page):
    """From the page that shows the key. Returns that."""
    key = page.locator("#key").inner_text()
    page.get_by_label("Code", exact=True).fill(app_code(key))
    page.get_by_label("Your password").fill(PASSWORD)
    press(page, "Add second factor")
    says(page, "Save these now")
    return key


def give_password(page, username):
    page.context.clear_cookies()
    page.goto("/account")
    page.get_by_label("User name").fill(username)
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    says(page, "Enter your code")


def test_a_person_adds_a_factor_signs_in_with_it_and_has_it_reset(stack, visitors):
    person = stack.member(stack.tenant(), password=PASSWORD)
    page = visitors.signed_in(person)
    page.goto("/account")
    follow(page, "Add a second factor")
    expect(page.get_by_role("img", name="QR code")).to_be_visible()
    with sent_twice(page):
        key = add_factor(page)
    assert len(page.locator("#recovery-codes").inner_text().split()) == 10

    give_password(page, person.username)
    page.get_by_label("Code", exact=True).fill(app_code(key, 1))
    press(page, "Sign in")
    says(page, "Recovery codes left: 10")
    assert key.replace(" ", "") not in stack.log

    assert "has no second factor now" in stack.cli("reset-factor", person.username)
    page.reload()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
