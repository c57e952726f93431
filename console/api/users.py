"""The caller's identity, and user accounts."""

from datetime import datetime
from typing import Any
from uuid import UUID

from ninja import Query, Router, Schema
from pydantic import Field

from console.api.conventions import Body, Page, Paging, Request, page_of
from sessions.models import Tenant, User
from sessions.people import offboarding, users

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
    active: bool | None = Field(None, description="False locks them out and suspends their sessions.")
    password: str | None = None


class UserOut(Schema):
    username: str
    active: bool = Field(validation_alias="is_active")
    operator: bool = Field(validation_alias="is_superuser")
    created_at: datetime = Field(validation_alias="date_joined")


class ChangedUser(UserOut):
    left_without_manager: list[str] = Field(description="The tenants whose last active manager they were.")


class Offboarding(Body):
    transfer_to: dict[str, str] = Field(
        {}, max_length=1000, description="For each tenant's slug, the member who gets their sessions."
    )
    revoke_shared: bool = Field(False, description="Also revoke the credentials that they shared.")


class Held(Schema):
    tenant: str
    id: str
    name: str


class FootprintOut(Schema):
    memberships: list[Held] = Field(description="`name` is the role.")
    sessions: list[Held]
    tokens: list[Held]
    credentials: list[Held] = Field(description="Their own, which are revoked.")
    shared_credentials: list[Held]
    shares: list[Held] = Field(description="The sessions that are shared with them.")
    invitations: list[Held]
    only_manager_of: list[str]


@router.get("/me", response=Me)
def get_me(request: Request) -> dict[str, Any]:
    """Returns the user that the token acts as."""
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
    """Operator only. Lists every user, in any tenant or none."""
    return page_of(users.people_for(request.auth), paging, order="id")


@router.get("/users/{username}", response=UserOut)
def get_user(request: Request, username: str) -> User:
    """Operator only."""
    return users.person_for(request.auth, username)


def _changed(user: User, unmanaged: list[Tenant]) -> dict[str, Any]:
    return vars(user) | {"left_without_manager": [tenant.slug for tenant in unmanaged]}


@router.patch("/users/{username}", response=ChangedUser)
def change_user(request: Request, username: str, body: UserChange) -> dict[str, Any]:
    """Operator only. Deactivating ends their browser logins, sign-in links and invitations for good."""
    user = users.person_for(request.auth, username)
    return _changed(user, users.change_user(user, actor=request.auth, **body.model_dump()))


def _item(tenant: Tenant, key: object, name: str) -> dict[str, str]:
    return {"tenant": tenant.slug, "id": str(key), "name": name}


@router.get("/users/{username}/offboarding", response=FootprintOut)
def preview_offboarding(request: Request, username: str) -> dict[str, Any]:
    """Operator only. Lists what off-boarding this user would affect, without changing anything."""
    held = offboarding.footprint_of(users.person_for(request.auth, username), actor=request.auth)
    shared_sessions = [share.content_object for share in held.shares]
    return {
        "memberships": [_item(one.tenant, one.tenant.slug, one.role) for one in held.memberships],
        "sessions": [_item(one.tenant, one.id, one.name) for one in held.sessions],
        "tokens": [_item(one.member.tenant, one.id, one.name) for one in held.tokens if one.member],
        "credentials": [_item(one.tenant, one.id, one.name) for one in held.credentials if not one.shared],
        "shared_credentials": [_item(one.tenant, one.id, one.name) for one in held.credentials if one.shared],
        "shares": [_item(one.tenant, one.id, one.name) for one in shared_sessions],
        "invitations": [_item(one.tenant, one.id, one.note) for one in held.invitations],
        "only_manager_of": [tenant.slug for tenant in held.only_manager_of],
    }


@router.post("/users/{username}/offboarding", response=ChangedUser)
def offboard_user(request: Request, username: str, body: Offboarding) -> dict[str, Any]:
    """Operator only. Removes a user from every tenant, erases their password and deactivates them."""
    user = users.person_for(request.auth, username)
    return _changed(user, offboarding.offboard(user, actor=request.auth, **body.model_dump()))
