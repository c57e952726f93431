"""The guarded look-ups. Pages, REST and websockets get every object here.

What the actor may not see is refused in the same words as what does not exist.
"""

import enum
import uuid

from django.db.models import Q, QuerySet

from sessions.core import locks, slots
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Invalid, NotFound, Refusal
from sessions.core.lookups import Lookup
from sessions.models import Command, EgressRule, Event, Member, Role, Session, Share, Tenant, Terminal

_SESSION = Lookup(Session, "id", related=("tenant", "owner"))
_TENANT = Lookup(Tenant, "id")
_MEMBER = Lookup(Member, "tenant", "user", related=("user",))


class Can(enum.IntEnum):
    """What an actor may do to a session. Each level includes those before it."""

    WATCH = 1  # See its state, commands, screens and events.
    CONTROL = 2  # Run, type, use files, suspend and resume.
    OWN = 3  # Change, share and delete it.


def not_found(thing: str) -> NotFound:
    return NotFound("not_found", f"No such {thing}.")


def tenant_inactive(tenant: Tenant) -> Forbidden:
    return Forbidden(
        "tenant_inactive",
        f"The operator has deactivated the tenant {tenant}. Its sessions are suspended, and nothing is "
        "deleted. Ask the operator to activate it again.",
    )


def _inactive_tenants(actor: Actor) -> QuerySet[Tenant]:
    if actor.is_operator or actor.user is None:
        return Tenant.objects.none()
    tenants = actor.user.inactive_tenants
    return tenants.filter(pk=actor.only_tenant_id) if actor.only_tenant_id else tenants


def out_of_reach(actor: Actor, thing: str) -> Refusal:
    """For a look-up across the actor's tenants. It depends on the actor alone, so it gives no id away."""
    if not (inactive := list(_inactive_tenants(actor))):
        return not_found(thing)
    if not memberships_of(actor).exists():
        return tenant_inactive(inactive[0])
    names = ", ".join(tenant.slug for tenant in inactive)
    return NotFound(
        "not_found", f"No such {thing} in your active tenants. The operator has deactivated {names}."
    )


def parse_id(text: str | uuid.UUID, thing: str) -> uuid.UUID:
    try:
        return uuid.UUID(str(text))
    except ValueError:
        raise not_found(thing) from None


def require_operator(actor: Actor) -> None:
    if not actor.is_operator:
        raise Forbidden("operator_required", "Only the operator may do this.")


def memberships_of(actor: Actor) -> QuerySet[Member]:
    members = Member.objects.filter(user=actor.user, user__is_active=True, tenant__active=True)
    return members.filter(tenant_id=actor.only_tenant_id) if actor.only_tenant_id else members


def take_slot(actor: Actor) -> None:
    """Count the current request against the actor's tenant, or refuse it."""
    if not (slot := slots.current.get()) or slot.taken:
        return
    if actor.only_tenant_id or actor.is_operator:
        slot.take([actor.only_tenant_id or slots.OPERATOR])
    else:
        slot.take(list(memberships_of(actor).values_list("tenant_id", flat=True)) or [slots.NO_TENANT])


def _managed_tenant_ids(actor: Actor) -> QuerySet[Member, dict[str, int]]:
    return memberships_of(actor).filter(role=Role.MANAGER).values("tenant_id")  # type: ignore[return-value]


def manages(actor: Actor, tenant: Tenant) -> bool:
    return actor.is_operator or _managed_tenant_ids(actor).filter(tenant=tenant).exists()


def tenants_for(actor: Actor) -> QuerySet[Tenant]:
    if actor.is_operator:
        return Tenant.objects.all()
    return Tenant.objects.filter(id__in=memberships_of(actor).values("tenant_id"))


def tenant_for(actor: Actor, slug: str | None, *, manage: bool = False) -> Tenant:
    """The named tenant or, with no slug, the only one that the actor can mean."""
    if slug:
        found = list(tenants_for(actor).filter(slug=slug))
    else:
        found = list(tenants_for(actor)[:2])
        if len(found) > 1:
            raise Invalid("tenant", "Name the tenant with ?tenant=.", code="tenant_required")
    if not found:
        inactive = _inactive_tenants(actor).filter(Q(slug=slug) if slug else Q()).first()
        raise tenant_inactive(inactive) if inactive else not_found("tenant")
    if manage and not manages(actor, found[0]):
        raise Forbidden("manager_required", f"Only a manager of {found[0]} may do this.")
    return found[0]


def member_for(tenant: Tenant, username: str) -> Member:
    """A member of a tenant that `tenant_for` returned."""
    members = tenant.members.select_related("user", "tenant")
    if member := members.filter(user__username__in=[username, f"{tenant.slug}/{username}"]).first():
        return member
    raise not_found("member")


