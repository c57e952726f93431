import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psycopg
import pytest

from tests.capacity.conftest import capacity  # noqa: F401
from tests.capacity.support import held, queued
from tests.client import Session, eventually, refusal
from tests.conftest import SHARED_SETTINGS
from tests.nodes.fleet import Fleet

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    with Fleet(postgres, redis, object_store, **SHARED_SETTINGS | {"SPARES": 1, "MAX_SPARES": 1}) as running:
        yield running


@contextmanager
def cordoned(fleet, *names):
    for name in names:
        fleet.operator.ok("POST", f"/nodes/{name}/cordon")
    try:
        yield
    finally:
        for name in names:
            fleet.operator.ok("POST", f"/nodes/{name}/uncordon")


def query(fleet, statement, *parameters):
    with psycopg.connect(fleet.database_url) as connection:
        return connection.execute(statement, parameters).fetchall()


def metric(fleet, name):
    headers = {"Authorization": f"Bearer {fleet.operator.token}"}
    text = httpx.get(f"{fleet.url}/metrics", headers=headers, trust_env=False, timeout=60).text
    return float(re.search(f"^stockade_{re.escape(name)} (.*)$", text, re.MULTILINE)[1])


def stored_with_memory(owner):
    session = owner.session()
    session.sh("x=42", shell="main")
    session.suspend()
    return session, session.until(60, in_bucket=True)["node"]


def test_each_node_has_a_spare_until_it_is_cordoned(stack, owner):
    def spares():
        return dict(query(stack, "SELECT node_id, id FROM sandboxes_spare WHERE state = 'ready'"))

    before = eventually(lambda: len(found := spares()) == 2 and found, 60)
    with cordoned(stack, "a"):
        assert owner.session().id == str(before["b"])
        eventually(lambda: "a" not in spares())


def test_parallel_creates_fill_each_node_and_overshoot_none(stack, owner, capacity):  # noqa: F811
    assert capacity(max_running=2, cpus=3)["limits"].items() >= {"max_running": 4, "cpus": 6}.items()
    assert refusal(owner.post("/sessions", json={"limits": {"cpus": 4}})) == (422, "never_fits")
    with stack.paused("worker"), ThreadPoolExecutor(8) as threads:
        made = list(threads.map(lambda _: owner.ok("POST", "/sessions", wait_seconds=0), range(8)))
        assert sorted(each["node"] for each in made if each["state"] != "queued") == ["a", "a", "b", "b"]
        assert [stack.node(name)["used"]["max_running"] for name in "ab"] == [2, 2]
        assert (metric(stack, "sessions_awaiting_nodes"), metric(stack, "nodes_wanted")) == (4, 4)
    # The idle ones make way.
    for each in made:
        eventually(lambda each=each: Session(owner, each["id"]).events("session_started"), 90)


def test_a_wake_prefers_its_node_and_leaves_one_that_is_full(stack, owner, capacity):  # noqa: F811
    session, home = stored_with_memory(owner)
    other = "b" if home == "a" else "a"
    with cordoned(stack, other):
        held(owner)
    assert session.ok("POST", "/resume")["node"] == home, stack.log[-2000:]
    session.suspend()
    session.until(60, in_bucket=True)
    capacity(max_running=1)
    assert session.sh("echo $x", shell="main") == "42"
    assert session.get()["node"] == other


def test_a_wake_and_a_new_session_avoid_a_node_that_has_just_gone_silent(stack, owner):
    session, home = stored_with_memory(owner)
    # So that nobody has noticed yet.
    with stack.paused("worker"), stack.nodes[home].partitioned():
        assert session.sh("echo $x", shell="main") == "42"
        assert home not in (session.get()["node"], owner.session().get()["node"])
        report = stack.operator.ok("GET", "/capacity")
        assert (report["node_healthy"], report["node_error"]) == (True, f"These nodes do not answer: {home}.")
    eventually(lambda: metric(stack, f'node_answers{{node="{home}"}}'))


def test_new_sessions_wait_while_every_node_is_cordoned(stack, owner):
    session, _ = stored_with_memory(owner)
    with cordoned(stack, "a", "b"):
        new = queued(owner)
        assert new.get().items() >= {"reason": "no_node", "waiting_for": "node"}.items()
        assert session.sh("echo $x", shell="main") == "42"
    new.until(state="running")


