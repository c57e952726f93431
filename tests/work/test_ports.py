"""Listing a session's ports, and connections that do not wake it."""

import time
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.client import eventually
from tests.work.listening import ports, serve


def test_ports_are_listed_and_neither_that_nor_a_heartbeat_keeps_it_awake(session):
    assert ports(session) == {}
    serve(session, "'127.0.0.1:3000 ::1:3001 :::3002 127.0.0.2:3003' $'\\e[2J' $(seq 200)")
    serve(session, "0.0.0.0:80", user="root")
    listed = ports(session)
    assert list(listed) == [80, 3000, 3001, 3002]
    assert listed[80] == "python3 echo.py 0.0.0.0:80"
    assert r"127.0.0.2:3003 \x1b[2J 1 2 3" in listed[3001]
    assert len(listed[3001]) < 210

    path = f"/ws/sessions/{session.id}/ports/3000?background=true"
    with session.client.websocket(path) as tab:
        tab.send(b"x" * 200)
        assert tab.recv(30) == b"x" * 200
        assert "network" in session.get()["awake_because"]
        session.ok("PATCH", idle_seconds=2)

        def poll():
            with suppress(ConnectionClosed):
                tab.send(b"ping")
            ports(session)
            return session.get()["state"] == "suspended"

        eventually(poll)
    assert ports(session) == {}
    with pytest.raises(InvalidStatus, match="409"):
        session.client.websocket(path)
    session.until(state="suspended", reason="idle", generation=1)


@pytest.mark.soak
def test_listing_ports_does_not_hide_a_busy_process(session):
    session.sh("while :; do :; done &")
    session.ok("PATCH", idle_seconds=2)
    until = time.monotonic() + 8
    while time.monotonic() < until:
        ports(session)
    assert session.events("session_suspended") == []


@pytest.mark.soak
def test_at_most_a_hundred_are_listed(session):
    serve(session, '"$(seq -f 127.0.0.1:%g 3000 3150)"')
    assert list(ports(session)) == list(range(3000, 3100))
