"""The API's routers, authentication and error handlers."""

from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from ninja import NinjaAPI, Schema
from ninja.errors import HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation
from ninja.security import HttpBearer
from pydantic import Field

from console.api import (
    artifacts,
    capacity,
    catalog,
    changes,
    checkpoints,
    commands,
    credential_presets,
    credentials,
    egress,
    events,
    executions,
    files,
    images,
    invitations,
    jobs,
    members,
    nodes,
    parsing,
    ports,
    previews,
    sessions,
    shares,
    templates,
    tenants,
    terminals,
    tokens,
    uploads,
    users,
    webhooks,
)
from console.common import problems
from sessions.core.actors import Actor
from sessions.core.errors import Refusal, Unauthenticated
from sessions.people.tokens import authenticate

ROUTERS = [
    sessions.router,
    checkpoints.router,
    changes.router,
    commands.router,
    executions.router,
    files.router,
    ports.router,
    previews.router,
    uploads.router,
    terminals.router,
    artifacts.router,
    jobs.router,
    templates.router,
    credentials.router,
    credential_presets.router,
    egress.router,
    events.router,
    webhooks.router,
    images.router,
    catalog.router,
    shares.router,
    tenants.router,
    capacity.router,
    nodes.router,
    members.router,
    invitations.router,
    tokens.router,
    users.router,
]


class Bearer(HttpBearer):
    """Token authentication. The login cookie is not accepted, which rules out cross-site requests."""

    def __call__(self, request: HttpRequest) -> Actor:
        if actor := super().__call__(request):
            return actor
        raise Unauthenticated("token_required", "Send a token in the header `Authorization: Bearer stk_...`.")

    def authenticate(self, request: HttpRequest, token: str) -> Actor:
        return authenticate(token.strip())


class Problem(Schema):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable: match on this.")
    detail: str = Field(description="The cause and the fix, in human-readable form.")
    field: str | None = Field(None, description="On a 422, the field that is wrong.")


_PROBLEMS = {
    "401": "The token is missing, unknown or expired.",
    "403": "The caller may not do this.",
    "404": "It does not exist, or the caller may not see it.",
    "422": "A field is wrong or unknown.",
    "default": "Any other refusal or failure.",
}


class Api(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        return operation.view_func.__name__

    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        schema = super().get_openapi_schema(**options)
        schema["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        content = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
        for path in schema["paths"].values():
            for operation in path.values():
                responses = {str(status): reply for status, reply in operation["responses"].items()}
                refusals = {key: {"description": text, "content": content} for key, text in _PROBLEMS.items()}
                operation["responses"] = responses | {k: v for k, v in refusals.items() if k not in responses}
        return schema


api = Api(
    title="Stockade",
    version="1",
    description="Sandboxes for AI agent sessions.",
    urls_namespace="api",
    auth=Bearer(),
    parser=parsing.StrictParser(),
    docs_url=None,
)
for router in ROUTERS:
    api.add_router("", router)


def no_such_route(request: HttpRequest, error: object = None) -> HttpResponse:
    return problems.problem(
        404, "no_such_route", "No such route. None ends in a slash, and /api/v1/docs lists them all."
    )


def _refused(request: HttpRequest, refusal: Refusal) -> HttpResponse:
    return problems.problem_for(refusal)


_HANDLERS: dict[type[Exception], Any] = {
    Refusal: _refused,
    ValidationError: parsing.invalid_fields,
    HttpError: parsing.unreadable_body,
    Http404: no_such_route,
}
for kind, handler in _HANDLERS.items():
    api.add_exception_handler(kind, handler)
