"""Opening a preview wakes its session. A forgotten tab neither wakes it nor keeps it awake."""

import pytest
from websockets.exceptions import InvalidStatus

from tests.client import eventually, refusal
from tests.previews.support import CLICK, FETCH, Visitor

RELOADS_ITSELF = {name: value for name, value in CLICK.items() if name != "Sec-Fetch-User"} | {
    "Sec-Fetch-Site": "same-origin"
}


def tab_of(session):
    link = session.ok("POST", "/previews", port=8000, access="link")
    (tab := Visitor(link)).enter(link["url"])
    assert tab.get("/", headers=CLICK).status_code == 200
    return tab


def test_only_opening_a_preview_wakes_its_session(app):
    tab = tab_of(app)
    app.suspend()
    assert refusal(tab.post("/", headers=FETCH)) == (503, "session_asleep")
    assert refusal(tab.get("/", headers={"Accept": "text/x-vite-ping"})) == (503, "session_asleep")
    for headers in (RELOADS_ITSELF, CLICK | {"Sec-Purpose": "prefetch"}):
        assert "The session is asleep" in tab.get("/", headers=headers).text
    with pytest.raises(InvalidStatus, match="503"):
        tab.websocket(origin=tab.origin, subprotocols=["vite-ping"])
    assert app.get()["state"] == "suspended"
    assert tab.get("/", headers=CLICK).json()["path"] == "/"


@pytest.mark.soak
def test_a_wake_is_an_admission_and_a_program_may_ask_for_one(stack, app, owner):
    tab, program = tab_of(app), Visitor(app.ok("POST", "/previews", port=8000), owner)
    app.suspend()
    assert program.get("/").status_code == 200
    app.suspend()
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", quota={"max_running": 1})
    other = owner.session()
    other.ok("PUT", "/hold", seconds=600)
    page = tab.get("/", headers=CLICK)
    assert (page.status_code, "The session is queued" in page.text) == (503, True)
    other.ok("DELETE")
    app.until(state="running")
    assert tab.get("/", headers=CLICK).status_code == 200


@pytest.mark.soak
def test_traffic_keeps_a_session_awake_only_for_a_while_after_opening(app):
    app.ok("PATCH", idle_seconds=2)
    tab = tab_of(app)
    with tab.stream("GET", "/events", headers=FETCH) as stream:
        # Five a second, so these take three times its idle time.
        events = filter(None, stream.iter_lines())
        assert all(next(events) for _ in range(30))
        assert not app.events("session_suspending")
        eventually(lambda: tab.get("/", headers=FETCH).status_code == 503, 90)
    assert app.until(state="suspended")["reason"] == "idle"
