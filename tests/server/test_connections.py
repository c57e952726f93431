"""Connections that no tenant answers for, and the pools of those that one does."""

import resource
from contextlib import ExitStack
from unittest.mock import Mock

from console.server.connections import Connections
from sessions.core import slots
from tests.server.conftest import RunningServer


def test_idle_connections_make_way_for_new_ones(tmp_path):
    with ExitStack() as opened:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        try:
            server = RunningServer(tmp_path / "log")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        opened.callback(server.stop)
        unfinished = ["", "GET / HT", "GET /wait?gate=never HTTP/1.1\nHost: x\n\n"]
        idle = []
        # In batches, since the server accepts all that are waiting before it closes those that it drops.
        for _ in range(10):
            idle += [opened.enter_context(server.connect(unfinished[number % 3])) for number in range(40)]
            with server.connect("GET /open?gate=another HTTP/1.1\nHost: x\n\n") as newest:
                assert newest.recv(12) == b"HTTP/1.1 200"
        for dropped in idle[:3]:
            try:
                assert dropped.recv(1) == b""
            except ConnectionResetError:
                continue
    assert "EMFILE" not in server.log.read_text()


def test_a_connection_with_a_slot_is_never_dropped():
    connections, (waiting, idle, new) = Connections(2), (Mock(), Mock(), Mock())
    connections.opened(waiting)
    connections.request_began(waiting, Mock(taken=True))
    connections.opened(idle)
    connections.opened(new)
    assert [each.abortConnection.called for each in (waiting, idle, new)] == [False, True, False]


def test_bodies_that_nobody_answers_for_are_bounded_together():
    connections, transports = Connections(10, max_body_bytes=100), [Mock() for _ in range(4)]
    for transport in transports:
        connections.opened(transport)
    connections.request_began(transports[0], Mock(taken=True))
    for transport in transports:
        connections.body_received(transport, 40)
    assert [each.abortConnection.called for each in transports] == [False, True, False, False]


def test_tenants_at_their_limits_leave_room_for_the_next():
    pool = slots.Pool(slots.POOL_FACTOR * 512, 512)
    for tenant in range(12):
        while pool.has_room_for(tenant):
            pool.held[tenant] += 1
    assert [pool.held[tenant] for tenant in range(4)] == [512] * 4
    assert pool.held[11] >= 16
    assert pool.held.total() < slots.POOL_FACTOR * 512
