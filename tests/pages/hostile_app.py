"""What an app tries against its viewer, in Chromium. Both kinds of preview domain run these checks."""

from pathlib import Path
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import expect

from tests.pages.support import confirm, follow, press, says

COOKIE = "__Host-stockade-preview"
FETCH = """([url, options]) =>
    fetch(url, {credentials: "include", ...options}).then((reply) => reply.text(), () => null)"""
OPEN_SOCKET = """(url) => new Promise((done) => {
    window.socket = new WebSocket(url.replace("http", "ws"));
    socket.onopen = () => done(true);
    socket.onerror = () => done(false);
})"""
EMBED = """([tag, src]) => new Promise((done) => {
    const element = Object.assign(document.createElement(tag), {src});
    element.onload = element.onerror = () => done(element.contentDocument?.title ?? null);
    document.body.append(element);
})"""
SUBMIT = """([action, token]) => {
    document.body.innerHTML = `<form method="post"><input name="csrfmiddlewaretoken" value="${token}">`;
    Object.assign(document.forms[0], {action}).submit();
}"""


def serve(session):
    source = Path(__file__).with_name("hostile_server.py").read_bytes()
    session.request("PUT", "/files?path=app.py", content=source).raise_for_status()
    session.sh("read < <(python3 app.py 2>/dev/null)")


def origin_of(page):
    return page.evaluate("origin")


class Visit:
    """`console` is signed in as the session's owner, who opens the apps on both of its ports."""

    def __init__(self, console, outsider, session):
        self.console, self.outsider, self.session = console, outsider, session
        self.home = origin_of(console) + session.path
        serve(session)
        console.goto(self.home + "/apps")
        self.app, self.other = self.open(8001), self.open(8002)

    def open(self, port):
        with self.console.context.expect_page() as opened:
            follow(self.console, f"Open port {port}")
        expect(opened.value).to_have_title(f"App {port}")
        return opened.value

    def seen(self, port):
        return self.session.sh(f"cat /tmp/seen-{port}")

    def _cookies(self, page):
        host = urlsplit(page.url).hostname
        return {
            cookie["name"]: cookie["value"]
            for cookie in page.context.cookies()
            if f".{host}".endswith(cookie["domain"] if cookie["domain"][0] == "." else f".{cookie['domain']}")
        }

    def check_all(self):
        self.it_sees_no_cookie_or_token_of_ours()
        self.it_cannot_read_another_preview()
        self.it_cannot_replace_our_cookie()
        self.it_cannot_call_the_console()
        self.revoking_a_link_closes_its_socket()

    def it_sees_no_cookie_or_token_of_ours(self):
        app = self.app
        secrets = [cookie["value"] for cookie in app.context.cookies()]
        assert (bool(self._cookies(self.console)), list(self._cookies(app))) == (True, [COOKIE])
        app.evaluate("document.cookie = 'own=kept'")
        assert app.evaluate(OPEN_SOCKET, origin_of(app))
        # No route of the console answers on a preview's host.
        for path in ("/api/v1/me", self.session.path, "/login"):
            assert app.evaluate(FETCH, [path, {}]) == "<title>App 8001</title>"
        assert app.evaluate("[opener, document.cookie, location.search]") == [None, "own=kept", ""]
        known = self.seen(8001) + app.evaluate("document.referrer + JSON.stringify(performance.getEntries())")
        assert "own=kept" in known
        assert [secret for secret in (*secrets, "stk_", "ticket") if secret in known] == []

    def it_cannot_read_another_preview(self):
        app, target = self.app, f"{origin_of(self.other)}/private"
        assert app.evaluate(FETCH, [target, {}]) is None
        app.evaluate(FETCH, [target, {"method": "POST", "mode": "no-cors"}])
        assert not app.evaluate(OPEN_SOCKET, target)
        app.evaluate(EMBED, ["script", target])
        assert app.evaluate(EMBED, ["iframe", origin_of(self.other)]) is None
        assert "/private" not in self.seen(8002)
        assert self.other.evaluate(FETCH, [target, {}]) == "<title>App 8002</title>"

    def it_cannot_replace_our_cookie(self):
        app, ours = self.app, [self._cookies(page)[COOKIE] for page in (self.app, self.other)]
        parent = urlsplit(app.url).hostname.partition(".")[2]
        # A cookie with no name is sent as its value alone.
        planted = [
            f"{name}=planted; Secure; Path=/{domain}"
            for name in (COOKIE, f"={COOKIE}", COOKIE.lower())
            for domain in ("", f"; Domain={parent}")
        ]
        app.evaluate("(cookies) => cookies.forEach((cookie) => (document.cookie = cookie))", planted)
        headers = [("Set-Cookie", cookie) for cookie in (*planted, f"wide=1; Domain={parent}")]
        app.evaluate(FETCH, [f"/?{urlencode(headers)}", {}])
        assert (self._cookies(app)[COOKIE], self._cookies(app)["wide"]) == (ours[0], "1")
        assert self._cookies(self.other) == {COOKIE: ours[1]}
        assert self.other.evaluate(FETCH, ["/", {}]) == "<title>App 8002</title>"

    def it_cannot_call_the_console(self):
        """Even with the viewer's CSRF token, which it has no way to get."""
        app, before = self.app, self.session.events()
        token = self.console.locator("[name=csrfmiddlewaretoken]").first.input_value()
        socket = self.home.replace("/sessions/", "/ws/sessions/") + "/ports/8002"
        assert app.evaluate(FETCH, [self.home, {}]) is None
        assert app.evaluate(EMBED, ["iframe", self.home]) is None
        assert not app.evaluate(OPEN_SOCKET, socket)
        with app.expect_navigation() as answer:
            app.evaluate(SUBMIT, [f"{self.home}/suspend", token])
        assert answer.value.status == 403
        with self.other.expect_navigation():
            self.other.evaluate("(url) => { location = url }", f"{self.home}/apps/22")
        assert self.other.url == f"{self.home}/apps"
        assert self.session.events() == before
        assert self.console.evaluate(OPEN_SOCKET, socket)

    def revoking_a_link_closes_its_socket(self):
        console, outsider = self.console, self.outsider
        console.bring_to_front()
        press(console, "Make link")
        link = console.locator("#new-link").inner_text()
        outsider.goto(link)
        expect(outsider).to_have_title("App 8001")
        assert outsider.evaluate(OPEN_SOCKET, origin_of(outsider))
        assert "stk_" not in outsider.url + self.seen(8001)
        press(console, "Revoke")
        confirm(console, "Revoke")
        says(console, "Revoked the link.")
        outsider.evaluate(
            "socket.readyState === socket.CLOSED || new Promise((done) => (socket.onclose = done))"
        )
        assert outsider.goto(link).status in (403, 404)
