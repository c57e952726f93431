"""Helpers for every route: the caller, strict bodies, pagination and idempotency keys."""

import base64
import hashlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from ninja import Schema
from pydantic import BaseModel, ConfigDict, Field

from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once
from sessions.egress.credential_fields import SECRETS

Item = TypeVar("Item")
Row = TypeVar("Row", bound=Model)

WaitSeconds = Annotated[float, Field(ge=0, le=300, description="How long to wait for the result.")]

IDEMPOTENT = {
    "parameters": [
        {
            "in": "header",
            "name": "Idempotency-Key",
            "required": False,
            "schema": {"type": "string", "maxLength": 255},
            "description": "A retry with the same key within a day does not create a duplicate.",
        }
    ]
}
BINARY_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}


def returns_media(media_type: str) -> dict[str, Any]:
    """Documents a reply that is not JSON."""
    return {"responses": {200: {"content": {media_type: {"schema": {"type": "string"}}}}}}


class Request(HttpRequest):
    auth: Actor


class Body(BaseModel):
    """A request's body. A misspelt field is refused, since ignoring it could drop a limit."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Page(Schema, Generic[Item]):
    items: list[Item]
    next: str | None


class Paging(Schema):
    cursor: str | None = Field(None, max_length=400, description="The `next` value of the previous page.")
    limit: int = Field(100, ge=1, le=500)


def page_of(
    rows: QuerySet[Row],
    paging: Paging,
    render: Callable[[list[Row]], list[Any]] = list,
    *,
    order: str = "created_at",
) -> dict[str, Any]:
    """One page, by keyset pagination. `order` may start with a minus."""
    field, after = order.lstrip("-"), "lt" if order.startswith("-") else "gt"
    rows = rows.order_by(order, "-pk" if after == "lt" else "pk")
    if paging.cursor:
        try:
            value, key = map(str, json.loads(base64.urlsafe_b64decode(paging.cursor)))
            rows = rows.filter(Q(**{f"{field}__{after}": value}) | Q(**{field: value, f"pk__{after}": key}))
        except (ValueError, TypeError, ValidationError):
            raise Invalid("cursor", "Pass the `next` of an earlier page, unchanged.") from None
    found = list(rows[: paging.limit + 1])
    shown, cursor = found[: paging.limit], None
    if len(found) > paging.limit:
        position = [str(getattr(shown[-1], field)), str(shown[-1].pk)]
        cursor = base64.urlsafe_b64encode(json.dumps(position).encode()).decode()
    return {"items": render(shown), "next": cursor}


def once(request: Request, body: Body) -> Once:
    """The request's Idempotency-Key. A retry with a different `wait_seconds` is the same request."""
    # Secrets stay out, or the fingerprint would be a fast hash of one in the database.
    fields = body.model_dump(mode="json", exclude={"wait_seconds", "password", *SECRETS})
    params = json.dumps([request.get_full_path(), fields], sort_keys=True)
    return Once(
        request.auth, request.headers.get("Idempotency-Key"), hashlib.sha256(params.encode()).hexdigest()
    )
