"""Renewal over weeks, on a clock that the test moves, and for a sleeping session on a real installation."""

import json
from datetime import timedelta
from urllib.parse import parse_qsl

import pytest
from django.utils import timezone

from runtimes.gateway import fetch
from sessions.egress import renewal
from sessions.models import Credential, Event, Session
from tests.client import eventually
from tests.egress.support import CURL, add_oauth_credential
from tests.people.conftest import cast  # noqa: F401
from tests.servers import oauth_server

MINUTE, HOUR = 60, 3600


class Timeline:
    """A suspended session that holds the member's `key`, and a token server that gives `reply`."""

    def __init__(self, cast, monkeypatch):  # noqa: F811
        self.cast = cast
        self.now, self.forms, self.api = timezone.now(), [], cast.api("member")
        self.reply = 200, {"access_token": "access", "refresh_token": "next"}
        monkeypatch.setattr(timezone, "now", lambda: self.now)
        monkeypatch.setattr(fetch, "post", self.post)
        monkeypatch.setattr(renewal._renewers, "submit", lambda _, credential: renewal._renew(credential))
        fields = {
            "name": "key",
            "env": "KEY",
            "hosts": ["api.example.com"],
            "kind": "oauth2",
            "client_id": "c",
        }
        self.api(
            "POST", "/credentials", fields | {"token_url": "https://example.com/", "refresh_token": "first"}
        )
        self.session = cast.session("member")
        self.session.grants.create(credential=Credential.objects.get(), name="key", env="KEY")

    def post(self, url, headers, body, *, private):
        self.forms.append(dict(parse_qsl(body.decode())))
        return self.reply[0], json.dumps(self.reply[1]).encode()

    def requests_in(self, steps, seconds):
        before = len(self.forms)
        for _ in range(steps):
            self.now += timedelta(seconds=seconds)
            renewal.start_due_renewals()
        return len(self.forms) - before

    def events(self):
        return list(
            Event.objects.filter(kind__startswith="renewal").order_by("id").values_list("kind", flat=True)
        )


@pytest.fixture
def timeline(cast, monkeypatch):  # noqa: F811
    return Timeline(cast, monkeypatch)


def test_a_refresh_token_is_used_while_a_sleeping_session_holds_it(timeline):
    assert timeline.requests_in(24, HOUR) == 4
    assert timeline.forms[-1]["refresh_token"] == "next"
    timeline.reply[1]["refresh_expires_in"] = 20 * MINUTE
    assert (timeline.requests_in(1, 6 * HOUR), timeline.requests_in(12, 5 * MINUTE)) == (1, 6)
    for change in (
        {"state": "ended"},
        {"state": "suspended", "owner": timeline.cast.session("teammate").owner},
    ):
        Session.objects.update(**change)
        assert timeline.requests_in(1, 24 * HOUR) == 0


def test_a_client_with_its_own_secret_keeps_no_refresh_token(timeline):
    moved = {"hosts": ["other.example.com"], "client_secret": "secret"}
    assert timeline.api("PATCH", "/credentials/key", moved).json()["renewal_error"] is None
    assert timeline.requests_in(1, 24 * HOUR) == 0


def test_a_dead_refresh_token_is_given_up_and_its_owner_is_told(timeline):
    def is_told(who):
        return "key can no longer be renewed" in timeline.cast.browser(who).get("/?tenant=acme").text

    timeline.reply, granted = (400, {"error": "invalid_grant"}), timeline.reply
    assert timeline.requests_in(8, 6 * HOUR) == 1
    assert timeline.events() == ["renewal_failed", "renewal_stopped"]
    assert timeline.api("GET", "/credentials/key").json()["renewal_stopped_at"]
    assert timeline.api("GET", f"/sessions/{timeline.session.id}").json()["failing_credentials"] == ["key"]
    assert (is_told("member"), is_told("manager")) == (True, False)
    assert timeline.cast.api("manager")("POST", "/credentials/key/renew").status_code == 403

    timeline.reply = granted
    assert timeline.api("PATCH", "/credentials/key", {"refresh_token": "new"}).json()["renewal_error"] is None
    assert (is_told("member"), timeline.requests_in(1, 6 * HOUR)) == (False, 1)


@pytest.mark.parametrize(
    ("status", "error", "tries"), [(401, "invalid_client", 9), (503, "invalid_grant", 12)]
)
def test_a_failure_that_may_pass_is_tried_for_a_while_and_then_hourly(
    timeline, monkeypatch, status, error, tries
):
    monkeypatch.setattr(renewal, "MAX_TRIES", 12)
    timeline.reply, granted = (status, {"error": error}), timeline.reply
    assert timeline.requests_in(1, 6 * HOUR) + timeline.requests_in(tries - 2, 5 * MINUTE) == tries - 1
    assert timeline.events() == ["renewal_failed"]
    assert (timeline.requests_in(1, 5 * MINUTE), timeline.requests_in(6, 20 * MINUTE)) == (1, 2)
    timeline.reply = granted
    timeline.requests_in(1, HOUR)
    assert timeline.events() == ["renewal_failed", "renewal_stopped", "renewal_recovered"]
    assert timeline.api("GET", "/credentials/key").json()["renewal_stopped_at"] is None


@pytest.mark.soak
def test_the_worker_keeps_a_refresh_token_alive_until_it_is_revoked(stack, owner):
    with oauth_server(lifetime=3, refresh_lifetime=2) as oauth:
        stack.allow(owner.tenant, oauth)
        add_oauth_credential(owner, oauth, refresh_token="refresh-first")
        session = owner.session(credentials=["key"])
        session.suspend()
        issued = len(oauth.tokens)
        eventually(lambda: len(oauth.tokens) > issued + 2)
        assert (session.get()["state"], oauth.reused) == ("suspended", 0)
        with oauth.lock:
            oauth.refresh_token = "revoked"
        eventually(lambda: owner.ok("GET", "/credentials/key")["renewal_stopped_at"])
        eventually(lambda: "Enter a new refresh token" in session.sh(f"{CURL} {oauth.url}"))
        assert oauth.reused == 1
