"""Who may do what to a session, and what happens to it and to open streams when that changes."""

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.client import Session, refusal


@pytest.fixture
def teammate(stack, owner):
    return stack.member(owner.tenant)


def share(session, client, access):
    session.ok("PUT", f"/shares/{client.username}", access=access)
    return Session(client, session.id)


def test_each_level_of_access(stack, owner, session):
    def statuses(client):
        theirs = Session(client, session.id)
        return [
            theirs.request("GET", "/commands").status_code,
            theirs.request("POST", "/commands", json={"command": "true"}).status_code,
            theirs.request("GET", "/directory").status_code,
            theirs.request("PATCH", json={"name": "mine"}).status_code,
        ]

    teammate, manager = stack.member(owner.tenant), stack.member(owner.tenant, "manager")
    assert statuses(owner) == statuses(manager) == statuses(stack.operator) == [200, 201, 200, 200]
    assert statuses(teammate) == statuses(stack.member(owner.tenant, "reviewer")) == [404] * 4
    assert teammate.ok("GET", "/sessions")["items"] == teammate.ok("GET", "/events")["items"] == []
    share(session, teammate, "watch")
    assert statuses(teammate) == [200, 403, 403, 403]
    share(session, teammate, "control")
    assert statuses(teammate) == [200, 201, 200, 403]
    assert session.events("command_started")[-1]["actor"] == teammate.username


def test_a_watcher_sees_the_terminal_but_cannot_type_resize_or_wake(session, teammate):
    terminal = session.terminal()
    share(session, teammate, "watch")
    with terminal.viewer(teammate) as watcher, terminal.viewer() as typist:
        watcher.hears(can_type=False)
        watcher.socket.send(b"touch by-watcher\r")
        watcher.tell(type="resize", cols=50, rows=10)
        typist.socket.send(b"stty size; ls; echo done $((6 * 7))\r")
        watcher.read_until(b"done 42")
        assert "24 80\ndone 42" in terminal.text()
        session.suspend()
        watcher.socket.send(b"x")
        watcher.tell(type="nonsense")
        watcher.hears(type="error")
        assert session.get()["state"] == "suspended"


@pytest.mark.parametrize("lost", ["share", "token", "membership"])
def test_losing_access_closes_open_streams(stack, session, teammate, lost):
    theirs = share(session, teammate, "control")
    terminal, command = session.terminal(), session.start("echo began; sleep 600")
    route = {
        "share": f"{session.path}/shares/{teammate.username}",
        "token": f"/tenants/{teammate.tenant}/tokens/{teammate.token_id}",
        "membership": f"/tenants/{teammate.tenant}/members/{teammate.username}",
    }[lost]
    with terminal.viewer(teammate) as viewer, theirs.stream(command) as events, terminal.viewer() as owners:
        next(events)
        stack.operator.ok("DELETE", route)
        assert [name for _, name, _ in events] == ["error"]
        with pytest.raises(ConnectionClosed, match=r"440[34]"):
            viewer.read_until(lambda: False)
        owners.socket.send(b"echo still $((6 * 7))\r")
        owners.read_until(b"still 42")
    with pytest.raises(InvalidStatus, match=r"40[14]"):
        teammate.websocket(f"/ws/terminals/{terminal.id}")


@pytest.mark.parametrize("code", ["tenant_inactive", "owner_inactive", "owner_removed"])
def test_every_resume_is_a_new_admission(stack, owner, session, code):
    operator, members = stack.operator, f"/tenants/{owner.tenant}/members"
    route = f"/tenants/{owner.tenant}" if code == "tenant_inactive" else f"/users/{owner.username}"
    session.sh("x=kept", shell="s")
    if code == "owner_removed":
        operator.ok("DELETE", f"{members}/{owner.username}")
    else:
        operator.ok("PATCH", route, active=False)
    session = Session(operator, session.id)
    session.until(state="suspended", reason="revoked", kept="snapshot")
    assert refusal(session.request("POST", "/resume")) == (403, code)
    assert refusal(session.request("POST", "/commands", json={"command": "true"})) == (403, code)
    assert (stack.host_traces(session.id), session.get()["generation"]) == ([], 1)
    assert session.events("resume_refused")[0]["detail"]["code"] == code

    if code == "owner_removed":
        operator.ok("POST", members, username=owner.username, role="member")
    else:
        operator.ok("PATCH", route, active=True)
    assert session.sh("echo $x", shell="s") == "kept"
