"""A node without its lease runs nothing, and is lost only then."""

import os
import signal
import time
import uuid
from contextlib import contextmanager

import httpx
import psycopg
import pytest

from tests.client import eventually, refusal
from tests.conftest import SHARED_SETTINGS
from tests.egress.support import BEARER, CURL, add_credential
from tests.nodes.fleet import Fleet
from tests.servers import Server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

LEASE_SECONDS, MARGIN_SECONDS = 10, 5


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    with Fleet(postgres, redis, object_store, LEASE_SECONDS=LEASE_SECONDS, **SHARED_SETTINGS) as running:
        yield running


class Ticker:
    """A session on that node, whose work can be seen from the host."""

    def __init__(self, fleet, name, client=None, command="true", **fields):
        other = "b" if name == "a" else "a"
        fleet.operator.ok("POST", f"/nodes/{other}/cordon")
        self.session = (client or fleet.member(fleet.tenant())).session(**fields)
        fleet.operator.ok("POST", f"/nodes/{other}/uncordon")
        assert self.session.get()["node"] == name
        self.command = self.session.start(f"while :; do {command}; echo >> ticks; sleep 0.05; done")
        volume = fleet.nodes[name].layout.node / "gvisor" / uuid.UUID(self.session.id).hex / "volume"
        self._file = eventually(lambda: next(volume.rglob("ticks"), None))

    def count(self):
        return self._file.stat().st_size

    def until_it_ticks(self):
        before = self.count()
        eventually(lambda: self.count() > before, 60)

    @contextmanager
    def frozen(self):
        before = self.count()
        yield
        time.sleep(1)
        assert self.count() == before

    def goes_on(self):
        self.until_it_ticks()
        assert self.session.sh("echo on") == "on"
        assert self.session.get()["generation"] == 1
        self.session.ok("DELETE")


def node_events(fleet):
    with psycopg.connect(fleet.database_url) as connection:
        kinds = "('node_lost', 'node_returned', 'node_replaced')"
        query = f"SELECT kind, detail->>'node' FROM sandboxes_event WHERE kind IN {kinds} ORDER BY id"
        return connection.execute(query).fetchall()


def test_a_partitioned_node_is_frozen_before_it_is_lost_and_delays_no_other(stack):
    earlier, owner = node_events(stack), stack.member(tenant := stack.tenant(), "manager")
    with Server() as api:
        stack.allow(tenant, api)
        add_credential(owner, api)
        cut_off = Ticker(stack, "a")
        other = Ticker(stack, "b", owner, f"{CURL} {api.url} > /dev/null", credentials=["key"])
        assert BEARER in api.authorizations()
        with stack.nodes["a"].partitioned():
            owner.ok("DELETE", "/credentials/key")
            since = len(api.seen) + 1
            stack.until_node("a", "lost")
            with cut_off.frozen():
                other.until_it_ticks()
                response = cut_off.session.request("POST", "/commands", json={"command": "true"})
                assert refusal(response) == (503, "node_lost")
                assert httpx.get(f"{stack.url}/healthz", trust_env=False).json()["status"] == "degraded"
        assert BEARER not in api.authorizations()[since:]
        other.goes_on()
    cut_off.goes_on()
    assert node_events(stack) == [*earlier, ("node_lost", "a"), ("node_returned", "a")]


def test_the_sandboxes_of_a_killed_node_are_frozen_until_it_has_a_lease_again(stack):
    ticker, machine = Ticker(stack, "a"), stack.nodes["a"]
    machine.kill()
    stack.until_node("a", "lost")
    with machine.partitioned(), ticker.frozen():
        machine.start()
        time.sleep(1)
        os.kill(machine.pid("node"), signal.SIGTERM)
        eventually(lambda: not machine.pid("node"))
        machine.start()
    ticker.goes_on()


def test_the_sandboxes_of_a_hung_node_are_frozen(stack):
    ticker, pid = Ticker(stack, "b"), stack.nodes["b"].pid("node")
    os.kill(pid, signal.SIGSTOP)
    try:
        stack.until_node("b", "lost")
        with ticker.frozen():
            pass
    finally:
        os.kill(pid, signal.SIGCONT)
    ticker.goes_on()