def sessions_for(actor: Actor) -> QuerySet[Session]:
    sessions = Session.objects.select_related("tenant", "owner")
    if actor.is_operator:
        return sessions
    if actor.only_tenant_id:
        # Implied below, but only with this can the database read the newest from its index.
        sessions = sessions.filter(tenant_id=actor.only_tenant_id)
    shared = Share.objects.filter(user=actor.user).values("content_object_id")
    return sessions.filter(
        Q(owner=actor.user) | Q(id__in=shared) | Q(tenant_id__in=_managed_tenant_ids(actor)),
        tenant_id__in=memberships_of(actor).values("tenant_id"),
    )


def level_of(actor: Actor, session: Session) -> Can:
    """What the actor may do to a session that `sessions_for` lets them see."""
    return Can.OWN if session.owner == actor.user else _granted_level(actor, session) or Can.WATCH


def _granted_level(actor: Actor, session: Session) -> Can | None:
    """None for exactly the sessions that `sessions_for` leaves out."""
    if actor.is_operator or actor.user is None:
        return Can.OWN
    if actor.only_tenant_id not in (None, session.tenant_id) or not session.tenant.active:
        return None
    member = _MEMBER.find(session.tenant_id, actor.user.pk)
    if member is None or not member.user.is_active:
        return None
    if session.owner_id == member.user_id or member.role == Role.MANAGER:
        return Can.OWN
    shared = set(session.shares.filter(user=actor.user).values_list("permission__codename", flat=True))
    if not shared:
        return None
    return Can.CONTROL if "control_session" in shared else Can.WATCH


def session_for(actor: Actor, session_id: str | uuid.UUID, *, need: Can) -> Session:
    session = _SESSION.find(parse_id(session_id, "session"))
    if session is None or (level := _granted_level(actor, session)) is None:
        raise out_of_reach(actor, "session")
    if level < need:
        if need is Can.OWN:
            raise Forbidden("owner_required", "Only the session's owner or a manager may do this.")
        raise Forbidden("control_required", "You may only watch this session. Ask its owner for control.")
    return session


def command_for(actor: Actor, session_id: str | uuid.UUID, command_id: str, *, need: Can) -> Command:
    session = session_for(actor, session_id, need=need)
    if command := session.commands.filter(id=parse_id(command_id, "command")).first():
        return command
    raise not_found("command")


def terminal_for(
    actor: Actor, session_id: str | uuid.UUID | None, terminal_id: str, *, need: Can
) -> Terminal:
    """A terminal of the given session or, where a route names none, of any that the actor may see."""
    terminals = Terminal.objects.filter(id=parse_id(terminal_id, "terminal"))
    if session_id is None:
        visible = terminals.filter(session__in=sessions_for(actor))
        session_id = visible.values_list("session_id", flat=True).first()
        if session_id is None:
            raise out_of_reach(actor, "terminal")
    session = session_for(actor, session_id, need=need)
    if terminal := terminals.filter(session=session).first():
        terminal.session = session
        return terminal
    raise not_found("terminal")


def rule_for(actor: Actor, rule_id: str) -> EgressRule:
    rules = EgressRule.objects.filter(tenant__in=tenants_for(actor)).select_related("tenant")
    if rule := rules.filter(id=parse_id(rule_id, "rule")).first():
        return rule
    raise out_of_reach(actor, "rule")


def events_for(actor: Actor) -> QuerySet[Event]:
    events = Event.objects.select_related("tenant")
    if actor.is_operator:
        return events
    return events.filter(Q(tenant_id__in=_managed_tenant_ids(actor)) | Q(session__in=sessions_for(actor)))


def require_raw_exports(session: Session) -> None:
    """Guards every way of taking exact bytes out of a sandbox."""
    if session.tenant.exports != Tenant.Exports.OPEN:
        raise Forbidden(
            "review_required",
            f"The tenant {session.tenant} does not let raw bytes leave a sandbox without review. "
            "Read them as text instead, or ask the operator to set its exports to open.",
        )


def tenant_by_id(tenant_id: int) -> Tenant:
    """As it now stands. It checks nobody's access."""
    if current := _TENANT.find(tenant_id):
        return current
    raise not_found("tenant")


def lock_tenant(tenant: Tenant) -> Tenant:
    """The tenant as it now stands, held until the transaction ends so that counts within it stay true."""
    locks.hold(locks.tenant(tenant.pk))
    return tenant_by_id(tenant.pk)


def require_manager(actor: Actor, tenant: Tenant) -> None:
    tenant_for(actor, tenant.slug, manage=True)
