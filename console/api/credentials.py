"""Credentials. No route returns a secret."""

from datetime import datetime
from typing import Any, Literal

from ninja import Query, Router, Schema, Status
from pydantic import BaseModel, Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core.access import tenant_for
from sessions.egress import credentials, egress_rules, preset_credentials
from sessions.egress.kinds import OPTIONS
from sessions.models import Credential

router = Router(tags=["Credentials"])


class KindFields(BaseModel):
    """The public fields of each kind. An empty value clears an optional one."""

    token_url: str | None = Field(None, description="For `oauth2` and `jwt`.")
    scope: str | None = Field(None, description="For `oauth2` and `jwt`.")
    audience: str | None = Field(None, description="For `oauth2`, and `jwt`, whose default is `token_url`.")
    key_id: str | None = Field(None, description="For `oauth2` and `jwt`: the `kid` of `private_key`.")
    client_id: str | None = Field(None, description="For `oauth2`.")
    resource: str | None = Field(None, description="For `oauth2`.")
    client_auth: str | None = Field(
        None, description="For `oauth2`: `basic`, `body` or `private_key_jwt`. Default: try the first two."
    )
    issuer: str | None = Field(None, description="For `jwt`.")
    subject: str | None = Field(None, description="For `jwt`.")
    app_id: str | int | None = Field(None, description="For `github_app`.")
    installation_id: str | int | None = Field(None, description="For `github_app`.")
    api_url: str | None = Field(None, description="For `github_app` on GitHub Enterprise.")
    repositories: list[str] | None = Field(None, description="For `github_app`. Default: all that it has.")
    permissions: dict[str, str] | None = Field(
        None, description="For `github_app`. Default: all that it has."
    )
    access_key_id: str | None = Field(None, description="For `aws`.")
    role_arn: str | None = Field(None, description="For `aws`: a role to assume.")
    external_id: str | None = Field(None, description="For `aws`, if the role requires one.")
    region: str | None = Field(None, description="For `aws`.")
    allowed_secret_calls: list[str] | None = Field(
        None, description="For `aws`: calls that may return a real key, such as `ecr:GetAuthorizationToken`."
    )


class CredentialChanges(Body, KindFields):
    hosts: list[str] | None = Field(
        None,
        description="`host` or `host:port`, over TLS. `http://host` needs a `private` rule for that host.",
    )
    username: str | None = Field(None, description="The user name that git sends with the secret.")
    shared: bool | None = Field(None, description="Managers only. Any session of the tenant may use it.")
    swap_in: list[Literal["header", "query", "path"]] | None = Field(
        None, description="Where in a request the placeholder is replaced. Default: `header`."
    )
    methods: list[str] | None = Field(None, description="The methods that may carry it. Empty means any.")
    paths: list[str] | None = Field(
        None, description="The paths that may carry it: `*` is one segment, `**` any number. Empty means any."
    )
    secret: str | None = Field(None, description="For `static`.")
    client_secret: str | None = Field(None, description="For `oauth2`.")
    refresh_token: str | None = Field(None, description="Without one, the client credentials grant is used.")
    private_key: str | None = Field(
        None, description="In PEM. For `github_app`, `jwt` and `private_key_jwt`."
    )
    secret_access_key: str | None = Field(None, description="For `aws`.")


class NewCredential(CredentialChanges):
    preset: str | None = Field(
        None, description="One of `GET /credential-presets`. It fills in other fields."
    )
    add_rules: bool = Field(
        True, description="With `preset`, for a manager: add a rule for each of its hosts that has none."
    )
    name: str | None = Field(None, description="Required without `preset`.")
    env: str | None = Field(
        None, description="The variable that holds the placeholder. `aws` and `github_app` have a default."
    )
    kind: Literal["static", "oauth2", "aws", "github_app", "jwt"] | None = Field(
        None, description="Default: the preset's, or `static`."
    )


class CredentialOut(Schema, KindFields):
    name: str
    tenant: str
    owner: str
    shared: bool
    kind: str
    preset: str | None
    env: str
    hosts: list[str]
    unallowed_hosts: list[str] = Field(description="Entries of `hosts` that no egress rule allows.")
    insecure_hosts: list[str] = Field(
        description="Entries of `hosts` with `http://` and no `private` rule. They are not sent the secret."
    )
    username: str
    swap_in: list[str]
    methods: list[str]
    paths: list[str]
    created_at: datetime
    last_used_at: datetime | None
    next_renewal_at: datetime | None = Field(
        description="While a session that has it is awake. A refresh token is also kept alive in sleep."
    )
    renewal_error: str | None
    renewal_stopped_at: datetime | None = Field(description="When renewal was found to have failed for good.")


def describe(found: list[Credential]) -> list[dict[str, Any]]:
    """The credentials must all belong to one tenant."""
    rules = egress_rules.in_force(found[0].tenant) if found else []
    plain = ("name", "shared", "kind", "env", "hosts", "username", "created_at", "last_used_at")
    limits = ("swap_in", "methods", "paths")
    return [
        {name: getattr(credential, name) for name in (*plain, *limits)}
        | {name: credential.options.get(name) for name in OPTIONS}
        | {
            "tenant": credential.tenant.slug,
            "preset": credential.preset or None,
            "owner": credential.owner.name,
            "next_renewal_at": credential.renew_at,
            "renewal_error": credential.renewal_error or None,
            "renewal_stopped_at": credential.renewal_stopped_at,
        }
        | {"unallowed_hosts": credentials.unallowed_hosts(credential, rules)}
        | {"insecure_hosts": credentials.insecure_hosts(credential, rules)}
        for credential in found
    ]


def _look_up(request: Request, name: str, tenant: str | None, owner: str | None) -> Credential:
    return credentials.credential_for(request.auth, tenant_for(request.auth, tenant), name, owner=owner)


@router.post("/credentials", response={201: CredentialOut}, openapi_extra=IDEMPOTENT)
def create_credential(request: Request, body: NewCredential, tenant: str | None = None) -> Status[Any]:
    """If it needs a token, the first is fetched at once, and `renewal_error` says if that failed."""
    fields = body.model_dump(exclude_none=True, exclude=None if body.preset else {"add_rules"})
    create = preset_credentials.create_from_preset if body.preset else credentials.create_credential
    created = create(tenant_for(request.auth, tenant), actor=request.auth, once=once(request, body), **fields)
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
    """Rotates a secret. Changing `hosts`, `token_url` or `api_url` needs the secrets again."""
    credential = _look_up(request, name, tenant, owner)
    return describe([credentials.change_credential(credential, actor=request.auth, **body.model_dump())])[0]


@router.post("/credentials/{name}/renew", response=CredentialOut)
def retry_renewal(request: Request, name: str, tenant: str | None = None, owner: str | None = None) -> Any:
    """If its renewal is failing, tries again now. `renewal_error` says if that failed too."""
    credential = _look_up(request, name, tenant, owner)
    return describe([credentials.retry_renewal(credential, actor=request.auth)])[0]


@router.delete("/credentials/{name}", response={204: None})
def revoke_credential(
    request: Request, name: str, tenant: str | None = None, owner: str | None = None
) -> Status[None]:
    """Running sessions lose it at once, and suspended ones before they wake."""
    credentials.revoke_credential(_look_up(request, name, tenant, owner), actor=request.auth)
    return Status(204, None)