def test_an_outage_of_the_worker_loses_no_node(stack):
    ticker, earlier = Ticker(stack, "a"), node_events(stack)
    stack.end("worker")
    try:
        time.sleep(LEASE_SECONDS + MARGIN_SECONDS)
        with ticker.frozen():
            pass
        assert ticker.session.sh("echo renewed by web") == "renewed by web"
    finally:
        stack.start_console("worker")
    renewed = stack.node("b")["lease_until"]
    eventually(lambda: stack.node("b")["lease_until"] > renewed)
    ticker.goes_on()
    assert node_events(stack) == earlier


def test_another_worker_takes_over_nodes_and_its_death_loses_none(stack):
    earlier = node_events(stack)
    with stack.another("worker", LOG_LEVEL="debug") as second:
        with stack.paused("worker"):
            eventually(lambda: all(f"now watches the node {name}" in second.log for name in "ab"), 60)
        ticker = Ticker(stack, "a")
        assert "Traceback" not in second.log, second.log
    time.sleep(LEASE_SECONDS + MARGIN_SECONDS)
    ticker.goes_on()
    assert node_events(stack) == earlier


def test_another_disk_takes_a_name_only_after_the_old_lease(stack):
    old, ticker, earlier = stack.nodes["b"], Ticker(stack, "b"), node_events(stack)
    old_disk = stack.node("b")["disk_id"]
    (new := stack.machine("b")).start()
    # The old machine lives on, and the new one has its address.
    old.from_console.close()
    new.listen_at(("127.0.0.1", old.node_port))
    eventually(lambda: stack.node("b")["disk_id"] != old_disk, 60)
    with ticker.frozen():
        assert node_events(stack) == [*earlier, ("node_lost", "b"), ("node_replaced", "b")]
        response = ticker.session.request("POST", "/commands", json={"command": "true"})
        assert refusal(response) == (503, "node_lost")
    assert not list((new.layout.node / "sessions").iterdir())
    Ticker(stack, "b").goes_on()


def test_a_disk_that_was_given_up_gets_its_sessions_back(stack):
    """As when a machine boots once with its data disk unmounted."""
    real, disk = stack.nodes["a"], stack.node("a")["disk_id"]
    waiting, recovered = Ticker(stack, "a"), Ticker(stack, "a")
    recovered.session.suspend()
    recovered.session.until(120, in_bucket=True)
    recovered.session.sh("echo newer > newer")
    assert recovered.session.get()["node"] == "a"
    waiting.session.sh("echo kept > kept")
    checkpoint = waiting.session.ok("POST", "/checkpoints", memory=False)
    (empty := stack.machine("a")).start()
    real.from_console.close()
    relay = empty.listen_at(address := ("127.0.0.1", real.node_port))
    eventually(lambda: stack.node("a")["disk_id"] != disk, 60)
    recovered.session.ok("POST", "/recover")
    assert recovered.session.run("cat newer")["exit_code"] == 1
    recovered.session.suspend()
    recovered.session.until(120, in_bucket=True)

    relay.close()
    stack.nodes["a"], real.from_console = real, real.listen_at(address)
    eventually(lambda: stack.node("a")["disk_id"] == disk, 60)
    assert eventually(
        lambda: waiting.session.request("POST", "/commands", json={"command": "true"}).is_success
    )
    assert (waiting.session.sh("cat kept"), waiting.session.get()["node"]) == ("kept", "a")
    assert waiting.session.ok("GET", "/checkpoints")["items"][0]["id"] == checkpoint["id"]
    waiting.goes_on()

    def kept_copies():
        listed = recovered.session.ok("GET", "/checkpoints")["items"]
        return [each for each in listed if each["name"] == "Before recovery"]

    (newer,) = eventually(kept_copies, 120)
    recovered.session.ok("POST", "/rollback", checkpoint=newer["id"])
    assert recovered.session.sh("cat newer") == "newer"
