import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from console.common import revocation
from sessions.core.errors import TooMany
from sessions.core.rates import Buckets
from sessions.people import tokens


def test_a_bucket_holds_a_minute_and_refills_evenly():
    buckets = Buckets()
    assert [buckets.spend("a", 2, now) for now in (0, 0, 0, 15, 30, 30)] == [0, 0, 30, 15, 0, 30]
    assert [buckets.spend("a", 2, 9000) for _ in range(3)] == [0, 0, 30]


def test_only_the_bucket_unused_for_longest_is_forgotten():
    buckets = Buckets(most=2)
    for key in "abac":
        buckets.spend(key, 1, 0)
    assert (buckets.spend("a", 1, 0), buckets.spend("b", 1, 0)) == (60, 0)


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
