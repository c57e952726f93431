"""What needs no sandbox. No node runs here, as when it is down; test_deployed.py scrapes a live one."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from sessions.models import Session, Tenant
from tests.operations.scraping import samples
from tests.people.conftest import Cast


@pytest.fixture
def cast(db):
    return Cast()


def scrape(client, token):
    return client.get("/metrics", headers={"Authorization": f"Bearer {token}"})


def test_only_the_operator_and_the_scraper_may_read(cast, client, settings):
    scraper = "s" * 32
    assert [scrape(client, token).status_code for token in ("", "None", scraper)] == [401, 401, 401]
    settings.METRICS_TOKEN = scraper
    tokens = (scraper, cast.tokens["operator"], cast.tokens["manager"], scraper[:-1], "é")
    assert [scrape(client, token).status_code for token in tokens] == [200, 200, 403, 401, 401]
    assert cast.browser("operator").get("/metrics").status_code == 401
    assert cast.api(scraper)("GET", "/me").status_code == 401


def test_the_queue_and_quotas_are_told_while_the_node_is_down(cast, client):
    for state in ("queued", "queued", "quarantined"):
        cast.session("member", state=state)
    Session.objects.update(changed_at=timezone.now() - timedelta(hours=1))
    Tenant.objects.filter(slug="acme").update(quota={"memory_mb": 2048})
    value = samples(scrape(client, cast.tokens["operator"]).text)
    assert (value("node_up"), value("worker_up")) == (0, 0)
    assert (value("queue_length"), value("quarantined_sessions")) == (2, 1)
    assert (value("sessions", state="queued"), value("sessions", state="running")) == (2, 0)
    assert value("queue_oldest_wait_seconds") >= 3600
    assert [value("tenant_usage", tenant=slug, resource="queued") for slug in ("acme", "rival")] == [2, 0]
    assert value("tenant_quota", tenant="acme", resource="memory_bytes") == 2**31


def test_neither_labels_nor_queries_grow_with_what_clients_do(cast, client):
    def queries():
        with CaptureQueriesContext(connection) as made:
            scrape(client, cast.tokens["operator"])
        return len(made)

    queries()
    before = queries()
    for number in range(3):
        Tenant.objects.create(slug=f"more{number}")
        client.generic(f"MADEUP{number}", f"/madeup{number}")
        client.get(f"/api/v1/sessions/madeup{number}")
    assert queries() == before
    text = scrape(client, cast.tokens["operator"]).text
    assert "madeup" not in text.lower()
    assert samples(text)("http_requests_total", method="OTHER", route="unmatched", status="404") >= 3
