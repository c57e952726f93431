"""The guarded look-ups of templates. Each member has their own names, and a tenant has its shared ones."""

import re
import uuid
from contextlib import suppress

from django.db.models import Q, QuerySet

from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Forbidden, Invalid, NotFound
from sessions.models import Role, Template, Tenant

State = Template.State

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")


def as_id(text: str) -> uuid.UUID | None:
    with suppress(ValueError):
        if str(found := uuid.UUID(text)) == text.lower():
            return found
    return None


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise Invalid(
            "name", "Use 1 to 100 lower-case letters, digits and . _ -, starting with a letter or a digit."
        )
    if as_id(name):
        raise Invalid("name", "It may not be a UUID, which would be taken for a template's id.")
    return name


def templates_for(actor: Actor) -> QuerySet[Template]:
    found = Template.objects.select_related("tenant", "maker", "checkpoint", "job__session")
    if actor.is_operator:
        return found
    memberships = access.memberships_of(actor)
    managed = memberships.filter(role=Role.MANAGER).values("tenant_id")
    return found.filter(
        Q(maker=actor.user) | Q(shared=True) | Q(tenant_id__in=managed),
        tenant_id__in=memberships.values("tenant_id"),
    )


def template_by_id(actor: Actor, template_id: str | uuid.UUID) -> Template:
    if template := templates_for(actor).filter(pk=access.parse_id(template_id, "template")).first():
        return template
    raise access.out_of_reach(actor, "template")


def _named(actor: Actor, tenant: Tenant, name: str) -> list[Template]:
    """Newest first."""
    key = Q(pk=found) if (found := as_id(name)) else Q(name=name)
    return list(templates_for(actor).filter(key, tenant=tenant).order_by("-created_at"))


def template_for(
    actor: Actor, tenant: Tenant, name: str, *, maker: str | None = None, prefer_ready: bool = False
) -> Template:
    """By id or by name: the newest of the actor's own, else the shared one, else the only member's."""
    found = [each for each in _named(actor, tenant, name) if maker in (None, each.maker.name)]
    if not found:
        raise NotFound("not_found", "No such template. It may have been replaced or deleted.")
    makers = (
        {each.maker for each in found if each.maker == actor.user}
        or {each.maker for each in found if each.shared}
        or {each.maker for each in found}
    )
    if len(makers) > 1:
        raise Invalid("maker", f"Several members have a template called {name}. Name one with ?maker=.")
    versions = [each for each in found if each.maker in makers]
    return next((each for each in versions if prefer_ready and each.state == State.READY), versions[0])


def serving(actor: Actor, tenant: Tenant, name: str) -> Template | None:
    """What a name gives the actor's sessions: their own template, else the shared one.

    Never another's private one, or a member could have a manager's sessions run their code.
    """
    ready = [each for each in _named(actor, tenant, name) if each.state == State.READY]
    own = [each for each in ready if each.maker == actor.user or as_id(name)]
    return next(iter(own or [each for each in ready if each.shared]), None)


def to_start(actor: Actor, tenant: Tenant, name: str) -> Template:
    if template := serving(actor, tenant, name):
        return template
    for each in _named(actor, tenant, name):
        if each.maker == actor.user or as_id(name):
            standing = "is still being built" if each.state == State.BUILDING else "failed to build"
            raise Conflict("template_not_ready", f"The template {each} {standing}.")
    raise Invalid(
        "template",
        f"You have no template called {name[:100]!r}, and none is shared. "
        "A shared one that was replaced must be shared again by a manager.",
    )


def may_change(actor: Actor, template: Template) -> bool:
    """Replace it, delete it, and read its log."""
    return template.maker == actor.user or access.manages(actor, template.tenant)


def require_may_change(actor: Actor, template: Template) -> None:
    if not may_change(actor, template):
        raise Forbidden(
            "owner_required",
            f"The template {template} is {template.maker.name}'s. Only they or a manager may replace it, "
            "delete it or read its log.",
        )
