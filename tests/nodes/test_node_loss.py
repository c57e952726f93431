"""What becomes of sessions, jobs and pages when their node is lost, and when it returns."""

import pytest

import stockade
from tests.client import eventually, refusal
from tests.conftest import SHARED_SETTINGS
from tests.nodes.fleet import Fleet
from tests.nodes.operating import assert_usable, only_on
from tests.pages.conftest import chromium, visitors  # noqa: F401
from tests.pages.support import PASSWORD, confirm, operator_login, press, says, state_is

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

TICK = "(while :; do date +%s.%N >> ticks; sync ticks; sleep 0.05; done &>/dev/null &)"


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    """Running sessions are not stored meanwhile, so each goes back to its last suspension."""
    settings = SHARED_SETTINGS | {"LEASE_SECONDS": 10, "STORE_SECONDS": 3600}
    with Fleet(postgres, redis, object_store, **settings) as running:
        yield running


@pytest.fixture
def owner(stack):
    return stack.member(stack.tenant(), password=PASSWORD)


def stored_then_changed(owner):
    session = owner.session()
    session.sh("echo old > file; x=old", shell="s")
    session.suspend()
    # The first waits for its image to be stored too.
    session.until(300, in_bucket=True)
    session.sh("echo new > file; sync; x=new", shell="s")
    return session


def has_data(machine, session):
    return any(
        path.name.endswith((".img", ".done"))
        for path in machine.layout.node.glob(f"*/{session.id.replace('-', '')}/**/*")
    )


def test_a_node_is_cut_off_and_returns(stack, owner):
    doomed_owner, a = stack.member(stack.tenant()), stack.nodes["a"]
    with only_on(stack, "a"):
        patient, recovered, erased = (stored_then_changed(owner) for _ in range(3))
        safe, doomed = owner.session(), doomed_owner.session()
        job = owner.ok("POST", "/jobs", steps=[{"command": "sleep 600"}], wait_seconds=0)
        eventually(lambda: owner.ok("GET", f"/jobs/{job['id']}")["steps"][0]["state"] == "running", 60)
    doomed.sh("touch file")
    safe.sh("x=safe", shell="s")
    safe.suspend()
    safe.until(in_bucket=True)
    recovered.sh(TICK)
    command, terminal = recovered.start("sleep 600"), recovered.terminal()
    assert refusal(recovered.request("POST", "/recover")) == (409, "node_not_lost")
    assert refusal(stack.operator.delete("/nodes/a?force=true")) == (409, "node_not_lost")
    assert all(has_data(a, each) for each in (recovered, erased, doomed))

    with a.partitioned():
        stack.until_node("a", "lost")
        loss = recovered.get()["node_lost"]
        assert loss["stored_age_seconds"] >= 10
        assert (loss["may_return"], loss["keeps_memory"]) == (True, False)
        for response in (
            recovered.request("POST", "/commands", json={"command": "true"}),
            recovered.request("GET", "/files?path=file"),
            recovered.request("GET", f"/commands/{command['id']}?wait_seconds=5"),
            recovered.request("POST", "/resume"),
            recovered.request("POST", "/suspend"),
            recovered.request("POST", "/checkpoints"),
        ):
            assert refusal(response) == (503, "node_lost"), response.url
            assert f"{recovered.path}/recover" in response.json()["detail"], response.url
        assert refusal(doomed.request("POST", "/recover")) == (409, "nothing_stored")
        assert refusal(safe.request("POST", "/recover")) == (409, "nothing_lost")
        assert (safe.sh("echo $x", shell="s"), safe.get()["node"]) == ("safe", "b")
        eventually(lambda: owner.ok("GET", f"/jobs/{job['id']}")["reason"] == "node_lost")
        assert owner.ok("DELETE", f"/jobs/{job['id']}")["state"] == "cancelled"

        other = stack.member(owner.tenant)
        recovered.ok("PUT", f"/shares/{other.username}", access="control")
        assert other.post(f"{recovered.path}/recover").status_code == 403
        with stockade.Client(owner.url, owner.token) as client:
            info = client.session(recovered.id).recover()
        assert (info.state, info.kept, info.node_lost, info.in_bucket) == ("suspended", "files", None, True)
        assert recovered.ok("POST", "/recover")["generation"] == info.generation
        (event,) = recovered.events("session_recovered")
        assert event["detail"]["age_seconds"] >= loss["stored_age_seconds"]
        first = recovered.run("cat file; echo ${x:-none}; date +%s.%N", shell="s")
        *seen, recovered_at = first["stdout"].split()
        assert (seen, "recovered" in [notice["kind"] for notice in first["notices"]]) == (
            ["old", "none"],
            True,
        )
        assert recovered.run("true")["notices"] == []
        assert (recovered.wait(command)["state"], terminal.get()["state"]) == ("lost", "lost")

        erased.ok("POST", "/recover")
        assert [each.ok("DELETE")["state"] for each in (erased, doomed)] == ["ended", "ended"]
        stack.operator.ok("DELETE", f"/tenants/{doomed_owner.tenant}")
        assert refusal(stack.operator.delete("/nodes/a")) == (409, "node_not_empty")

    stack.until_node("a", "ready")
    assert patient.sh("cat file; echo $x", shell="s") == "new\nnew"
    eventually(lambda: patient.events("session_node_returned"))
    assert len(patient.events("session_node_lost")) == 1
    (newer,) = eventually(lambda: recovered.ok("GET", "/checkpoints")["items"])
    assert (newer["kind"], newer["memory"]) == ("before_recovery", False)
    eventually(lambda: not any(has_data(a, each) for each in (recovered, erased, doomed)))
    assert stack.host_traces(erased.id) + stack.host_traces(doomed.id) == []
    assert stack.operator.ok("GET", "/orphans")["items"] == []
    assert recovered.sh("cat file") == "old"
    recovered.ok("POST", "/rollback", checkpoint=newer["id"])
    text, last_tick = recovered.sh("cat file; tail -1 ticks").split()
    assert (text, float(last_tick) < float(recovered_at)) == ("new", True)


