"""Schemathesis against the OpenAPI schema, with the ids of real objects, so that it gets past the 404s."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.core.test_other_tenant import objects_of
from tests.marks import soak
from tests.stack import Stack

SEED = 20240729
# Once one of these has worked, much else can only be refused.
DISABLING = ("/capacity", "/default-quota", "/images/", "/runtime-", "/tenants/{slug}", "/users/")


def in_order(schema):
    def rank(operation):
        disables = operation.method != "get" and operation.path.removeprefix("/api/v1").startswith(DISABLING)
        return disables, operation.method == "delete", -len(operation.path)

    return sorted((found.ok() for found in schema.get_all_operations()), key=rank)


def fuzz(operation, mode, examples, ids, client):
    """Returns the status of each reply."""
    statuses = []

    @seed(SEED)
    @settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(case=operation.as_strategy(generation_mode=mode))
    def send(case):
        # The first example is the simplest that there is, and keeps its made-up ids.
        if statuses:
            case.path_parameters = {name: ids.get(name, made) for name, made in case.path_parameters.items()}
        case.query = dict(case.query) | {"tenant": client.tenant}
        for fields in (case.query, case.body):
            if isinstance(fields, dict) and isinstance(fields.get("wait_seconds", 30), int | float):
                fields.pop("wait_seconds", None)
                if "wait_seconds" in str(operation.definition.raw) or "commands" in operation.path:
                    fields["wait_seconds"] = 0
        response = case.call(headers={"Authorization": f"Bearer {client.token}"}, timeout=100)
        assert response.status_code != 500, case.as_curl_command()
        if response.headers.get("content-type", [""])[0].startswith(
            ("application/json", "application/problem")
        ):
            case.validate_response(response, checks=[response_schema_conformance])
        statuses.append(response.status_code)

    send()
    return statuses


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("examples", [3, *soak(40)])
def test_no_request_gets_a_500_or_a_reply_that_the_schema_lacks(examples, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Stack(MAX_RUNNING=6) as stack:
        manager = stack.member(stack.tenant(), "manager")
        ids, operator = objects_of(manager), stack.operator
        # Or its stream of events would stay open.
        manager.ok("POST", f"/sessions/{ids['session_id']}/commands/{ids['command_id']}/cancel")
        operator.tenant = manager.tenant
        schema = schemathesis.openapi.from_url(f"{stack.url}/api/v1/openapi.json")
        operations, worked = in_order(schema), 0
        for operation in operations:
            statuses = fuzz(operation, GenerationMode.POSITIVE, examples, ids, operator)
            worked += min(statuses) < 300
            if operation.body or operation.query:
                fuzz(operation, GenerationMode.NEGATIVE, examples, ids, operator)
        assert worked > len(operations) / 2
        assert "Traceback" not in stack.log
