import re
import shutil
from contextlib import contextmanager

import httpx
from playwright.sync_api import expect, sync_playwright

PASSWORD = "a long enough phrase"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.example.com 127.0.0.1, MAP *.example.net 127.0.0.1",
]


@contextmanager
def headless_chromium():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "These tests need Chromium on PATH. scripts/test installs it."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_ARGUMENTS)
        yield browser
        browser.close()


class Visitors:
    def __init__(self, browser):
        self._browser, self._contexts, self._errors, self._expected_statuses = browser, [], [], []

    def new(self, url):
        """A browser with no cookies."""
        context = self._browser.new_context(base_url=url, viewport=DESKTOP)
        context.on("console", lambda message: message.type == "error" and self._errors.append(message.text))
        context.on("weberror", lambda failure: self._errors.append(str(failure.error)))
        context.on(
            "request", lambda sent: sent.url.startswith(url) or self._errors.append(f"Fetched {sent.url}")
        )
        self._contexts.append(context)
        return context.new_page()

    def signed_in(self, client):
        page = self.new(client.url)
        page.goto("/login")
        page.get_by_label("User name").fill(client.username)
        page.get_by_label("Password").fill(PASSWORD)
        press(page, "Sign in")
        expect(page.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()
        return page

    def expect_status(self, status):
        """Chromium logs every refused request as an error."""
        self._expected_statuses.append(re.compile(f"(status of|response code:) {status}"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        errors = list(self._errors)
        for context in self._contexts:
            context.close()
        assert [
            error for error in errors if not any(ok.search(error) for ok in self._expected_statuses)
        ] == []


def signed_in_person(installation):
    """A new person's name, and the cookies of their login."""
    person = installation.member(installation.tenant(), password=PASSWORD)
    with httpx.Client(base_url=installation.url, trust_env=False) as browser:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get("/login").text)[1]
        form = {"username": person.username, "password": PASSWORD, "csrfmiddlewaretoken": token}
        assert browser.post("/login", data=form).status_code == 302
        cookies = [
            {"name": name, "value": value, "url": installation.url} for name, value in browser.cookies.items()
        ]
    return person.username, cookies


def operator_login(installation):
    with httpx.Client(trust_env=False) as browser:
        browser.get(installation.cli("login-link", "operator"))
        return [
            {"name": name, "value": value, "url": installation.url} for name, value in browser.cookies.items()
        ]


def _click(control):
    """A control is on the page before the script that gives it life."""
    control.wait_for()
    control.page.wait_for_load_state()
    control.click()
    control.page.wait_for_load_state()


def press(scope, name):
    _click(scope.get_by_role("button", name=name, exact=True))


def follow(scope, name):
    _click(scope.get_by_role("link", name=name, exact=True))


def confirm(page, name):
    press(page.get_by_role("dialog"), name)


def says(page, text):
    expect(page.locator("body")).to_contain_text(text, use_inner_text=True)


def state_is(page, state):
    expect(page.locator("#standing .state")).to_have_text(state)


def shows(page, text):
    """Wait for text in the terminal's grid."""
    expect(page.locator(".xterm-rows")).to_contain_text(text)


def enter(page, line):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")


def open_shell(page, session):
    terminal = session.terminal()
    page.goto(session.path)
    shows(page, "/workspace")
    return terminal
