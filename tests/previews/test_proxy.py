"""What passes between a visitor and an app."""

import http.client
import json
import os
from contextlib import ExitStack, closing

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.client import eventually, refusal
from tests.previews.support import CLICK, COOKIE, FETCH, Visitor, path_of, serve_app
from tests.stack import resident_mb


def test_http_streams_and_websockets_reach_the_app_as_if_from_its_localhost(app, owner):
    visitor = Visitor(app.ok("POST", "/previews", port=8000), owner)
    sent = {
        "Origin": visitor.origin,
        "Referer": f"{visitor.origin}/page?a=1",
        "X-Forwarded-Host": "example.com",
        "Authorization": "token of-the-app",
    }
    seen = visitor.post("/a%2Fb//c?x=%20&&y", headers=sent, content=bytes(3_000_000)).json()
    assert (seen["method"], seen["path"], seen["size"]) == ("POST", "/a%2Fb//c?x=%20&&y", 3_000_000)
    assert [seen["headers"].get(name.lower()) for name in ("Host", *sent)] == [
        "localhost:8000",
        "http://localhost:8000",
        "http://localhost:8000/page?a=1",
        None,
        "token of-the-app",
    ]
    for path in ("/healthz", "/static/css/base.css", "/api/v1/sessions", "/mcp", "/login"):
        assert visitor.get(path).json()["path"] == path
        assert refusal(visitor.get(path, headers={"Host": "other.localhost"})) == (404, "not_found")

    # Each piece comes back before the next is sent, so neither direction is buffered.
    with closing(http.client.HTTPConnection("127.0.0.1", visitor.port, timeout=30)) as connection:
        connection.request("POST", "/duplex", headers={**visitor.headers, "Transfer-Encoding": "chunked"})
        upload, response = connection.sock.dup(), connection.getresponse()
        with upload, response:
            for piece in (b"one", b"two"):
                upload.sendall(b"3\r\n%s\r\n" % piece)
                assert response.read(3) == piece
            upload.sendall(b"0\r\n\r\n")
            assert response.read() == b""

    with visitor.websocket(
        "/socket?second", subprotocols=["first", "second"], origin=visitor.origin
    ) as socket:
        assert (socket.subprotocol, socket.response.headers["Set-Cookie"]) == ("second", "a=1")
        assert json.loads(socket.recv(30))["headers"]["origin"] == "http://localhost:8000"
        for message in ("text", "", os.urandom(3_000_000)):
            socket.send(message)
            assert socket.recv(30) == message
        socket.close(4001, "done")
        assert (socket.close_code, socket.close_reason) == (4001, "done")
    for path, status in (("/ws/terminals/1", "418"), ("/socket?unoffered", "502")):
        with pytest.raises(InvalidStatus, match=status):
            visitor.websocket(path)

    nobody = Visitor(app.ok("POST", "/previews", port=8001), owner)
    assert refusal(nobody.get("/")) == (502, "connection_refused")
    page = nobody.get("/", headers=CLICK)
    assert "Nothing is listening" in page.text
    assert page.headers["Content-Security-Policy"].startswith("sandbox")


