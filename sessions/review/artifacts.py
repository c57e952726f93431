"""Who may see, review and download artifacts. Every preview, decision and download is audited."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runtimes.terminal.safe_text import label
from sessions.capacity import storage
from sessions.content import blobs, erasing, transfers
from sessions.core import access, audit, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Gone, Invalid
from sessions.core.fields import assign
from sessions.formats.documents import sandbox
from sessions.formats.documents.messages import Unreadable
from sessions.formats.encoding import text_codec
from sessions.formats.inspection import documents, previews
from sessions.formats.inspection.rendering import Layer
from sessions.models import Artifact, Event, Publication, Role, Session

State = Artifact.State

MAX_PER_REVIEW = 10_000
MAX_NOTE_LENGTH = 2000
EVENTS_AT_ONCE = 500
# A download that starts longer than this before its artifact expires ends in time.
LONGEST_DOWNLOAD = timedelta(days=7)
# What each decision leaves, and what it leads to.
DECISIONS = {
    "approve": (State.PENDING, State.APPROVED),
    "reject": (State.PENDING, State.REJECTED),
    "withdraw": (State.APPROVED, State.WITHDRAWN),
}


def _reviewed_tenants(actor: Actor) -> QuerySet[Any]:
    reviewing = access.memberships_of(actor).filter(role__in=(Role.REVIEWER, Role.MANAGER))
    return (reviewing.none() if actor.user and actor.user.is_service else reviewing).values("tenant_id")


def _visible(actor: Actor) -> Q:
    if actor.is_operator:
        return Q()
    return Q(session__in=access.sessions_for(actor)) | Q(session__tenant__in=_reviewed_tenants(actor))


def artifacts_for(actor: Actor) -> QuerySet[Artifact]:
    """Those of the sessions that they can see and, for a reviewer, all of the tenant's."""
    found = Artifact.objects.filter(_visible(actor))
    # Joined to each row, a publication's long list of skipped files would be parsed once for every row.
    return found.select_related("publication", "session__tenant", "session__owner").defer(
        "publication__skipped"
    )


def publications_for(actor: Actor) -> QuerySet[Publication]:
    return Publication.objects.filter(_visible(actor)).select_related("session__tenant", "session__owner")


def artifact_for(actor: Actor, artifact_id: str | uuid.UUID) -> Artifact:
    if artifact := artifacts_for(actor).filter(pk=access.parse_id(artifact_id, "artifact")).first():
        return artifact
    raise access.out_of_reach(actor, "artifact")


def publication_for(actor: Actor, publication_id: str | uuid.UUID) -> Publication:
    if (
        publication := publications_for(actor)
        .filter(pk=access.parse_id(publication_id, "publication"))
        .first()
    ):
        return publication
    raise access.out_of_reach(actor, "publication")


def source_for(actor: Actor, session_id: str | uuid.UUID) -> Session:
    """A session whose artifacts they can see. A reviewer may be unable to open the session itself."""
    found = Session.objects.filter(pk=access.parse_id(session_id, "session"))
    reviewed = found.filter(tenant__in=_reviewed_tenants(actor)).first()
    return reviewed or access.session_for(actor, session_id, need=access.Can.WATCH)


def may_review(actor: Actor, session: Session) -> bool:
    """Preview, reject and withdraw."""
    if session.owner == actor.user and session.tenant.self_review and not session.owner.is_service:
        return True
    return actor.is_operator or _reviewed_tenants(actor).filter(tenant=session.tenant).exists()


def may_approve(actor: Actor, session: Session) -> bool:
    is_theirs = actor.user is not None and actor.user.pk in (session.owner_id, *session.source_owners)
    return may_review(actor, session) and (not is_theirs or session.tenant.self_review)


def _require_reviewer(actor: Actor, session: Session) -> None:
    if not may_review(actor, session):
        raise Forbidden("reviewer_required", f"Only a reviewer or a manager of {session.tenant} may do this.")


