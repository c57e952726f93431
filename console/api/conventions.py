"""Helpers for every route: the caller, strict bodies, pagination and idempotency keys."""

import base64
import hashlib
import json
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Generic, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import F, Model, Q, QuerySet
from django.http import HttpRequest
from ninja import Schema
from pydantic import BaseModel, ConfigDict, Field

from console.api.parsing import refuse_unstorable
from sessions.core import validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once
from sessions.egress.kinds import SECRETS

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
            position = json.loads(base64.urlsafe_b64decode(paging.cursor))
            value, key = (_value_for(rows, *pair) for pair in zip((field, "pk"), position, strict=True))
        except (ValueError, TypeError, RecursionError, ValidationError, Invalid):
            raise Invalid("cursor", "Pass the `next` of an earlier page, unchanged.") from None
        rows = rows.filter(Q(**{f"{field}__{after}": value}) | Q(**{field: value, f"pk__{after}": key}))
    found = list(rows[: paging.limit + 1])
    shown, cursor = found[: paging.limit], None
    if len(found) > paging.limit:
        position = [str(getattr(shown[-1], field)), str(shown[-1].pk)]
        cursor = base64.urlsafe_b64encode(json.dumps(position).encode()).decode()
    return {"items": render(shown), "next": cursor}


def _value_for(rows: QuerySet[Any], name: str, text: object) -> Any:
    """A part of a cursor, as its column can hold it. Otherwise the query would fail only when it runs."""
    refuse_unstorable(text := str(text), "cursor")
    column = F(name).resolve_expression(rows.all().query).output_field
    if isinstance(value := column.to_python(text), int):
        column.run_validators(value)
    return validation.utc("cursor", value) if isinstance(value, datetime) else value


def once(request: Request, body: Body) -> Once:
    """The request's Idempotency-Key. A retry with a different `wait_seconds` is the same request."""
    # Secrets stay out, or the fingerprint would be a fast hash of one in the database.
    fields = body.model_dump(mode="json", exclude={"wait_seconds", "password", *SECRETS})
    params = json.dumps([request.get_full_path(), fields], sort_keys=True)
    return Once(
        request.auth, request.headers.get("Idempotency-Key"), hashlib.sha256(params.encode()).hexdigest()
    )
