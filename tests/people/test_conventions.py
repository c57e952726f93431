"""What holds for every route and page."""

import pytest
from django.test import Client

from sessions.people import tenants

TOKENS = "/tenants/acme/tokens"


def assert_problem(response, status, code):
    assert response["Content-Type"] == "application/problem+json"
    assert (response.status_code, response.json()["status"], response.json()["code"]) == (
        status,
        status,
        code,
    )


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code", "named"),
    [
        ("POST", TOKENS, "{", 400, "invalid_json", "line 1"),
        ("POST", TOKENS, b"\xff", 400, "invalid_json", "utf-8"),
        pytest.param("POST", TOKENS, "[" * 100_000, 400, "invalid_json", "nested", id="deep"),
        pytest.param("POST", TOKENS, {"name": "x" * 3_000_000}, 413, "body_too_large", "bytes", id="large"),
        ("POST", TOKENS, None, 422, "invalid", "body"),
        ("POST", TOKENS, [], 422, "invalid", "body"),
        ("POST", TOKENS, {"nmae": "x"}, 422, "invalid", "nmae"),
        ("POST", TOKENS, {"name": 1}, 422, "invalid", "name"),
        ("POST", TOKENS, {"name": "x" * 101}, 422, "invalid", "name"),
        ("POST", TOKENS, {"name": "a\x00"}, 422, "invalid", "name"),
        ("POST", TOKENS, {"name": "\ud800"}, 422, "invalid", "name"),
        ("POST", TOKENS, {"a": [{"\udfff": 1}]}, 422, "invalid", "a.0."),
        ("POST", TOKENS, {"expires_at": "2999-01-01T00:00:00"}, 422, "invalid", "expires_at"),
        ("POST", TOKENS, {"expires_at": "9999-12-31T23:59:59-12:00"}, 422, "invalid", "expires_at"),
        ("GET", f"{TOKENS}?limit=0", None, 422, "invalid", "limit"),
        ("GET", f"{TOKENS}?cursor=x", None, 422, "invalid", "cursor"),
        ("GET", f"{TOKENS}?cursor=%00", None, 422, "invalid", "cursor"),
        ("GET", "/tenants/a%00/tokens", None, 404, "no_such_route", "route"),
        ("DELETE", f"{TOKENS}/not-an-id", None, 404, "not_found", "token"),
        ("GET", "/nothing", None, 404, "no_such_route", "route"),
        ("GET", "/me/", None, 404, "no_such_route", "slash"),
        ("GET", "/", None, 404, "no_such_route", "route"),
        ("PUT", TOKENS, {}, 405, "method_not_allowed", "GET, POST"),
    ],
)
def test_a_mistake_is_a_problem_that_names_it(cast, method, path, body, status, code, named):
    response = cast.api("member")(method, path, body)
    assert_problem(response, status, code)
    assert named in response.json()["detail"]


def test_a_crash_reveals_nothing(cast, monkeypatch):
    monkeypatch.setattr(tenants, "create_tenant", lambda *args, **kwargs: {}["private"])
    api, browser = cast.api("operator"), cast.browser("operator")
    api.client.raise_request_exception = browser.raise_request_exception = False
    reply, page = (
        api("POST", "/tenants", {"slug": "a"}),
        browser.post("/admin/tenants", {"slug": "a", "exports": "open"}),
    )
    assert_problem(reply, 500, "internal_error")
    assert (page.status_code, "Something went wrong" in page.text) == (500, True)
    assert "private" not in reply.text + page.text


def test_only_a_bearer_token_opens_the_api(cast):
    assert_problem(cast.browser("operator").get("/api/v1/me"), 401, "token_required")
    assert_problem(cast.api("stk_00")("GET", "/me"), 401, "invalid_token")
    assert Client().get("/api/v1/me")["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("path", "body", "other", "secret"),
    [
        ("/tenants", {"slug": "a"}, {"slug": "b"}, None),
        ("/tenants/acme/members", {"username": "a", "password": "a long phrase"}, {"username": "b"}, None),
        ("/tenants/acme/members", {"username": "a", "service": True}, {"username": "b"}, None),
        ("/tenants/acme/invitations", {}, {"role": "manager"}, "url"),
        (TOKENS, {"username": "ci"}, {"username": "member"}, "token"),
    ],
)
def test_a_repeated_request_makes_nothing_and_repeats_no_secret(cast, path, body, other, secret):
    api, key = cast.api("operator"), {"Idempotency-Key": "one"}
    before = len(api.items(path))
    first, again = api("POST", path, body, **key), api("POST", path, body, **key)
    assert (first.status_code, again.status_code, len(api.items(path))) == (201, 201, before + 1)
    assert again.json() == first.json() | ({secret: None} if secret else {})
    assert_problem(api("POST", path, other, **key), 422, "idempotency_key_reused")


def test_a_list_is_paged(cast):
    names, query = [], "limit=2"
    while query:
        page = cast.api("member")("GET", f"/tenants/acme/members?{query}").json()
        names += [member["username"] for member in page["items"]]
        query = page["next"] and f"limit=2&cursor={page['next']}"
    assert names == ["manager", "reviewer", "member", "teammate", "ci"]


def test_the_schema_documents_problems_and_the_reference_lists_every_operation():
    paths = Client().get("/api/v1/openapi.json").json()["paths"]
    operations = [operation for path in paths.values() for operation in path.values()]
    reference = Client().get("/api/v1/docs").text
    for operation in operations:
        assert "application/problem+json" in operation["responses"]["default"]["content"]
        assert reference.count(f'id="{operation["operationId"]}"') == 1


@pytest.mark.parametrize("path", ["/login", "/account", "/nothing", "/api/v1/me", "/api/v1/docs"])
def test_every_response_is_guarded(cast, path):
    response = cast.browser("member").get(path)
    assert response["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in response["Content-Security-Policy"]
    assert response["Cache-Control"] == "no-store"
    assert response["X-Content-Type-Options"] == "nosniff"
    assert response["Referrer-Policy"] == "strict-origin"


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        ("/tenants/acme/members", [200, 200, 200, 404]),
        ("/tenants/acme/tokens", [200, 200, 200, 404]),
        ("/tenants/acme/audit", [200, 200, 200, 404]),
        ("/tenants/acme/members/teammate/remove", [200, 200, 403, 404]),
        ("/tenants/acme/usage", [200, 200, 403, 404]),
        ("/admin/tenants/acme", [200, 403, 403, 403]),
        ("/admin/tenants", [200, 403, 403, 403]),
        ("/admin/users", [200, 403, 403, 403]),
        ("/admin/tokens", [200, 403, 403, 403]),
        ("/admin/audit", [200, 403, 403, 403]),
    ],
)
def test_who_may_see_each_page(cast, path, statuses):
    visitors = ["operator", "manager", "member", "outsider"]
    assert [cast.browser(who).get(path).status_code for who in visitors] == statuses
    assert Client().get(path).url == f"/login?next={path}"


@pytest.mark.parametrize(("who", "sees"), [("manager", True), ("member", False)])
def test_the_tenants_own_events_are_for_managers_and_stay_text(cast, who, sees):
    cast.api("teammate")("POST", TOKENS, {"name": "<b>bold\u202e"})
    page = cast.browser(who).get("/tenants/acme/audit").text
    assert ("&lt;b&gt;bold\\u202e" in page) == sees
    assert "outsider" not in page