@transaction.atomic
def review(decision: str, chosen: list[tuple[str, str]], *, actor: Actor, note: str = "") -> list[Artifact]:
    """Decide on each (id, sha256), all or nothing. The digest ties the decision to what was looked at."""
    if decision not in DECISIONS:
        raise Invalid("decision", "Choose approve, reject or withdraw.")
    if not 0 < len(chosen) <= MAX_PER_REVIEW:
        raise Invalid("artifacts", f"Choose 1 to {MAX_PER_REVIEW} artifacts.")
    if len(note) > MAX_NOTE_LENGTH:
        raise Invalid("note", f"It may have at most {MAX_NOTE_LENGTH} characters.")
    before, after = DECISIONS[decision]
    requested = [(access.parse_id(artifact_id, "artifact"), sha256) for artifact_id, sha256 in chosen]
    visible = artifacts_for(actor).filter(pk__in={artifact_id for artifact_id, _ in requested})
    locks.hold(*map(locks.tenant, visible.values_list("session__tenant", flat=True).distinct()))
    found = {artifact.pk: artifact for artifact in visible}
    if any(artifact_id not in found for artifact_id, _ in requested):
        raise access.not_found("artifact")
    for session in {artifact.session for artifact in found.values()}:
        _require_reviewer(actor, session)
        if decision == "approve" and not may_approve(actor, session):
            raise Forbidden(
                "self_review", "Someone else must approve the artifacts of your own session, or a copy of it."
            )
    for artifact_id, sha256 in requested:
        _require_decidable(found[artifact_id], sha256, before)
        # Earlier releases erased pending ones too.
        if decision == "approve" and found[artifact_id].expired:
            raise _erased(found[artifact_id])
    changes = {"state": after, "decided_by": actor.name, "decided_at": timezone.now(), "decision_note": note}
    for number, artifact in enumerate(found.values()):
        Artifact.objects.filter(pk=artifact.pk).update(**changes)
        assign(artifact, changes)
        event = _record(f"artifact_{after}", artifact, actor, note=note)
        if decision == "withdraw" and not number:
            hooks.announce_authority(event)
    return list(found.values())


def _require_decidable(artifact: Artifact, sha256: str, state: str) -> None:
    if artifact.sha256 != sha256.lower():
        raise Conflict(
            "digest_mismatch",
            f"{label(artifact.path)} does not match the given SHA-256. Nothing was decided.",
        )
    if artifact.state != state:
        raise Conflict(
            "already_decided",
            f"{label(artifact.path)} is {artifact.state}, not {state}. Nothing was decided.",
        )


def _record(kind: str, artifact: Artifact, actor: Actor, **detail: Any) -> Event:
    named: dict[str, Any] = {"artifact": str(artifact.id), "path": artifact.path, "sha256": artifact.sha256}
    return audit.record(kind, artifact.session, actor=actor, **named, **detail)


def _erased(artifact: Artifact) -> Gone:
    return Gone("artifact_expired", f"{label(artifact.path)} was erased at the end of the retention period.")


@contextmanager
def kept_for_reading(chosen: list[Artifact]) -> Iterator[None]:
    """If these, all of one tenant, expire within the block, their content is erased only after it.

    Leaving the block makes no query.
    """
    soon = timezone.now() + LONGEST_DOWNLOAD
    due = {each.pk: each for each in chosen if each.expires_at and each.expires_at < soon}
    if not due:
        yield
        return
    with transaction.atomic():
        locks.hold(locks.tenant(tenant_id := chosen[0].session.tenant_id, shared=True))
        if gone := Artifact.objects.filter(pk__in=due, expired=True).first():
            raise _erased(gone)
        transfer = transfers.reading(tenant_id, {each.sha256 for each in due.values()})
    try:
        yield
    finally:
        transfers.stop_renewing(transfer)


def _open(artifact: Artifact) -> IO[bytes]:
    if artifact.expired:
        raise _erased(artifact)
    return blobs.open_content(artifact.session.tenant_id, artifact.sha256)


@contextmanager
def _previewing(artifact: Artifact, actor: Actor, form: str) -> Iterator[IO[bytes]]:
    _require_reviewer(actor, artifact.session)
    with kept_for_reading([artifact]), _open(artifact) as content:
        _record("artifact_previewed", artifact, actor, form=form)
        yield content


def _codec(encoding: str | None) -> str | None:
    try:
        return text_codec(encoding) if encoding else None
    except ValueError as error:
        raise Invalid("encoding", str(error)) from None


def preview(
    artifact: Artifact, *, actor: Actor, page: int = 1, as_text: bool = False, encoding: str | None = None
) -> dict[str, Any]:
    codec = _codec(encoding)
    with _previewing(artifact, actor, f"page {page}") as content:
        notes = []
        if not as_text and not codec and (kind := documents.kind_of(artifact.path, content)):
            try:
                tenant = artifact.session.tenant_id
                return documents.preview(kind, content, page, tenant=tenant, sha256=artifact.sha256)
            except Unreadable as error:
                notes.append(documents.why_unreadable(error))
        view = previews.preview(
            artifact.path, content, artifact.size, page=page, as_text=as_text, codec=codec
        )
        return view | {"notes": notes + view["notes"]}


