"""Whether a session may run. Asked when it is made, and afresh before every resume."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from runtimes.drivers import DRIVERS, with_defaults
from runtimes.guest.root_layer import PREVIOUS
from runtimes.protocol.records import Cause
from sessions.catalog import available
from sessions.catalog.available import Build, Catalog, Image
from sessions.core import access, sql
from sessions.core.errors import Forbidden, Invalid
from sessions.models import Member, RuntimeClass, Session, Tenant, TenantImage, User
from sessions.nodes import node

# The fields that give a session the current image, build and class, and why its memory goes.
Replacement = tuple[dict[str, Any], Cause | None]

_IS_MEMBER = "EXISTS (SELECT 1 FROM sandboxes_member WHERE tenant_id = tenant.id AND user_id = owner.id)"


def admit(tenant: Tenant, owner: User, runtime_class: str | None = None) -> None:
    """Reads the database again, since the objects may be older than a revocation."""
    found = sql.rows(
        f"""SELECT owner.is_active, {_IS_MEMBER}, CAST(tenant.runtime_classes AS TEXT)
        FROM sandboxes_tenant AS tenant LEFT JOIN sandboxes_user AS owner ON owner.id = %(owner)s
        WHERE tenant.id = %(tenant)s AND tenant.active""",
        tenant=tenant.pk,
        owner=owner.pk,
    )
    if not found:
        raise access.tenant_inactive(tenant)
    is_active, is_member, allowed = found[0]
    _judge(tenant, owner, runtime_class, is_active, is_member, json.loads(allowed or "null"))


def refusals_among(sessions: QuerySet[Session]) -> dict[UUID, Forbidden]:
    """What `admit` would say of each, in one query."""
    found = {}
    is_member = Exists(Member.objects.filter(tenant=OuterRef("tenant"), user=OuterRef("owner")))
    for session in sessions.select_related("tenant", "owner").annotate(is_member=is_member):
        tenant, owner = session.tenant, session.owner
        try:
            if not tenant.active:
                raise access.tenant_inactive(tenant)
            _judge(
                tenant,
                owner,
                session.runtime_class,
                owner.is_active,
                session.is_member,
                tenant.runtime_classes,
            )
        except Forbidden as refusal:
            found[session.pk] = refusal
    return found


def _judge(
    tenant: Tenant,
    owner: User,
    runtime_class: str | None,
    is_active: bool,
    is_member: bool,
    classes: list[str] | None,
) -> None:
    if not is_active:
        raise Forbidden(
            "owner_inactive",
            f"The session's owner, {owner.name}, has been deactivated. Its files are kept. "
            "The operator can activate them, or a manager can remove them and transfer their sessions.",
        )
    if not (owner.is_superuser or is_member):
        raise Forbidden(
            "owner_removed",
            f"The session's owner, {owner.name}, was removed from {tenant}. Its files are kept. "
            "A manager can transfer it to a member.",
        )
    if runtime_class:
        available.require_allowed(runtime_class, classes)


def readmit(session: Session) -> None:
    admit(session.tenant, session.owner, session.runtime_class)
    if session.expires_at and session.expires_at <= timezone.now():
        raise Forbidden("session_expired", "The session has expired.")


def require_unrevoked(image: Image, build: Build, offered: Catalog) -> None:
    """For a new session."""
    if image.revoked:
        others = ", ".join(each.name for each in offered.images if not each.revoked)
        advice = f"Choose another image: {others}." if others else "Ask them to replace or reinstate it."
        raise Forbidden(
            "image_revoked",
            f"The operator has revoked the image {image.name}, so no session can start on it. {advice}",
        )
    if build.revoked:
        raise Forbidden(
            "runtime_revoked",
            f"The operator has revoked {build.title}, so no session can start on it. "
            "Ask them to replace or reinstate it.",
        )


def _no_replacement(code: str, what: str) -> Forbidden:
    return Forbidden(
        code,
        f"The operator has revoked {what}, and there is no replacement yet. Nothing has been deleted. "
        "Ask them to reinstate it, or to replace it, which restarts the session with its files.",
    )


def replace_revoked(session: Session, offered: Catalog | None = None) -> Replacement:
    """It changes nothing unless the session's image or build was revoked, or its class was tightened."""
    revoked = {session.image_digest, session.runtime_build}.intersection(available.revoked_digests())
    if not revoked and not is_outdated(session.runtime_class, session.runtime, available.stored_classes()):
        return {}, None
    offered = offered or available.current()
    chosen = offered.runtime_class(session.runtime_class)
    fields, build = chosen.for_a_session(), offered.build(chosen.driver)
    # Its charge was worked out with this.
    fields["runtime"]["overhead_mb"] = session.runtime.get("overhead_mb", chosen.overhead_mb)
    image = Image(session.image, session.image_digest, 0, revoked=session.image_digest in revoked)
    if not image.revoked:
        imported = TenantImage.objects.filter(digest=image.digest).exclude(digest="").exists()
        available.require_compatible(replace(image, imported=imported), chosen)
    else:
        # Its name may be gone from the node too.
        with suppress(Invalid):
            named = offered.image(session.image, None if chosen.withholds_root else session.tenant)
            image = image if named.build else named
    if image.revoked:
        raise _no_replacement("image_revoked", f"its image, {image.name}")
    if build.revoked:
        raise _no_replacement("runtime_revoked", f"its runtime, {build.title}")
    kind = "image" if session.image_digest in revoked else "runtime"
    reason, detail = f"{kind}_revoked", f"The operator revoked the {kind} that it was running on."
    if kind == "image" and DRIVERS[chosen.driver].writable_root:
        detail += f" What it had written outside its own folders is in /{PREVIOUS}."
    if revoked and root_is_in_snapshot(session):
        raise Forbidden(
            f"{kind}_revoked",
            f"The operator has revoked its {kind}, and what it has installed is only in its snapshot. "
            "To keep that, have the operator reinstate it, and suspend with `memory: false`. "
            "To give it up, add `force`.",
        )
    if not revoked:
        reason, detail = "class_changed", "The operator changed its runtime class."
    return fields | {"image_digest": image.digest, "runtime_build": build.digest}, Cause(reason, detail)


