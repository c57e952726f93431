"""The presets for common services, and testing a credential."""

from typing import Any

from ninja import Router, Schema
from pydantic import Field

from console.api.conventions import Body, Request
from sessions.core.access import tenant_for
from sessions.egress import credentials, presets, probes

router = Router(tags=["Credentials"])


class CredentialPresetOut(Schema):
    name: str
    title: str
    kind: str
    advice: str
    asks: list[str] = Field(description="The fields to give with it. Some may be optional.")
    defaults: dict[str, Any] = Field(description="The fields that it fills in, unless you give them.")


class CredentialPresets(Schema):
    items: list[CredentialPresetOut]


class CredentialTest(Body):
    path: str = Field("", description="A path to GET. `$VARIABLE` in it stands for the secret.")
    host: str = Field("", description="With `path`. Default: the first of its `hosts`.")
    header: str = Field("", description="With `path`: the header for the secret. Default: a bearer token.")


class CredentialTestOut(Schema):
    works: bool
    detail: str
    status: int | None = Field(description="The server's, if it answered the request.")
    reason: str | None = Field(description="As a denial has it, if the request was not sent or not answered.")


@router.get("/credential-presets", response=CredentialPresets)
def list_credential_presets(request: Request) -> dict[str, Any]:
    """For `preset` in a new credential."""
    return {"items": list(presets.PRESETS.values())}


@router.post("/credentials/{name}/test", response=CredentialTestOut)
def probe_credential(
    request: Request,
    name: str,
    body: CredentialTest | None = None,
    tenant: str | None = None,
    owner: str | None = None,
) -> probes.Outcome:
    """Without `path`, sends its preset's harmless request, or fetches a token. A session's checks apply."""
    found = credentials.credential_for(request.auth, tenant_for(request.auth, tenant), name, owner=owner)
    return probes.run_test(found, actor=request.auth, **(body.model_dump() if body else {}))
