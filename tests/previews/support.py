import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from websockets.sync.client import connect

from tests.client import TRUSTS_NONE

PASSWORD = "a long enough phrase"
COOKIE = "__Host-stockade-preview"
# What a browser sends for a click on another site, and for a script's call to its own origin.
CLICK = {
    "Accept": "text/html",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Site": "cross-site",
    "Sec-Fetch-User": "?1",
}
FETCH = {"Sec-Fetch-Mode": "cors", "Sec-Fetch-Dest": "empty", "Sec-Fetch-Site": "same-origin"}


def serve_app(session):
    session.request("PUT", "/files?path=app.py", content=Path(__file__).with_name("app.py").read_bytes())
    session.sh(
        "python3 app.py &>/dev/null & until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done"
    )
    return session


def sign_in(client):
    console = httpx.Client(base_url=client.url, trust_env=False, verify=TRUSTS_NONE)
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', console.get("/login").text)[1]
    form = {"username": client.username, "password": PASSWORD, "csrfmiddlewaretoken": token}
    assert console.post("/login", data=form).status_code == 302
    return console


def path_of(url):
    return httpx.URL(url).raw_path.decode()


class Visitor(httpx.Client):
    """Reaches a preview by its Host header, so that no name has to resolve."""

    def __init__(self, preview, client=None):
        parts = urlsplit(preview["url"])
        self.origin, self.port = f"{parts.scheme}://{parts.netloc}", parts.port
        self.own_headers = {"Stockade-Authorization": f"Bearer {client.token}"} if client else {}
        super().__init__(
            base_url=f"http://127.0.0.1:{parts.port}",
            headers={"Host": parts.netloc, **self.own_headers},
            timeout=60,
            trust_env=False,
            verify=TRUSTS_NONE,
        )

    def enter(self, url):
        """Open a ticket or a link as a browser does, up to the app's own page, whose address it returns."""
        response = self.get(path_of(url), headers=CLICK)
        cookie, *attributes = response.headers["Set-Cookie"].split("; ")
        assert cookie.startswith(f"{COOKIE}=")
        assert sorted(attributes) == ["HttpOnly", "Path=/", "SameSite=Lax", "Secure"]
        self.own_headers["Cookie"] = self.headers["Cookie"] = cookie
        return self.get(path_of(response.headers["Location"]), headers=CLICK).headers["Location"]

    def ticket_from(self, console, path="/"):
        return console.get(self.get(path, headers=CLICK).headers["Location"]).headers["Location"]

    def websocket(self, path="/socket", **options):
        return connect(
            self.origin.replace("http", "ws") + path,
            sock=socket.create_connection(("127.0.0.1", self.port)),
            additional_headers=self.own_headers,
            max_size=None,
            **options,
        )
