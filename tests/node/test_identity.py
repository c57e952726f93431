"""Who a node is, and the leases that it holds."""

import asyncio
import random
import socket
import ssl
import uuid
from types import SimpleNamespace

import pytest

from runtimes.node.leases import Leases, clock
from runtimes.protocol import tls
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import NodeError
from runtimes.protocol.leases import GrantLeases, Lease
from runtimes.protocol.node import GetProcessInfo, OnlyFor
from runtimes.protocol.reuse import IdleConnections
from tests.client import refusal
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


@in_a_loop
async def test_a_call_reaches_only_the_node_and_disk_that_it_names(tmp_path):
    def ask(*only):
        client = NodeClient(tmp_path / "node.sock", OnlyFor(*only))
        return asyncio.to_thread(client.call, GetProcessInfo())

    async with node_on(FakeRuntime(), tmp_path) as node:
        first = await node.call(GetProcessInfo())
    async with node_on(FakeRuntime(), tmp_path):
        assert (await ask(first.disk_id, "local")).run != first.run
        assert (await ask(first.disk_id, None)).revision > 1
        for other in ((uuid.uuid4().hex, "local"), (first.disk_id, "b")):
            with pytest.raises(NodeError, match="Another node"):
                await ask(*other)


def test_a_kept_connection_is_used_again_unless_its_node_has_hung_up():
    idle, (ours, theirs) = IdleConnections(), socket.socketpair()
    connection = tls.Connection.__new__(tls.Connection)
    vars(connection).update(_socket=ours, close=ours.close, _cipher=SimpleNamespace(incoming=ssl.MemoryBIO()))
    idle.put("a", connection)
    assert (idle.take("b"), idle.take("a"), idle.take("a")) == (None, connection, None)
    idle.put("a", connection)
    theirs.close()
    assert (idle.take("a"), ours.fileno()) == (None, -1)


def test_a_lease_ends_by_a_clock_that_nobody_can_set(monkeypatch):
    leases, valid, late = Leases(), uuid.uuid4(), uuid.uuid4()
    leases.offer(GrantLeases(leases.run, {valid: Lease(1, 1, clock() + 600), late: Lease(1, 1, clock())}))
    for wall_clock in (0, 10**12):
        monkeypatch.setattr("time.time", lambda now=wall_clock: now)
        assert leases.of(valid.hex, 1)
        assert not leases.of(late.hex, 1)


def test_a_late_lease_does_not_undo_a_revocation_that_has_just_run_out():
    leases, key = Leases(), uuid.uuid4()
    for lease in (Lease(1, 2, clock(), admitted=False), Lease(1, 1, clock() + 10)):
        leases.offer(GrantLeases(leases.run, {key: lease}))
    assert not leases.of(key.hex, 1)


def test_any_text_is_refused_as_a_url_or_gives_an_address_that_can_be_written_again():
    chance, accepted = random.Random(0), 0
    pieces = [*"aB1.-:/@?#[] \n\0é", "::1", "example.com", ":7443", ":0", ":99999", "x" * 64]
    for _ in range(5000):
        if place := tls.place_in("tls://" + "".join(chance.choices(pieces, k=chance.randrange(5)))):
            accepted += 1
            assert tls.place_in(tls.url_of(*place)) == place
            assert place[0].encode("idna")
            assert 0 < place[1] < 65536
    assert 100 < accepted < 2500


def test_one_machine_has_one_node_and_needs_a_bucket_for_more(stack, owner):
    (node,) = stack.operator.ok("GET", "/nodes")["items"]
    assert (node["name"], node["state"], node["url"], node["lease_until"]) == ("local", "ready", None, None)
    assert refusal(stack.operator.get("/nodes/b")) == (404, "not_found")
    body = {"name": "b", "url": "tls://127.0.0.1:1"}
    assert refusal(stack.operator.post("/nodes", json=body)) == (409, "bucket_required")
    for wrong in ({"name": "B"}, {"name": "b" * 64}, {"url": "http://127.0.0.1"}, {"url": "tls://a..b"}):
        assert refusal(stack.operator.post("/nodes", json=body | wrong)) == (422, "invalid")
    for response in (owner.get("/nodes"), owner.post("/nodes", json=body)):
        assert refusal(response) == (403, "operator_required")
