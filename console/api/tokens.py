"""Members' tokens, and the operator's."""

from datetime import datetime
from typing import Any
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import AwareDatetime, Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core import access
from sessions.models import Token
from sessions.people import tokens

router = Router(tags=["Tokens"])


class NewToken(Body):
    username: str | None = Field(None, description="The member that it acts as. By default, the caller.")
    name: str = Field("", description="What the token is for.")
    expires_at: AwareDatetime | None = Field(
        None, description="By default, when the caller's own token does."
    )


class TokenOut(Schema):
    id: UUID
    tenant: str | None
    username: str
    name: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None = Field(description="Accurate to a minute.")


class NewTokenOut(TokenOut):
    token: str | None = Field(description="The secret. It is given once: null on a repeated request.")


def _render(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "tenant": token.member.tenant.slug if token.member else None,
        "username": token.user.name,
        "name": token.name,
        "created_at": token.created_at,
        "expires_at": token.expires_at,
        "last_used_at": token.last_used_at,
    }


def _render_all(rows: list[Token]) -> list[dict[str, Any]]:
    return [_render(token) for token in rows]


@router.post("/tenants/{slug}/tokens", response={201: NewTokenOut}, openapi_extra=IDEMPOTENT)
def issue_token(request: Request, slug: str, body: NewToken) -> dict[str, Any]:
    """Anyone may issue their own token, a manager a service member's, and the operator any member's."""
    actor = request.auth
    member = access.member_for(access.tenant_for(actor, slug), body.username or actor.name)
    token, secret = tokens.issue_token(
        member, actor=actor, name=body.name, expires_at=body.expires_at, once=once(request, body)
    )
    return _render(token) | {"token": secret}


@router.get("/tenants/{slug}/tokens", response=Page[TokenOut])
def list_tokens(request: Request, slug: str, paging: Query[Paging]) -> dict[str, Any]:
    """Lists the tokens that the caller is allowed to issue."""
    tenant = access.tenant_for(request.auth, slug)
    return page_of(tokens.tokens_for(request.auth, tenant), paging, _render_all)


@router.delete("/tenants/{slug}/tokens/{token_id}", response={204: None})
def revoke_token(request: Request, slug: str, token_id: str) -> Status[None]:
    """Also closes the streams that were opened with the token."""
    token = tokens.token_for(request.auth, access.tenant_for(request.auth, slug), token_id)
    tokens.revoke_token(token, actor=request.auth)
    return Status(204, None)


@router.get("/operator-tokens", response=Page[TokenOut])
def list_operator_tokens(request: Request, paging: Query[Paging]) -> dict[str, Any]:
    """Operator only. Lists the tokens that `stockade token` created."""
    return page_of(tokens.tokens_for(request.auth, None), paging, _render_all)


@router.delete("/operator-tokens/{token_id}", response={204: None})
def revoke_operator_token(request: Request, token_id: str) -> Status[None]:
    """Operator only."""
    tokens.revoke_token(tokens.token_for(request.auth, None, token_id), actor=request.auth)
    return Status(204, None)
