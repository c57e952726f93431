"""Taking, finding and deleting checkpoints. Access to one is whatever its session gives now."""

import uuid

from django.db.models import QuerySet

from sessions import admission
from sessions.capacity import storage
from sessions.catalog import available
from sessions.core import access, locks, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Forbidden, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import checkpoint_store, operations, seeds
from sessions.lifecycle.transitions import reload, settle
from sessions.models import Checkpoint, RuntimeClass, Session
from sessions.nodes.node import require_not_stranded
from sessions.stored import fetching

Kind = Checkpoint.Kind

MAX_PER_SESSION = 100


def checkpoints_of(session: Session) -> QuerySet[Checkpoint]:
    """Those that users see, of a session that `access.session_for` returned."""
    return (
        session.checkpoints.none() if session.is_deleted else session.checkpoints.filter(Checkpoint.VISIBLE)
    )


def checkpoint_for(actor: Actor, checkpoint_id: str | uuid.UUID, *, need: Can) -> Checkpoint:
    key = access.parse_id(checkpoint_id, "checkpoint")
    sessions = access.sessions_for(actor).filter(checkpoints=key)
    if session_id := sessions.values_list("pk", flat=True).first():
        session = access.session_for(actor, session_id, need=need)
        if checkpoint := checkpoints_of(session).filter(pk=key).first():
            return checkpoint
    raise access.out_of_reach(actor, "checkpoint")


def files_only_reasons(found: list[Checkpoint]) -> dict[uuid.UUID, str]:
    """Why each gives no memory now, for those that give none."""
    revoked, classes = set(available.revoked_digests()), list(RuntimeClass.objects.all())

    def reason(checkpoint: Checkpoint) -> str:
        if checkpoint.image_digest in revoked:
            return "The operator has revoked its image."
        if not checkpoint.runtime.get("keeps_memory", True):
            return "Its runtime class keeps only files."
        if not checkpoint.memory:
            return "It was taken without memory."
        if checkpoint.runtime_build in revoked:
            return "The operator has revoked its runtime build."
        if admission.is_outdated(checkpoint.runtime_class, checkpoint.runtime, classes):
            return "The operator has changed its runtime class."
        return ""

    return {checkpoint.pk: why for checkpoint in found if (why := reason(checkpoint))}


def require_savable(session: Session, *, memory: bool) -> None:
    """In the transaction that records a checkpoint of it."""
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    reload(session)
    operations.require_not_ended(session)
    operations.require_not_quarantined(session)
    require_not_stranded(session)
    if session.state in Session.IN_TRANSIT:
        raise Conflict("session_busy", f"The session is still {session.state}. Try again in a moment.")
    if not session.generation:
        raise Conflict("session_not_started", "The session has not run yet, so it has nothing to save.")
    if memory and session.awaits_thaw and session.snapshot_error:
        # Nothing in it has changed, and each try would let it run on capacity that it has given up.
        raise checkpoint_store.unsaved(session.snapshot_error, session.snapshot_holders)


def take_checkpoint(
    session: Session,
    *,
    actor: Actor,
    name: str = "",
    memory: bool = True,
    kind: str = Kind.MANUAL,
    once: Once | None = None,
) -> Checkpoint:
    """A running session goes on, and a sleeping one stays asleep."""
    name = validation.name(name)

    def begin() -> Checkpoint:
        require_savable(session, memory=memory)
        seeds.require_none(session)
        storage.require_room(session.tenant)
        manual = session.checkpoints.filter(kind=Kind.MANUAL, deleted_at=None)
        if kind == Kind.MANUAL and manual.count() >= MAX_PER_SESSION:
            raise TooMany(
                "too_many_checkpoints",
                f"A session may have {MAX_PER_SESSION} checkpoints. Delete one first.",
                retry_after_seconds=60,
            )
        return checkpoint_store.begin(session, actor=actor, kind=kind, name=name, memory=memory)

    settle(session, operations.WAKE_SECONDS)
    if not (session.on_node or session.is_deleted):
        # First, or the row would be taken for an interrupted one during a long fetch.
        fetching.read(session, lambda client: None, whole=True)
    checkpoint, _ = (once or without_key(actor)).make(Checkpoint, begin)
    if checkpoint.state == Checkpoint.State.TAKING:
        checkpoint_store.complete(checkpoint, actor=actor)
    return checkpoint


def delete_checkpoint(checkpoint: Checkpoint, *, actor: Actor) -> None:
    """Copies and templates that were made from it are unharmed."""
    if checkpoint.maker != actor.user and access.level_of(actor, checkpoint.session) < Can.OWN:
        raise Forbidden(
            "owner_required", "Only its maker, the session's owner or a manager may delete a checkpoint."
        )
    row = Checkpoint.objects.filter(pk=checkpoint.pk)
    checkpoint_store.hide(row, actor=actor)
    checkpoint_store.erase_unneeded(row)
