import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, unquote_plus

import pytest

from sessions.egress.kinds import kind_of, tokens
from sessions.models import Credential
from tests.client import eventually
from tests.egress.support import CURL, add_oauth_credential
from tests.servers import oauth_server


@pytest.mark.soak
def test_a_five_second_token_serves_thirty_seconds_of_work(stack, owner):
    with oauth_server() as oauth:
        stack.allow(owner.tenant, oauth)
        assert add_oauth_credential(owner, oauth, refresh_token="refresh-first")["renewal_error"] is None
        session = owner.session(credentials=["key"])
        session.sh(f"while ((SECONDS < 30)); do {CURL} -f {oauth.url} || exit; sleep 0.3; done")
        assert set(oauth.statuses) == {200}
        assert (len(oauth.tokens) >= 6, oauth.reused) == (True, 0)


def test_a_token_is_renewed_once_before_a_wake_and_not_during_sleep(stack, owner):
    with oauth_server(lifetime=3) as oauth:
        stack.allow(owner.tenant, oauth)
        add_oauth_credential(owner, oauth, refresh_token="refresh-first")
        sessions = [owner.session(credentials=["key"]) for _ in range(3)]
        for session in sessions:
            session.suspend()
        time.sleep(2)
        issued = len(oauth.tokens)
        time.sleep(3)
        assert len(oauth.tokens) == issued
        oauth.lifetime, oauth.delay = 600, 1
        with ThreadPoolExecutor(3) as threads:
            assert set(
                threads.map(lambda each: (each.ok("POST", "/resume"), len(oauth.tokens))[1], sessions)
            ) == {issued + 1}
        assert [session.sh(f"{CURL} -f {oauth.url}") for session in sessions] == ["ok"] * 3
        assert oauth.reused == 0


def test_a_failing_renewal_explains_itself_and_recovers(stack, owner):
    with oauth_server(lifetime=5, takes_body_only=True) as oauth:
        assert "private or local address" in add_oauth_credential(owner, oauth)["renewal_error"]
        assert oauth.seen == []
        stack.allow(owner.tenant, oauth)
        assert (
            "401 with invalid_client"
            in owner.ok("PATCH", "/credentials/key", client_secret="wrong")["renewal_error"]
        )
        assert (
            owner.ok("PATCH", "/credentials/key", client_secret="client-secret-value")["renewal_error"]
            is None
        )
        session = owner.session(credentials=["key"])

        oauth.down = True
        eventually(lambda: "cannot be renewed" in session.sh(f"{CURL} {oauth.url}"), 60)
        error = owner.ok("GET", "/credentials/key")["renewal_error"]
        assert error == "The token server answered 503 with temporarily_unavailable, and gave no token."
        oauth.down = False
        eventually(lambda: session.sh(f"{CURL} {oauth.url}") == "ok", 60)
        assert owner.ok("GET", "/credentials/key")["renewal_error"] is None
        assert 401 not in oauth.statuses


def test_a_renewal_under_way_cannot_undo_a_revocation(stack, owner):
    with oauth_server(lifetime=2) as oauth:
        stack.allow(owner.tenant, oauth)
        add_oauth_credential(owner, oauth)
        session = owner.session(credentials=["key"])
        oauth.lifetime, oauth.delay = 600, 3
        asked = len(oauth.seen)
        eventually(lambda: len(oauth.seen) > asked or max(oauth.tokens.values()) > time.time() + 60)
        owner.ok("DELETE", "/credentials/key")
        eventually(lambda: max(oauth.tokens.values()) > time.time() + 60)
        time.sleep(1)
        session.sh(f"{CURL} {oauth.url}")
        assert oauth.statuses == [401]


def ask_for_token(monkeypatch, secrets, *replies):
    """The outcome, and the Basic login and form of each request."""
    sent, answers = [], iter(replies)

    def post(credential, url, headers, body):
        login = base64.b64decode(headers.get("Authorization", "").removeprefix("Basic ")).decode()
        sent.append(([unquote_plus(part) for part in login.split(":") if part], dict(parse_qsl(body))))
        status, reply = next(answers)
        return status, json.dumps(reply).encode()

    monkeypatch.setattr(tokens, "post", post)
    options = {"client_id": "a:é", "scope": "read write", "token_url": "https://example.com/token"}
    credential = Credential(kind="oauth2", options=options)
    try:
        return kind_of(credential).request_token(credential, secrets), sent
    except tokens.RenewalFailed as failure:
        return str(failure), sent


def test_a_client_secret_goes_in_the_header_and_then_in_the_body(monkeypatch):
    secret, form = "+/ &=%€", {"grant_type": "client_credentials", "scope": "read write"}
    granted = {"access_token": "t", "expires_in": "90.5"}
    token, sent = ask_for_token(monkeypatch, {"client_secret": secret}, (401, {}), (200, granted))
    assert sent == [(["a:é", secret], form), ([], form | {"client_id": "a:é", "client_secret": secret})]
    assert token == tokens.Token(90.5, {"access_token": "t", "client_style": "body"})


def test_a_public_client_is_refused_in_words_that_repeat_no_secret(monkeypatch):
    echo = {"error": "r+1", "error_description": "r+1"}
    message, [(login, form)] = ask_for_token(monkeypatch, {"refresh_token": "r+1"}, (400, echo))
    assert login == []
    assert form == {
        "grant_type": "refresh_token",
        "refresh_token": "r+1",
        "client_id": "a:é",
        "scope": "read write",
    }
    assert message == "The token server answered 400, and gave no token."
