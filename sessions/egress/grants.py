"""Which credentials a session has."""

import hashlib
from collections import defaultdict
from uuid import UUID

from django.db.models import Q, QuerySet

from sessions.core import sql
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models import Credential, Grant, Session, Tenant, User

MAX_GRANTS = 32


def placeholder_of(grant: Grant, session: Session) -> str:
    """Always the same for a name, in a session and its copies, which have it in their memory.

    It is no secret: the lease of the session that sends it says what it stands for, if anything.
    """
    seed = session.placeholder_seed or session.pk
    return "stockade_" + hashlib.sha256(f"{seed.hex} {grant.name}".encode()).hexdigest()[:32]


def usable(grant: Grant, session: Session) -> Credential | None:
    """Its credential, unless that was revoked, is no longer shared, or the session has changed hands."""
    credential = grant.credential
    return (
        credential if credential and (credential.shared or credential.owner_id == session.owner_id) else None
    )


def names_of(session: Session, loaded: list[Grant] | None = None) -> tuple[list[str], list[str]]:
    """Those that it has, and those that were withdrawn. For a list, pass each session's grants."""
    grants = sorted(session.grants.all() if loaded is None else loaded, key=lambda grant: grant.name)
    held = [grant.name for grant in grants if usable(grant, session)]
    return held, [grant.name for grant in grants if grant.name not in held]


def failing(session: Session, grants: list[Grant]) -> list[str]:
    return sorted(grant.name for grant in grants if (held := usable(grant, session)) and held.renewal_error)


def own_and_shared(tenant: Tenant, user: User | None) -> dict[str, Credential]:
    """By name, and their own wins. With no user, only the shared ones."""
    own = Q(owner=user) if user else Q(pk=None)
    found = tenant.credentials.filter(own | Q(shared=True)).order_by("-shared")
    return {credential.name: credential for credential in found}


def grantable(session: Session, actor: Actor) -> dict[str, Credential]:
    """What the actor may give this session, by name. A manager cannot hand out another's own credential."""
    return own_and_shared(session.tenant, session.owner if actor.user == session.owner else None)


def set_grants(
    session: Session, names: list[str], *, actor: Actor, inherited: dict[str, Credential] | None = None
) -> None:
    """Give it exactly these. The caller holds the transaction, and records the change."""
    names = list(dict.fromkeys(names))
    if len(names) > MAX_GRANTS:
        raise Invalid("credentials", f"A session may have at most {MAX_GRANTS} credentials.")
    held = {grant.name: usable(grant, session) for grant in session.grants.select_related("credential")}
    offered, taken = (
        grantable(session, actor) | (inherited or {}),
        dict.fromkeys(session.env, "the session's env"),
    )
    session.grants.exclude(name__in=names).update(credential=None)
    for name in names:
        if (credential := held.get(name) or offered.get(name)) is None:
            raise Invalid("credentials", f"You have no credential called {name[:100]!r}, and none is shared.")
        if credential.env in taken:
            raise Invalid(
                "credentials", f"{name} and {taken[credential.env]} would both set {credential.env}."
            )
        taken[credential.env] = name
        session.grants.filter(env=credential.env, credential=None).exclude(name=name).delete()
        session.grants.update_or_create(
            name=name, defaults={"credential": credential, "env": credential.env, "told": False}
        )
    long_gone = (
        session.grants.filter(credential=None).order_by("-id").values_list("id", flat=True)[MAX_GRANTS:]
    )
    session.grants.filter(id__in=list(long_gone)).delete()


def inheritable(source: Session, *, actor: Actor) -> dict[str, Credential]:
    """Those that it has, and that the actor may give a copy. One of theirs with the same name is not one."""
    held = {grant.name: usable(grant, source) for grant in held_by(source.pk).order_by("id")}
    return {
        name: credential
        for name, credential in held.items()
        if credential and (credential.shared or credential.owner == actor.user)
    }


def held_by(session_id: UUID) -> QuerySet[Grant]:
    return Grant.objects.filter(session=session_id).select_related("credential")


def held_by_each(ids: tuple[UUID, ...]) -> defaultdict[UUID, list[Grant]]:
    found = defaultdict(list)
    for grant in sql.objects(Grant, "WHERE session_id IN %(ids)s", ids=ids).prefetch_related("credential"):
        found[grant.session_id].append(grant)
    return found


def has_any(session: Session) -> bool:
    return bool(sql.rows("SELECT 1 FROM sandboxes_grant WHERE session_id = %(id)s LIMIT 1", id=session.pk))


def take_withdrawals(session: Session) -> list[str]:
    """On a resume: the credentials that it has lost since the last one."""
    if not has_any(session):
        return []
    if lost := sorted(
        grant.name for grant in held_by(session.pk) if not (grant.told or usable(grant, session))
    ):
        session.grants.filter(name__in=lost).update(credential=None, told=True)
    return lost
