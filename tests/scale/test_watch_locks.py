"""Which worker watches which node, with a real Redis."""

from types import SimpleNamespace

import pytest
from redis import Redis

NODES = ["a", "b", "c"]


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def worker(redis, clock, monkeypatch):
    monkeypatch.setattr("console.worker.application.REDIS_URL", redis.url)
    from console.worker import watch_locks

    monkeypatch.setattr(watch_locks, "time", SimpleNamespace(monotonic=lambda: clock.now))
    # The locks in Redis must outlast a slow test.
    monkeypatch.setattr(watch_locks, "LOCK_SECONDS", 600)

    def make(*, leads, term_seconds=6000):
        election = SimpleNamespace(redis=server, is_leader=leads, redis_up=True)
        (locks := watch_locks.WatchLocks(election, term_seconds)).own(NODES)
        return locks, election

    with Redis.from_url(redis.url) as server:
        server.flushall()
        yield make


def test_the_leader_watches_and_offers_only_the_nodes_that_nobody_holds(worker):
    (leader, _), (other, election) = worker(leads=True), worker(leads=False)
    assert (leader.own(NODES), other.own(NODES)) == (NODES, [])
    other.take("a")
    leader.take("a")
    leader.take("b")
    assert (leader.renew(), other.renew()) == (["c"], [])
    assert (leader.own(NODES), other.own(NODES)) == (["b", "c"], ["a"])

    # As when its locks expire while it is stopped.
    election.redis.flushall()
    assert (leader.renew(), other.renew()) == (NODES, [])
    assert (leader.own(NODES), other.own(NODES)) == (NODES, [])
    election.redis_up = False
    assert other.own(NODES) == NODES


def test_a_node_is_offered_again_after_its_term(worker):
    (leader, _), (other, _) = worker(leads=True), worker(leads=False, term_seconds=0)
    other.take("a")
    assert leader.renew() == ["b", "c"]
    other.renew()
    assert (leader.renew(), other.own(NODES)) == (NODES, [])


def test_a_worker_whose_watch_has_stalled_gives_its_nodes_up(worker, clock):
    (leader, _), (other, _) = worker(leads=True), worker(leads=False)
    other.take("a")
    clock.now += 600
    leader.own(NODES)
    assert leader.renew() == ["b", "c"]
    other.renew()
    assert leader.renew() == NODES