def test_an_app_gets_no_secret_and_cannot_reach_past_its_own_origin(app, owner):
    preview = app.ok("POST", "/previews", port=8000, access="link")
    visitor, secret = Visitor(preview), preview["url"].partition("=")[2]
    seen = visitor.get(f"/?a=1&stockade_link={secret}&b", headers={"Referer": preview["url"]}).json()
    assert seen["path"] == "/?a=1&b"
    assert visitor.enter(preview["url"]) == f"{visitor.origin}/"
    sent = {
        "Cookie": f"mine=1; {visitor.headers['Cookie']}; also=2",
        "Authorization": f"Bearer {owner.token}",
        "Stockade-Authorization": f"Bearer {owner.token}",
    }
    again = visitor.get("/", headers=sent).json()
    assert again["headers"]["cookie"] == "mine=1; also=2"
    assert "stk_" not in json.dumps([seen, again])

    def answer(*lines, body=""):
        return visitor.post("/say", content="\r\n".join([*lines, "", body]))

    dropped = ["Access-Control-Allow-Origin", "Clear-Site-Data", "NEL", "X-Accel-Redirect", "Alt-Svc"]
    response = answer(
        "HTTP/1.1 302 Found",
        "Location: http://127.0.0.1:8000/next?a",
        f"Set-Cookie: {COOKIE}=forged; Secure; Path=/",
        f"Set-Cookie: ={COOKIE}=forged",
        "Set-Cookie: a=1; dOmain = localhost; Path=/a",
        "Cache-Control: public, max-age=999",
        *(f"{name}: *" for name in dropped),
        "Content-Length: 1",
        "Transfer-Encoding: chunked",
        body="2\r\nab\r\n0\r\n\r\nHTTP/1.1 200 Smuggled\r\n\r\n",
    )
    assert (response.headers["Location"], response.text) == (f"{visitor.origin}/next?a", "ab")
    assert response.headers.get_list("Set-Cookie") == ["a=1; Path=/a"]
    assert response.headers["Cache-Control"] == "private, no-cache"
    assert not [name for name in dropped if name in response.headers]
    for elsewhere in ("http://localhost:80001/", "http://localhost:8000@example.com/", "/relative"):
        assert answer("HTTP/1.1 302 Found", f"Location: {elsewhere}").headers["Location"] == elsewhere

    for lines in (
        ["SSH-2.0"],
        ["HTTP/1.1 101 Unasked", "Upgrade: websocket"],
        ["HTTP/1.1 999 What"],
        ["HTTP/1.1 200 OK", "A: " + "a" * 100_000],
        ["HTTP/1.1 200 OK", *["A: a"] * 201],
        ["HTTP/1.1 100 Continue\r\n"] * 20 + ["HTTP/1.1 200 OK"],
    ):
        assert refusal(answer(*lines)) == (502, "bad_response")
    for framing in ("Content-Length: 99", "Transfer-Encoding: chunked"):
        with pytest.raises(httpx.RemoteProtocolError):
            answer("HTTP/1.1 200 OK", framing, body="2\r\nab\r\n")

    other = "http://other.localhost"
    for method, headers in (
        ("POST", {"Origin": other}),
        ("POST", {"Origin": "null"}),
        ("POST", CLICK),
        ("GET", FETCH | {"Sec-Fetch-Site": "same-site"}),
        ("GET", CLICK | {"Sec-Fetch-Dest": "iframe"}),
    ):
        assert visitor.request(method, "/", headers=headers).status_code == 403
    assert visitor.post("/", headers=FETCH | {"Origin": "null"}).status_code == 200
    with pytest.raises(InvalidStatus, match="403"):
        visitor.websocket(origin=other)
    assert refusal(visitor.get("/sw.js", headers={"Service-Worker": "script"})) == (403, "no_service_workers")
    assert refusal(visitor.get("/%2Estockade/page")) == (404, "not_found")


@pytest.mark.soak
def test_a_links_visitors_leave_the_tenant_its_api_and_web_its_memory(new_stack):
    with new_stack(MAX_OPEN_REQUESTS=16, LOG_LEVEL="debug") as stack, ExitStack() as held:
        owner = stack.member(stack.tenant())
        app = serve_app(owner.session())
        link = app.ok("POST", "/previews", port=8000, access="link")
        visitor, member = Visitor(link), Visitor(app.ok("POST", "/previews", port=8000), owner)
        visitor.enter(link["url"])
        socket, before = held.enter_context(visitor.websocket()), resident_mb(stack.pid("web"))
        statuses = [held.enter_context(visitor.stream("GET", "/flood")).status_code for _ in range(9)]
        assert statuses == [200] * 7 + [429] * 2
        assert member.get("/").status_code == 200
        assert app.sh("echo works") == "works"
        app.until(awake_because=[])
        assert resident_mb(stack.pid("web")) < before + 50

        # Nobody reads those streams, and they must end all the same.
        app.ok("DELETE", f"/previews/{link['id']}")
        socket.recv(30)
        with pytest.raises(ConnectionClosed):
            socket.recv(30)
        another = app.ok("POST", "/previews", port=8000, access="link")
        eventually(lambda: Visitor(another).get(path_of(another["url"])).status_code == 200)
        assert "route=preview" in stack.log
        assert "stk_link" not in stack.log
        assert "Traceback" not in stack.log
