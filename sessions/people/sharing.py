"""Letting other members of a session's tenant watch or control it."""

from django.db import transaction
from django.db.models import QuerySet
from guardian.shortcuts import assign_perm

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, TooMany
from sessions.models import Session, Share

MAX_SHARES = 100
LEVELS = ("watch", "control")


def shares_of(session: Session) -> QuerySet[Share]:
    """The shares of a session that `access.session_for` returned."""
    return session.shares.select_related("user", "permission")


@transaction.atomic
def share_session(session: Session, username: str, level: str, *, actor: Actor) -> Share:
    """Give a member `level`, in place of any that they had."""
    # A share made while its member is being removed would come back to life if they joined again.
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    session = access.session_for(actor, session.id, need=access.Can.OWN)
    if level not in LEVELS:
        raise Invalid("access", "Choose watch or control.")
    user = access.member_for(session.tenant, username).user
    if user == session.owner:
        raise Invalid("username", f"{user.name} owns this session already.")
    earlier = shares_of(session).filter(user=user).first()
    if earlier and earlier.access == level:
        return earlier
    if earlier:
        earlier.delete()
    elif session.shares.count() >= MAX_SHARES:
        raise TooMany("too_many_shares", f"A session may have at most {MAX_SHARES} shares. Remove one first.")
    assign_perm(f"{level}_session", user, session)
    narrows = earlier is not None and level == "watch"
    event = audit.record("share_granted", session, actor=actor, username=user.name, access=level)
    if narrows:
        hooks.announce_authority(event)
    return shares_of(session).get(user=user)


@transaction.atomic
def unshare_session(session: Session, username: str, *, actor: Actor) -> None:
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    session = access.session_for(actor, session.id, need=access.Can.OWN)
    user = access.member_for(session.tenant, username).user
    deleted, _ = session.shares.filter(user=user).delete()
    if not deleted:
        raise access.not_found("share")
    event = audit.record("share_removed", session, actor=actor, username=user.name)
    hooks.announce_authority(event)
