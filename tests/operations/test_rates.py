import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from console.common import revocation
from sessions.core import rates
from sessions.core.errors import TooMany
from sessions.people import tokens


@pytest.fixture
def spend_at(monkeypatch):
    def spend(now, key, per_minute):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda: 1000.0 + now)
            return rates.spend(key, per_minute)

    return spend


def test_a_burst_may_use_a_minutes_requests_which_come_back_evenly(spend_at):
    assert [spend_at(now, "even", 2) for now in (0, 0, 0, 15, 30, 30)] == [0, 0, 30, 15, 0, 30]
    assert [spend_at(9000, "even", 2) for _ in range(3)] == [0, 0, 30]


def test_only_the_key_unused_for_longest_is_forgotten(spend_at):
    for key in ["kept", "forgotten", "kept", *map(str, range(rates.MAX_KEYS - 1))]:
        spend_at(0, key, 1)
    assert (spend_at(0, "kept", 1), spend_at(0, "forgotten", 1)) == (60, 0)


def test_checking_an_open_stream_neither_spends_nor_trips_the_rate(db, settings):
    settings.REQUESTS_PER_MINUTE = 1
    secret = tokens.issue_operator_token()
    recheck = revocation.identify_by(f"Bearer {secret}", {})
    recheck()
    with CaptureQueriesContext(connection) as queries:
        tokens.authenticate(secret)
        with pytest.raises(TooMany):
            tokens.authenticate(secret)
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    assert recheck().is_operator