def preview_image(
    artifact: Artifact, *, actor: Actor, page: int | None = None, layer: Layer | None = None
) -> bytes:
    """A PNG that was encoded afresh."""
    with _previewing(artifact, actor, "image") as content:
        if kind := documents.kind_of(artifact.path, content):
            try:
                return sandbox.render_picture(kind, content, page or 1, tenant=artifact.session.tenant_id)
            except Unreadable as error:
                raise Conflict("not_an_image", documents.why_unreadable(error)) from None
        if (image := previews.render_image(content, page=page, layer=layer)) is None:
            no_page = f", or it has no page {page}" if page and page > 1 else ""
            raise Conflict("not_an_image", f"It is not a raster image that can be shown{no_page}.")
        return image


def last_approved(artifact: Artifact) -> Artifact | None:
    """The same path from the same session or, since each job has a new one, from another of its owner's."""
    session = artifact.session
    earlier = Artifact.objects.filter(
        path=artifact.path, state=State.APPROVED, expired=False, created_at__lt=artifact.created_at
    ).order_by("-created_at")
    return (
        earlier.filter(session=session).first()
        or earlier.filter(session__tenant=session.tenant, session__owner=session.owner).first()
    )


def diff(artifact: Artifact, *, actor: Actor, encoding: str | None = None) -> dict[str, Any]:
    codec = _codec(encoding)
    with _previewing(artifact, actor, "diff") as content:
        if (earlier := last_approved(artifact)) is None:
            raise Conflict("no_earlier_version", "No earlier version of it has been approved.")
        with kept_for_reading([earlier]), _open(earlier) as old:
            changes = previews.diff(old, earlier.size, content, artifact.size, codec=codec)
            return changes | {"against": earlier.id}


def require_approved(artifact: Artifact) -> None:
    if artifact.state != State.APPROVED:
        raise Forbidden(
            "not_approved",
            f"{label(artifact.path)} is {artifact.state}. Only approved files can be downloaded.",
        )


def download(artifact: Artifact, *, actor: Actor, **detail: Any) -> IO[bytes]:
    """Its exact bytes."""
    require_approved(artifact)
    content = _open(artifact)
    _record("artifact_downloaded", artifact, actor, **detail)
    return content


def downloadable(source: Publication | Session) -> QuerySet[Artifact]:
    """Those that are approved and still kept. A session may have several of one path."""
    return source.artifacts.filter(state=State.APPROVED, expired=False)


def count_downloadable(source: Publication | Session) -> int:
    return downloadable(source).values("path").distinct().count()


def download_approved(source: Publication | Session, *, actor: Actor) -> list[Artifact]:
    """The newest version of each path that may be downloaded, each recorded as downloaded."""
    if isinstance(source, Session) and count_downloadable(source) > settings.MAX_PUBLISHED_FILES:
        raise Conflict(
            "too_many_files",
            f"A zip holds at most {settings.MAX_PUBLISHED_FILES:,} files. Download each publication instead.",
        )
    session = source if isinstance(source, Session) else source.session
    # A zip's directory names every file, so all are held, but with only what it needs of each.
    needed = (
        "publication",
        "session",
        "path",
        "size",
        "sha256",
        "state",
        "created_at",
        "decided_at",
        "expired",
    )
    versions = downloadable(source).only(*needed).order_by("path", "created_at").iterator()
    approved = list({artifact.path: artifact for artifact in versions}.values())
    if not approved:
        raise Forbidden("not_approved", "None of its artifacts is approved and still kept.")
    # In one transaction, a large zip's events would hold up every other writer.
    for start in range(0, len(approved), EVENTS_AT_ONCE):
        with transaction.atomic():
            for artifact in approved[start : start + EVENTS_AT_ONCE]:
                artifact.session = session
                _record("artifact_downloaded", artifact, actor, form="zip")
    return approved


def expire_old() -> None:
    """Those past `Artifact.expires_at`. Their records stay."""
    cutoff = timezone.now() - timedelta(days=settings.RETENTION_DAYS)
    old = Artifact.objects.filter(created_at__lt=cutoff, expired=False).exclude(
        Q(state=State.PENDING) | Q(decided_at__gte=cutoff)
    )
    for session in Session.objects.filter(pk__in=old.values("session")):
        _expire(old.filter(session=session), session)


@transaction.atomic
def _expire(old: QuerySet[Artifact], session: Session) -> None:
    locks.hold(locks.tenant(session.tenant_id))
    digests = set(old.values_list("sha256", flat=True))
    if count := old.update(expired=True):
        erasing.release(session.tenant_id, digests)
        audit.record("artifacts_expired", session, actor=SYSTEM, count=count)
        storage.recount_artifacts(session.tenant_id)
