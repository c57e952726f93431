"""Egress rules and denied connections."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core.access import Can, rule_for, session_for, tenant_for
from sessions.egress import allowances, egress_rules, packages
from sessions.models import Denial, EgressRule

router = Router(tags=["Egress"])


class NewRule(Body):
    host: str | None = Field(
        None, description="A name or an address. `*.example.com` covers every name below it."
    )
    port: int | None = Field(None, description="By default, 80 and 443.")
    preset: Literal["packages"] | None = Field(
        None, description="The hosts that this machine's pip, npm and apt use."
    )
    methods: list[str] | None = Field(None, description="By default, any. A websocket needs `WEBSOCKET`.")
    paths: list[str] | None = Field(
        None, description="By default, any. `*` is one segment, and `**` any number."
    )
    private: bool = Field(False, description="Operator only. Allows private and local addresses.")


class Allow(Body):
    scope: Literal["once", "always"] = Field(
        description="`once` is for that session, within ten minutes. `always` adds a rule."
    )
    private: bool = Field(False, description="Operator only. Allows private and local addresses.")


class AllowedOut(Schema):
    rule: UUID | None = Field(description="For `always`.")
    expires_at: datetime | None = Field(description="For `once`.")


class RuleOut(Schema):
    id: UUID
    tenant: str
    host: str | None
    port: int | None
    preset: str | None
    hosts: list[str] = Field(description="Every host that the rule allows.")
    methods: list[str] = Field(description="Empty means any. The preset also allows npm's audit.")
    paths: list[str]
    private: bool
    created_by: str
    created_at: datetime


class DenialOut(Schema):
    id: int
    tenant: str
    session: UUID
    owner: str
    host: str = Field(description="`*` groups further hosts when there are too many to list.")
    port: int
    reason: str = Field(description=", ".join(egress_rules.REASONS))
    detail: str
    method: str | None = Field(description="For `not_permitted`, as are the next three.")
    path: str | None
    rule: UUID | None = Field(description="The rule that came closest.")
    credential: str | None = Field(description="The credential whose own limits refused the request.")
    count: int
    first_at: datetime
    last_at: datetime


def _describe_rule(rule: EgressRule) -> dict[str, Any]:
    host, port = (None, None) if rule.preset else rule.destinations[0]
    return vars(rule) | {
        "tenant": rule.tenant.slug,
        "host": host,
        "port": port,
        "preset": rule.preset or None,
        "hosts": rule.hosts,
        "methods": packages.DOWNLOAD_METHODS if rule.preset else rule.methods,
    }


def _describe_denial(denial: Denial) -> dict[str, Any]:
    session = denial.session
    ownership = {"tenant": session.tenant.slug, "session": session.id, "owner": session.owner.name}
    request = {name: getattr(denial, name) or None for name in ("method", "path", "credential")}
    detail = denial.explanation or egress_rules.REASONS[denial.reason]
    return vars(denial) | ownership | request | {"detail": detail}


@router.post("/egress-rules", response={201: RuleOut}, openapi_extra=IDEMPOTENT)
def add_rule(request: Request, body: NewRule, tenant: str | None = None) -> Status[Any]:
    """Managers only. Running sessions get it at once. A preset with private mirrors needs `private`."""
    found = tenant_for(request.auth, tenant, manage=True)
    rule = egress_rules.add_rule(found, actor=request.auth, once=once(request, body), **body.model_dump())
    return Status(201, _describe_rule(rule))


@router.get("/egress-rules", response=Page[RuleOut])
def list_rules(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    rules = egress_rules.rules_of(tenant_for(request.auth, tenant))
    return page_of(rules, paging, lambda rows: [_describe_rule(rule) for rule in rows])


@router.delete("/egress-rules/{rule_id}", response={204: None})
def remove_rule(request: Request, rule_id: str) -> Status[None]:
    """Managers only; a private rule needs the operator. Closes connections that only this rule allowed."""
    egress_rules.remove_rule(rule_for(request.auth, rule_id), actor=request.auth)
    return Status(204, None)


@router.get("/egress-denials", response=Page[DenialOut])
def list_denials(
    request: Request, paging: Query[Paging], tenant: str | None = None, session: str | None = None
) -> dict[str, Any]:
    """Lists denied connections of the sessions that you can see, newest first."""
    denials = egress_rules.denials_for(request.auth)
    if tenant:
        denials = denials.filter(session__tenant=tenant_for(request.auth, tenant))
    if session:
        denials = denials.filter(session=session_for(request.auth, session, need=Can.WATCH))
    return page_of(
        denials, paging, lambda rows: [_describe_denial(denial) for denial in rows], order="-last_at"
    )


@router.post("/egress-denials/{denial_id}/allow", response=AllowedOut)
def allow_denial(request: Request, denial_id: str, body: Allow) -> dict[str, Any]:
    """Managers only. Allows the denied method and path, or the host and port if the denial has none."""
    denial = allowances.denial_for(request.auth, denial_id)
    if body.scope == "once":
        allowance = allowances.allow_once(denial, actor=request.auth, private=body.private)
        return {"rule": None, "expires_at": allowance.expires_at}
    rule = allowances.allow_always(denial, actor=request.auth, private=body.private)
    return {"rule": rule.id, "expires_at": None}