def root_is_in_snapshot(session: Session) -> bool:
    """True of one that has not started afresh since it had a version 1 volume."""
    if session.kept != Session.Kept.SNAPSHOT:
        return False
    if session.in_bucket and session.stored:
        return session.stored.root_is_in_memory
    return node.status_of(session).root_is_in_memory


def is_outdated(name: str, runtime: dict[str, Any], classes: list[RuntimeClass]) -> bool:
    """Whether a sandbox has other options than its class now, or root where the class has none."""
    for row in classes:
        if row.name == name:
            options = with_defaults(row.driver, runtime.get("options", {}))
            return options != with_defaults(row.driver, row.options) or (
                runtime.get("allow_root", True) and not row.allow_root
            )
    return False


def no_longer_admitted(states: tuple[str, ...], ids: tuple[UUID, ...] = (), node: str = "") -> set[UUID]:
    """The ids of the sessions in these states, or of these among them, that may not run as they are."""
    standings = sql.rows(
        f"""SELECT sandbox.id, tenant.active AND owner.is_active AND (owner.is_superuser OR {_IS_MEMBER}),
            CAST(tenant.runtime_classes AS TEXT), runtime_class, CAST(runtime AS TEXT),
            image_digest, runtime_build
        FROM sandboxes_session AS sandbox
        JOIN sandboxes_tenant AS tenant ON tenant.id = sandbox.tenant_id
        JOIN sandboxes_user AS owner ON owner.id = sandbox.owner_id
        WHERE state IN %(states)s {"AND sandbox.id IN %(ids)s" if ids else ""}
            {"AND sandbox.node_id = %(node)s" if node else ""}""",
        node=node,
        states=states,
        ids=ids,
    )
    revoked, classes = set(available.revoked_digests()), available.stored_classes()
    return {
        UUID(str(key))
        for key, stands, allowed, name, runtime, *digests in standings
        if not stands
        or name not in available.classes_open_to(json.loads(allowed or "null"))
        or not revoked.isdisjoint(digests)
        or is_outdated(name, json.loads(runtime), classes)
    }