def test_a_snapshot_that_no_node_can_restore_waits_and_holds_up_nothing(stack, owner):
    (kept, _), (freed, _) = stored_with_memory(owner), stored_with_memory(owner)

    def require(session, features):
        query(
            stack,
            """UPDATE sandboxes_storedstate SET origin = origin || jsonb_build_object('cpu_features', %s::text)
            WHERE id = (SELECT stored_id FROM sandboxes_session WHERE id = %s) RETURNING id""",
            features,
            session.id,
        )

    ((recorded,),) = query(
        stack, "SELECT DISTINCT origin ->> 'cpu_features' FROM sandboxes_storedstate WHERE memory"
    )
    assert recorded.split() == stack.node("a")["cpu_features"]
    for session in kept, freed:
        require(session, f"{recorded} avx9000")
        waiting = session.ok("POST", "/resume", wait_seconds=0)
        assert (waiting["state"], waiting["reason"], waiting["waiting_for"]) == (
            "queued",
            "no_node",
            "cpu_features",
        )
        assert "the nearest lacks avx9000." in waiting["reason_detail"]
    owner.session(wait_seconds=30)
    assert metric(stack, "sessions_awaiting_nodes") == 0

    assert freed.suspend(memory=False)["kept"] == "files"
    assert freed.sh("echo [$x]", shell="main") == "[]"
    require(kept, recorded)
    woken = kept.run("echo $x", shell="main")
    assert (woken["stdout"], woken["notices"]) == ("42\n", []), kept.get()["last_resume"]


def test_copies_go_to_their_checkpoint_s_node_until_that_is_full(stack, owner, capacity):  # noqa: F811
    source = held(owner)
    source.sh("x=42", shell="main")
    home = source.get()["node"]
    saved = source.ok("POST", "/checkpoints")["id"]
    # Or idle copies might make way for each other on its node before any other could fetch it.
    stored = "SELECT 1 FROM sandboxes_checkpoint WHERE id = %s AND stored_id IS NOT NULL"
    eventually(lambda: query(stack, stored, saved), 90)
    capacity(max_running=2)
    forked = source.ok("POST", "/forks", count=3, checkpoint=saved, wait_seconds=90)
    copies = [Session(owner, each["id"]) for each in forked["items"]]
    started = [
        eventually(lambda each=each: each.events("session_started") and each.get(), 90) for each in copies
    ]
    assert started[0]["node"] == home
    assert {each["node"] for each in started} == {"a", "b"}
    assert [each.sh("echo $x", shell="main") for each in copies] == ["42"] * 3


def test_a_tenant_s_sessions_on_two_nodes_share_one_storage_quota(stack):
    owner = stack.member(stack.tenant(quota={"storage_mb": 300}))
    sessions = [held(owner), held(owner)]
    assert {each.get()["node"] for each in sessions} == {"a", "b"}
    # Until the worker has told the first node of the second session.
    samples = stack.operator.ok("GET", "/capacity")["worker_seen_at"]
    for _ in range(2):
        samples = eventually(
            lambda seen=samples: (
                (now := stack.operator.ok("GET", "/capacity")["worker_seen_at"]) != seen and now
            )
        )
    fill = "head -c 280M /dev/zero > fill; sync; du -m fill | cut -f1"
    with ThreadPoolExecutor(2) as threads:
        written = list(threads.map(lambda each: int(each.run(fill)["stdout"]), sessions))
    assert min(written) > 50
    assert sum(written) < 360


def test_a_pool_that_is_scaled_to_zero_queues_wakes_and_asks_for_a_node(stack, owner):
    """It is last, since it replaces the nodes."""
    asleep, _ = stored_with_memory(owner)
    for name in "ab":
        stack.operator.ok("POST", f"/nodes/{name}/drain")
        stack.until_node(name, "drained")
        stack.nodes[name].destroy()
    stack.operator.ok("DELETE", "/nodes/a")
    assert metric(stack, "nodes_wanted") == 0
    assert asleep.ok("POST", "/resume", wait_seconds=0)["waiting_for"] == "node"
    assert (metric(stack, "sessions_awaiting_nodes"), metric(stack, "nodes_wanted")) == (1, 1)
    # Only a node knows the catalog.
    assert refusal(owner.post("/sessions")) == (503, "node_unavailable")
    (machine := stack.machine("c")).start()
    stack.add(machine)
    assert asleep.sh("echo $x", shell="main") == "42"
    assert asleep.get()["node"] == owner.session().get()["node"] == "c"
