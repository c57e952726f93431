"""The caller, and people's accounts."""

from datetime import datetime
from typing import Any
from uuid import UUID

from ninja import Query, Router, Schema
from pydantic import Field

from console.api.conventions import Body, Page, Paging, Request, page_of
from sessions import users
from sessions.models import User

router = Router(tags=["Users"])


class Me(Schema):
    username: str
    operator: bool
    service: bool
    tenant: str | None = Field(description="Null for an operator token, as are `role` and `exports`.")
    role: str | None
    exports: str | None
    token_id: UUID


class UserChange(Body):
    active: bool | None = Field(
        None, description="False refuses them everywhere and suspends their sessions."
    )
    password: str | None = None


class UserOut(Schema):
    username: str
    active: bool = Field(validation_alias="is_active")
    operator: bool = Field(validation_alias="is_superuser")
    created_at: datetime = Field(validation_alias="date_joined")


@router.get("/me", response=Me)
def get_me(request: Request) -> dict[str, Any]:
    """Whom the token acts as."""
    token = request.auth.token
    assert token is not None
    member = token.member
    return {
        "username": token.user.name,
        "operator": request.auth.is_operator,
        "service": token.user.is_service,
        "tenant": member and member.tenant.slug,
        "role": member and member.role,
        "exports": member and member.tenant.exports,
        "token_id": token.id,
    }


@router.get("/users", response=Page[UserOut])
def list_users(request: Request, paging: Query[Paging]) -> dict[str, Any]:
    """For the operator: every person, in any tenant or none."""
    return page_of(users.people_for(request.auth), paging, order="id")


@router.get("/users/{username}", response=UserOut)
def get_user(request: Request, username: str) -> User:
    """For the operator."""
    return users.person_for(request.auth, username)


@router.patch("/users/{username}", response=UserOut)
def change_user(request: Request, username: str, body: UserChange) -> User:
    """For the operator."""
    user = users.person_for(request.auth, username)
    users.change_user(user, actor=request.auth, **body.model_dump())
    return user