def test_a_session_is_recovered_and_stays_with_its_node_until_that_restarts(stack, owner):
    a = stack.nodes["a"]
    with only_on(stack, "a"):
        session, starting = stored_then_changed(owner), owner.session()
    starting.sh("x=kept", shell="s")
    starting.suspend()
    starting.until(in_bucket=True)
    a.to_bucket.passing.clear()
    session.suspend()
    a.kill()
    a.to_bucket.passing.set()
    stack.until_node("a", "lost")
    assert session.get()["node_lost"]
    assert refusal(session.request("POST", "/resume")) == (503, "node_lost")
    session.ok("POST", "/recover")
    a.start()
    (newer,) = eventually(lambda: session.ok("GET", "/checkpoints")["items"], 60)
    with only_on(stack, "a"):
        assert session.sh("cat file") == "old"
        assert owner.session(checkpoint=newer["id"]).sh("cat file; echo $x", shell="s") == "new\nnew"
    assert starting.sh("echo $x", shell="s") == "kept"


def test_a_wake_that_has_yet_to_fetch_goes_elsewhere(stack, owner):
    a = stack.nodes["a"]
    with only_on(stack, "b"):
        session = owner.session()
    session.sh("x=kept", shell="s")
    stack.operator.ok("POST", "/nodes/b/cordon")
    a.to_bucket.passing.clear()
    stack.operator.ok("POST", "/nodes/b/drain")
    session.until(state="resuming", node="a")
    a.kill()
    a.to_bucket.passing.set()
    stack.operator.ok("POST", "/nodes/b/uncordon")
    session.until(90, state="running", node="b")
    assert session.sh("echo $x", shell="s") == "kept"
    a.start()
    stack.until_node("a", "ready")


def test_the_pages_remove_a_lost_node_and_recover_its_session(stack, owner, visitors):  # noqa: F811
    with only_on(stack, "a"):
        session, unstored = stored_then_changed(owner), owner.session()
    stack.nodes["a"].destroy()
    stack.until_node("a", "lost")
    page, admin = visitors.signed_in(owner), visitors.new(stack.url)
    page.goto(session.path)
    state_is(page, "Node lost")
    says(page, "Its files were last stored")
    assert_usable(page)
    admin.context.add_cookies(operator_login(stack))
    for path in ("health", "nodes", "nodes/a"):
        admin.goto(f"/admin/{path}")
        says(admin, "Lost")
        assert_usable(admin)
    visitors.expect_status(404)
    press(admin, "Remove")
    confirm(admin, "Remove node")
    says(admin, "Removed a.")
    says(page, "Its node is gone.")
    press(page, "Recover…")
    confirm(page, "Recover session")
    says(page, "Recovered from its last stored state")
    assert session.sh("cat file") == "old"
    assert unstored.ok("DELETE")["state"] == "ended"
