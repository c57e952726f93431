"""Credentials. No route returns a secret."""

from datetime import datetime
from typing import Any, Literal

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core.access import tenant_for
from sessions.egress import credentials, egress_rules
from sessions.models import Credential

router = Router(tags=["Credentials"])


class CredentialChanges(Body):
    hosts: list[str] | None = Field(
        None,
        description="`host` or `host:port`, over TLS. `http://host` needs a `private` rule for that host.",
    )
    username: str | None = Field(None, description="The user name that git sends with the secret.")
    shared: bool | None = Field(None, description="Managers only. Any session of the tenant may use it.")
    secret: str | None = Field(None, description="For `static`.")
    token_url: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    refresh_token: str | None = Field(None, description="Without one, the client credentials grant is used.")
    scope: str | None = None


class NewCredential(CredentialChanges):
    name: str
    env: str = Field(description="The variable that holds the placeholder.")
    kind: Literal["static", "oauth2"] = "static"


class CredentialOut(Schema):
    name: str
    tenant: str
    owner: str
    shared: bool
    kind: str
    env: str
    hosts: list[str]
    unallowed_hosts: list[str] = Field(description="Entries of `hosts` that no egress rule allows.")
    insecure_hosts: list[str] = Field(
        description="Entries of `hosts` with `http://` and no `private` rule. They are not sent the secret."
    )
    username: str
    token_url: str | None
    client_id: str | None
    scope: str | None
    created_at: datetime
    last_used_at: datetime | None
    next_renewal_at: datetime | None = Field(
        description="It is renewed only while a session that has it is awake."
    )
    renewal_error: str | None


def describe(found: list[Credential]) -> list[dict[str, Any]]:
    """The credentials must all belong to one tenant."""
    rules = egress_rules.in_force(found[0].tenant) if found else []
    plain = ("name", "shared", "kind", "env", "hosts", "username", "created_at", "last_used_at")
    return [
        {name: getattr(credential, name) for name in plain}
        | {
            name: getattr(credential, name) or None
            for name in ("token_url", "client_id", "scope", "renewal_error")
        }
        | {
            "tenant": credential.tenant.slug,
            "owner": credential.owner.name,
            "next_renewal_at": credential.renew_at,
        }
        | {"unallowed_hosts": credentials.unallowed_hosts(credential, rules)}
        | {"insecure_hosts": credentials.insecure_hosts(credential, rules)}
        for credential in found
    ]


def _look_up(request: Request, name: str, tenant: str | None, owner: str | None) -> Credential:
    return credentials.credential_for(request.auth, tenant_for(request.auth, tenant), name, owner=owner)


@router.post("/credentials", response={201: CredentialOut}, openapi_extra=IDEMPOTENT)
def create_credential(request: Request, body: NewCredential, tenant: str | None = None) -> Status[Any]:
    """For `oauth2` a first token is fetched at once, and `renewal_error` says if that failed."""
    created = credentials.create_credential(
        tenant_for(request.auth, tenant), actor=request.auth, once=once(request, body), **body.model_dump()
    )
    return Status(201, describe([created])[0])


@router.get("/credentials", response=Page[CredentialOut])
def list_credentials(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    """Your own and the shared ones. A manager sees all of the tenant's."""
    return page_of(
        credentials.credentials_for(request.auth, tenant_for(request.auth, tenant)), paging, describe
    )


@router.get("/credentials/{name}", response=CredentialOut)
def get_credential(request: Request, name: str, tenant: str | None = None, owner: str | None = None) -> Any:
    return describe([_look_up(request, name, tenant, owner)])[0]


@router.patch("/credentials/{name}", response=CredentialOut)
def change_credential(
    request: Request, name: str, body: CredentialChanges, tenant: str | None = None, owner: str | None = None
) -> dict[str, Any]:
    """Rotates a secret. Changing `hosts` or `token_url` drops the stored secrets, so send them again."""
    credential = _look_up(request, name, tenant, owner)
    return describe([credentials.change_credential(credential, actor=request.auth, **body.model_dump())])[0]


@router.delete("/credentials/{name}", response={204: None})
def revoke_credential(
    request: Request, name: str, tenant: str | None = None, owner: str | None = None
) -> Status[None]:
    """Running sessions lose it at once, and suspended ones before they wake."""
    credentials.revoke_credential(_look_up(request, name, tenant, owner), actor=request.auth)
    return Status(204, None)
