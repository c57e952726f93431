"""Which of the tenants' requests may work at the same time."""

import threading

import pytest

from sessions.core import turns

LONG = 600


@pytest.fixture
def taken(monkeypatch):
    # So that nothing lapses or is forgotten while a slow machine runs the test.
    monkeypatch.setattr(turns, "PRECEDENCE_SECONDS", LONG)
    monkeypatch.setattr(turns, "ACTIVE_SECONDS", LONG)
    monkeypatch.setattr(turns._Tenant, "rate", lambda self, now: self.recent)
    return turns.Turns()


def waits_until_the_end_of(taken, holder, tenant):
    (late := threading.Thread(target=taken.take, args=["late", tenant, LONG], daemon=True)).start()
    late.join(0.1)
    waited = late.is_alive()
    taken.end(holder)
    late.join(30)
    return waited and not late.is_alive()


def make_heavy(taken, tenant):
    for _ in range(2 * turns.HEAVY_RATE):
        taken.take("earlier", tenant, LONG)
        taken.end("earlier")


def test_a_lone_tenant_has_a_few_at_a_time(taken):
    make_heavy(taken, 1)
    for holder in range(turns.TURNS_PER_TENANT):
        taken.take(holder, 1, LONG)
    assert waits_until_the_end_of(taken, 0, 1)


def test_a_heavy_tenant_stands_back_for_a_light_one_and_has_one_at_a_time(taken):
    make_heavy(taken, 1)
    taken.take("light", 2, LONG)
    assert waits_until_the_end_of(taken, "light", 1)
    taken.end("late")
    taken.take("own", 1, LONG)
    taken.take("light", 2, LONG)
    taken.end("light")
    assert waits_until_the_end_of(taken, "own", 1)


def test_a_turn_lapses_if_its_holder_is_blocked(taken):
    def take_many():
        for holder in range(3 * turns.TURNS_PER_TENANT):
            taken.take(holder, 1, 0.01)

    (taking := threading.Thread(target=take_many, daemon=True)).start()
    taking.join(30)
    assert not taking.is_alive()
