"""A time or a cursor that the database cannot hold is refused, on every list."""

import base64
import json
import uuid

import pytest

from console.api.root import api

OUT_OF_RANGE = ["9999-12-31T23:59:59-12:00", "0001-01-01T00:00:00+12:00"]
PAGES = ["/", "/tenants/acme/audit", "/tenants/acme/jobs", "/tenants/acme/reviews/history"]


def encoded(text):
    return base64.urlsafe_b64encode(text.encode()).decode()


CURSORS = [
    *(encoded(json.dumps([time, key])) for time in OUT_OF_RANGE for key in (str(uuid.UUID(int=1)), "1")),
    encoded(json.dumps(["2030-01-01T00:00:00", "9" * 30])),
    encoded(json.dumps(["9" * 30, "9" * 30])),
    encoded(json.dumps(["\ud800", "1"])),
    encoded(json.dumps(["1", "1", "1"])),
    encoded("[1e999, null]"),
    encoded("[" * 3000),
]


def test_every_list_refuses_a_cursor_that_it_cannot_have_given(cast):
    operator, session = cast.api("operator"), cast.session("manager")
    hook = {"url": "https://hooks.example.com/", "kinds": ["job_failed"]}
    webhook_id = operator("POST", "/webhooks?tenant=acme", hook).json()["id"]
    lists = [
        path.removeprefix("/api/v1").format(slug="acme", session_id=session.id, webhook_id=webhook_id)
        for path, methods in api.get_openapi_schema()["paths"].items()
        if any(each["name"] == "cursor" for each in methods.get("get", {}).get("parameters", []))
        # These ask the node first.
        and not path.endswith(("/directory", "/outdated-sessions"))
    ]
    assert len(lists) > 15
    for path in lists:
        for cursor in CURSORS:
            answer = operator("GET", f"{path}?tenant=acme&cursor={cursor}")
            assert (answer.status_code, answer.json().get("field")) == (422, "cursor"), (path, cursor)


@pytest.mark.parametrize("cursor", CURSORS, ids=range(len(CURSORS)))
def test_pages_and_e2b_refuse_it_too(cast, cursor):
    browser = cast.browser("manager")
    assert [browser.get(path, {"cursor": cursor}).status_code for path in PAGES] == [422] * len(PAGES)
    listed = browser.get(
        "/v2/sandboxes", {"nextToken": cursor}, headers={"X-API-Key": cast.tokens["manager"]}
    )
    assert listed.status_code == 400


@pytest.mark.parametrize("time", OUT_OF_RANGE)
def test_a_time_that_its_offset_takes_out_of_range_is_refused(cast, time):
    manager, session = cast.api("manager"), cast.session("manager")
    for answer, field in (
        (manager("GET", f"/tenants/acme/usage?since={time.replace('+', '%2B')}"), "since"),
        (manager("POST", "/tenants/acme/tokens", {"expires_at": time}), "expires_at"),
        (manager("PATCH", f"/sessions/{session.id}", {"expires_at": time}), "expires_at"),
    ):
        assert (answer.status_code, answer.json()["field"]) == (422, field)
    assert manager("GET", "/tenants/acme/usage?since=0001-01-01T00:00:00Z").status_code == 200
