"""Who may open a preview, and for how long."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from tests.client import Session, refusal
from tests.previews.support import CLICK, FETCH, Visitor, path_of, sign_in


def from_now(**span):
    return (datetime.now(UTC) + timedelta(**span)).isoformat()


@contextmanager
def ends_the_connections_of(visitor):
    with ExitStack() as held:
        socket = held.enter_context(visitor.websocket())
        events = held.enter_context(visitor.stream("GET", "/events")).iter_lines()
        assert socket.recv(30)
        assert next(events).startswith("data: ")
        yield
        with pytest.raises(ConnectionClosed):
            socket.recv(30)
        with pytest.raises(httpx.RemoteProtocolError):
            list(zip(events, range(300), strict=False))


def test_a_members_preview_opens_by_token_or_by_a_ticket_that_ends_with_the_login(stack, app, owner):
    preview, other = (app.ok("POST", "/previews", port=8000) for _ in range(2))
    assert app.ok("GET", "/previews")["items"] == [preview, other]
    colleague, stranger = stack.member(owner.tenant), stack.member(stack.tenant())
    assert refusal(Visitor(preview).get("/")) == (401, "signed_out")
    assert [Visitor(preview, each).get("/").status_code for each in (stranger, colleague)] == [404, 404]
    app.ok("PUT", f"/shares/{colleague.username}", access="control")
    with ends_the_connections_of(Visitor(preview, colleague)):
        app.ok("PUT", f"/shares/{colleague.username}", access="watch")
    assert refusal(Visitor(preview, colleague).get("/")) == (403, "control_required")
    assert refusal(colleague.post(f"{app.path}/previews", json={"port": 1})) == (403, "control_required")

    console, browser, elsewhere = sign_in(owner), Visitor(preview), Visitor(other)
    ticket = browser.ticket_from(console, "/deep?a=%26")
    assert refusal(elsewhere.get(path_of(ticket))) == (401, "ticket_gone")
    as_cookie = {"Cookie": f"__Host-stockade-preview={httpx.URL(ticket).params['ticket']}"}
    assert browser.get("/", headers=as_cookie).status_code == 401
    assert browser.enter(ticket) == f"{browser.origin}/deep?a=%26"
    assert refusal(browser.get(path_of(ticket))) == (401, "ticket_gone")
    assert "cookie" not in browser.get("/", headers=FETCH).json()["headers"]
    lookalike = f"{browser.headers['Cookie']}; \xa0__Host-stockade-preview=forged".encode("latin-1")
    assert browser.get("/", headers={"Cookie": lookalike}).status_code == 200
    assert elsewhere.get("/", headers=browser.own_headers).status_code == 401
    assert browser.get("/.stockade/check?next=@example.com").headers["Location"] == f"{browser.origin}/"
    assert refusal(elsewhere.get("/.stockade/check")) == (403, "cookie_refused")

    late = elsewhere.ticket_from(console)
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        query = "UPDATE sandboxes_previewlogin SET ticket_expires_at = '2020-01-01' WHERE preview_id = ?"
        database.execute(query, [other["id"].replace("-", "")])
    assert refusal(elsewhere.get(path_of(late))) == (401, "ticket_gone")

    with ends_the_connections_of(browser):
        token = next(value for name, value in console.cookies.items() if "csrf" in name)
        assert console.post("/logout", headers={"X-CSRFToken": token}).status_code == 302
    assert refusal(browser.get("/", headers=FETCH)) == (401, "signed_out")

    with ends_the_connections_of(Visitor(preview, owner)):
        stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    assert refusal(app.request("POST", "/previews", json={"port": 8000})) == (403, "review_required")
    assert app.ok("GET", "/previews")["items"] == []
    assert Visitor(other, owner).get("/").status_code == 404


def test_a_link_ends_with_its_time_its_revocation_or_its_makers_access(stack, app, owner):
    def link(session=app, **fields):
        made = session.ok("POST", "/previews", port=8000, access="link", **fields)
        (visitor := Visitor(made)).enter(made["url"])
        return made, visitor

    made, visitor = link()
    assert from_now(hours=23) < made["expires_at"] < from_now(hours=25)
    assert app.ok("GET", "/previews")["items"] == [made | {"url": None}]
    for path in ("/", path_of(made["url"]) + "0"):
        assert refusal(Visitor(made).get(path)) == (401, "link_required")
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database:
        for table in ("preview", "event"):
            assert "stk_link" not in str(database.execute(f"SELECT * FROM sandboxes_{table}").fetchall())
    with ends_the_connections_of(visitor):
        app.ok("DELETE", f"/previews/{made['id']}")
    assert refusal(visitor.get(path_of(made["url"]))) == (404, "not_found")
    trail = [event["kind"] for event in app.events() if event["detail"].get("preview") == made["id"]]
    assert set(trail) == {"preview_created", "preview_opened", "preview_revoked"}

    colleague = stack.member(owner.tenant)
    app.ok("PUT", f"/shares/{colleague.username}", access="control")
    (_, kept), (_, visitor) = link(), link(Session(colleague, app.id))
    with ends_the_connections_of(visitor):
        app.ok("DELETE", f"/shares/{colleague.username}")
    app.ok("PUT", f"/shares/{colleague.username}", access="control")
    assert (visitor.get("/").status_code, kept.get("/").status_code) == (404, 200)

    made, visitor = link()
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        query = "UPDATE sandboxes_preview SET expires_at = '2020-01-01' WHERE id = ?"
        database.execute(query, [made["id"].replace("-", "")])
    assert refusal(visitor.get("/")) == (410, "preview_expired")
    assert "This preview has expired" in visitor.get("/", headers=CLICK).text
    for wrong in (from_now(days=31), from_now(days=-1)):
        body = {"port": 8000, "access": "link", "expires_at": wrong}
        assert app.request("POST", "/previews", json=body).json()["field"] == "expires_at"

    stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
    assert kept.get("/").status_code == 404


@pytest.mark.soak
def test_expiry_closes_connections_and_a_copy_has_no_previews(app):
    made = app.ok("POST", "/previews", port=8000, access="link", expires_at=from_now(seconds=8))
    (visitor := Visitor(made)).enter(made["url"])
    with ends_the_connections_of(visitor):
        assert len(app.ok("GET", "/previews")["items"]) == 1
    assert app.ok("GET", "/previews")["items"] == []

    for _ in range(100):
        app.ok("POST", "/previews", port=8000)
    assert refusal(app.request("POST", "/previews", json={"port": 1})) == (429, "too_many_previews")
    (copy,) = app.ok("POST", "/forks")["items"]
    assert Session(app.client, copy["id"]).ok("GET", "/previews")["items"] == []
