"""Each kind of revocation, on a session that is running and on one that is suspended."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from websockets.exceptions import ConnectionClosed

from tests.client import Session, eventually, refusal
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import Server

KINDS = ["credential", "rule", "member", "grant", "user", "tenant", "image", "runtime build"]
REFUSALS = {
    "member": "owner_removed",
    "user": "owner_inactive",
    "tenant": "tenant_inactive",
    "image": "image_revoked",
    "runtime build": "runtime_revoked",
}


@contextmanager
def revoked(kind, stack, session, api):
    owner, now = session.client, session.get()
    method, route, body = {
        "credential": ("DELETE", f"/credentials/key?tenant={owner.tenant}", {}),
        "grant": ("PATCH", session.path, {"credentials": []}),
        "rule": ("DELETE", f"/egress-rules/{api.rule['id']}", {}),
        "member": ("DELETE", f"/tenants/{owner.tenant}/members/{owner.username}", {}),
        "user": ("PATCH", f"/users/{owner.username}", {"active": False}),
        "tenant": ("PATCH", f"/tenants/{owner.tenant}", {"active": False}),
        "image": ("PATCH", f"/images/{now['image_digest']}", {"revoked": True}),
        "runtime build": ("PATCH", f"/runtime-builds/{now['runtime_build']}", {"revoked": True}),
    }[kind]
    stack.operator.ok(method, route, **body)
    try:
        yield Session(stack.operator, session.id)
    finally:
        if "revoked" in body:
            stack.operator.ok(method, route, revoked=False)


def start_loop(session, api):
    session.sh(f"while :; do {CURL} {api.url}; echo >> turns; sleep 0.05; done >/dev/null 2>&1 &")
    eventually(lambda: BEARER in api.authorizations())


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_running_session(stack, api, holder, kind):
    download = holder.start(f"{CURL} -N {api.url}/drip")
    eventually(lambda: holder.ok("GET", f"/commands/{download['id']}")["stdout"])
    start_loop(holder, api)
    with revoked(kind, stack, holder, api) as session:
        # The drip lasts for a minute, and a lease for half of that.
        assert api.hung_up.wait(10)
        time.sleep(1)
        since = len(api.seen)
        if kind in REFUSALS:
            session.until(state="suspended", reason="revoked")
        else:
            assert session.wait(download)["exit_code"] != 0
            session.sh(f"{CURL} {api.url} || true")
        assert BEARER not in api.authorizations(since)


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_suspended_session(stack, api, holder, kind):
    start_loop(holder, api)
    holder.suspend()
    with revoked(kind, stack, holder, api) as session:
        since = len(api.seen)
        if kind in REFUSALS:
            assert refusal(session.request("POST", "/resume")) == (403, REFUSALS[kind])
            assert (stack.host_traces(session.id), session.get()["kept"]) == ([], "snapshot")
        else:
            session.sh("n=$(wc -l < turns); until (($(wc -l < turns) > n + 3)); do sleep 0.1; done")
            lost = [] if kind == "rule" else ["key"]
            assert session.get()["last_resume"].items() >= {"memory": True, "revoked": lost}.items()
            session.suspend()
            assert session.ok("POST", "/resume")["last_resume"]["revoked"] == []
        assert BEARER not in api.authorizations(since)


@pytest.mark.parametrize(("lost", "status"), [("token", 401), ("share", 404)])
def test_a_lost_token_or_share_cannot_wake_a_session_by_an_open_tab(stack, owner, holder, lost, status):
    teammate, terminal = stack.member(owner.tenant), holder.terminal()
    holder.ok("PUT", f"/shares/{teammate.username}", access="control")
    holder.suspend()
    routes = {
        "token": f"/tenants/{owner.tenant}/tokens/{teammate.token_id}",
        "share": f"{holder.path}/shares/{teammate.username}",
    }
    with terminal.viewer(teammate) as tab:
        stack.operator.ok("DELETE", routes[lost])
        with suppress(ConnectionClosed):
            tab.socket.send(b"touch typed\r")
            tab.read_until(lambda: False)
    assert Session(teammate, holder.id).request("POST", "/resume").status_code == status
    assert holder.get()["generation"] == 1
    # Keys arrive in order, so any that the tab got through have been run by then.
    terminal.type("echo $((6 * 7)) after\r")
    terminal.shows("42 after")
    assert holder.sh("ls") == ""


def test_a_long_poll_gives_nothing_to_a_token_revoked_meanwhile(stack, owner, session):
    command = session.start("until [ -e go ]; do sleep 0.1; done; echo late")
    manager, tokens = stack.member(owner.tenant, "manager"), f"/tenants/{owner.tenant}/tokens"

    def was_accepted():
        listed = stack.operator.ok("GET", tokens)["items"]
        return any(token["id"] == manager.token_id and token["last_used_at"] for token in listed)

    assert not was_accepted()
    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(manager.get, f"{session.path}/commands/{command['id']}?wait_seconds=100")
        # Revoked any sooner, it would be refused at the door, and the test could not fail.
        eventually(was_accepted)
        stack.operator.ok("DELETE", f"{tokens}/{manager.token_id}")
        Session(stack.operator, session.id).sh("touch go")
        assert polling.result().status_code == 401


def test_connections_made_during_a_suspension_wait_for_the_wake(api, holder):
    holder.sh(f"while :; do {CURL} -f {api.url} || touch failed; done >/dev/null 2>errors &")
    for _ in range(3):
        since = len(api.seen)
        eventually(lambda since=since: len(api.seen) > since + 1)
        holder.suspend()
        holder.ok("POST", "/resume")
    assert holder.sh("cat errors; ls") == "errors"


def test_without_renewals_a_session_fails_closed_and_web_can_reissue(new_stack):
    with Server() as api, new_stack(LEASE_SECONDS=6) as stack:
        stack.allow("default", api)
        add_credential(stack.operator, api)
        session = stack.operator.session(credentials=["key"])
        session.sh(f"{CURL} {api.url}/drip >/dev/null 2>&1 &")
        start_loop(session, api)
        with stack.paused("worker"):
            assert api.hung_up.wait(30)
            session.until(state="running", frozen=True)
            time.sleep(0.5)
            since = len(api.seen)
            time.sleep(2)
            assert (api.seen[since:], session.get()["frozen"]) == ([], True)
            assert session.sh(f"{CURL} {api.url}") == "ok"
        stack.kill("node")
        since = len(api.seen)
        eventually(lambda: BEARER in api.authorizations(since))
