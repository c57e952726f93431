"""Keeps checkpoints' rows in step with their bytes on the node.

A row is committed before the node is asked, and outlasts the bytes. So any process may be killed in between.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runtimes.base.pinning import try_lock_for_erasing
from runtimes.protocol.checkpoints import EraseCheckpoint, NotTaken, TakeCheckpoint, Taken
from runtimes.protocol.client import NodeClient
from sessions.core import audit, idempotency, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Refusal, SnapshotFailed
from sessions.models import Checkpoint, CheckpointCopy, Session
from sessions.nodes.node import node_named
from sessions.stored import fetching, states, uploading

Kind, State = Checkpoint.Kind, Checkpoint.State

NODE_SECONDS = 600
NO_ANSWER = (*fetching.NO_NODE, "node_slow")
# Most forks start all their copies on the same node, and erase their checkpoint before then.
FORK_STORED_AFTER = timedelta(seconds=10)
# By then an unlisted checkpoint has its copies or its template, or never will.
CLAIMED_WITHIN = timedelta(seconds=NODE_SECONDS + 300)

_NEEDED = Q(seeded__isnull=False) | Q(templates__isnull=False)
_INHERITED = (
    *("tenant_id", "node_id", "generation", "image", "image_digest", "runtime_build", "runtime_class"),
    *("runtime", "limits", "env", "egress"),
)


def begin(session: Session, *, actor: Actor, kind: str, name: str, memory: bool) -> Checkpoint:
    inherited = {field: getattr(session, field) for field in _INHERITED}
    return session.checkpoints.create(maker=actor.user, kind=kind, name=name, memory=memory, **inherited)


def ask_node(checkpoint: Checkpoint) -> Taken:
    """Safe to repeat. Call it outside any transaction."""
    session = checkpoint.session

    def take(client: NodeClient) -> Taken:
        if session.node_id != checkpoint.node_id:
            Checkpoint.objects.filter(pk=checkpoint.pk, state=State.TAKING).update(node=session.node_id)
            checkpoint.node_id = session.node_id
        return ask_own_node(checkpoint)

    return fetching.read(session, take, whole=True)


def ask_own_node(checkpoint: Checkpoint) -> Taken:
    request = TakeCheckpoint(checkpoint.session_id, checkpoint.id, checkpoint.memory)
    taken = node_named(checkpoint.node_id).call(request, NODE_SECONDS)
    if isinstance(taken, NotTaken) and not checkpoint.memory:
        raise Conflict("checkpoint_failed", f"The session's files could not be saved. {taken.cause}")
    if isinstance(taken, NotTaken):
        raise unsaved(taken.cause, taken.holders)
    return taken


def unsaved(error: str, holders: list[Any]) -> SnapshotFailed:
    advice = "Remove the cause, or pass `memory: false` to save only its files."
    return SnapshotFailed(f"The session's memory could not be saved. {error} {advice}", holders, error)


@transaction.atomic
def record_taken(checkpoint: Checkpoint, taken: Taken, *, actor: Actor) -> None:
    # From the node, since the session may have restarted since the row was made.
    runtime = {name: getattr(taken.spec, name) for name in checkpoint.runtime}
    locks.hold(locks.session(checkpoint.session_id))
    rows = Checkpoint.objects.filter(pk=checkpoint.pk)
    won = rows.filter(state=State.TAKING).update(
        state=State.READY,
        memory=taken.memory,
        size_bytes=taken.size_bytes,
        charged_bytes=taken.size_bytes,
        programs=[str(key) for key in (*taken.commands, *taken.terminals)],
        image_digest=taken.origin.get("image", checkpoint.image_digest),
        runtime_build=taken.origin.get("build", checkpoint.runtime_build),
        runtime=runtime,
        node=checkpoint.node_id,
        store_at=timezone.now() + FORK_STORED_AFTER * (checkpoint.kind == Kind.FORK),
    )
    if not rows.exists():
        raise Conflict("checkpoint_failed", "The checkpoint was given up before it was complete. Try again.")
    checkpoint.refresh_from_db()
    if won:
        detail = {"memory": taken.memory, "purpose": checkpoint.kind, "paused_ms": taken.paused_ms}
        _record("checkpoint_created", checkpoint, actor, **detail)
        uploading.start_after_commit(checkpoint.node_id)


def complete(checkpoint: Checkpoint, *, actor: Actor, ask: Callable[[Checkpoint], Taken] = ask_node) -> None:
    try:
        taken = ask(checkpoint)
    except Refusal as refusal:
        # With no answer, the node may have taken it all the same.
        if refusal.code not in NO_ANSWER:
            abandon(checkpoint, refusal.detail, actor=actor)
        raise
    record_taken(checkpoint, taken, actor=actor)


@transaction.atomic
def abandon(checkpoint: Checkpoint, error: str, *, actor: Actor) -> bool:
    """Forget one that is not complete, so that a retry works. Whatever the node has of it is collected."""
    locks.hold(locks.session(checkpoint.session_id))
    if not Checkpoint.objects.filter(pk=checkpoint.pk, state=State.TAKING).delete()[0]:
        return False
    idempotency.forget_keys_of(checkpoint)
    if checkpoint.kind == Kind.BEFORE_ROLLBACK:
        _record("rollback_failed", checkpoint, actor, error=error)
    else:
        _record("checkpoint_failed", checkpoint, actor, error=error)
    return True


@transaction.atomic
def hide(checkpoints: QuerySet[Checkpoint], *, actor: Actor, **detail: Any) -> None:
    """Delete them, as far as users can tell. Their bytes stay for as long as something needs them."""
    for checkpoint in checkpoints.filter(deleted_at=None).select_related("session"):
        won = Checkpoint.objects.filter(pk=checkpoint.pk, deleted_at=None).update(deleted_at=timezone.now())
        if won and checkpoint.state == State.READY and checkpoint.kind in Checkpoint.LISTED:
            _record("checkpoint_deleted", checkpoint, actor, **detail)


def delete_all_of(session: Session) -> None:
    """It has ended. A build's checkpoint stays, since its template may have yet to name it."""
    its_own = session.checkpoints.exclude(kind=Kind.TEMPLATE)
    its_own.filter(state=State.TAKING).delete()
    hide(its_own, actor=SYSTEM, reason="session_deleted")


def _record(kind: str, checkpoint: Checkpoint, actor: Actor, **detail: Any) -> None:
    audit.record(
        kind, checkpoint.session, actor=actor, checkpoint=str(checkpoint.id), name=checkpoint.name, **detail
    )


def require_stored(checkpoint: Checkpoint) -> None:
    """In the transaction that makes something need it. From then on it is not erased."""
    locks.hold(locks.tenant(checkpoint.tenant_id, shared=True))
    if not Checkpoint.objects.filter(pk=checkpoint.pk, state=State.READY).exists():
        raise Conflict("checkpoint_deleted", "The checkpoint has just been deleted.")


def erase_unneeded(among: QuerySet[Checkpoint]) -> None:
    """If the node is away, the worker tries again."""
    unclaimed = ~Q(kind__in=Checkpoint.LISTED) & Q(created_at__lt=timezone.now() - CLAIMED_WITHIN)
    unneeded = among.filter(Q(deleted_at__isnull=False) | unclaimed, state=State.READY).exclude(_NEEDED)
    if tenants := set(unneeded.values_list("tenant", flat=True)):
        # A backup that has read the database has yet to copy them.
        with transaction.atomic(), try_lock_for_erasing(settings.LAYOUT) as free:
            if free:
                locks.hold(*map(locks.tenant, tenants))
                unneeded.filter(tenant__in=tenants).update(state=State.ERASING)
    for checkpoint in among.filter(state=State.ERASING):
        with suppress(Refusal):
            # With a bucket its node may never return, and is told later like any other that has a copy.
            if not settings.HAS_BUCKET:
                node_named(checkpoint.node_id).call(EraseCheckpoint(checkpoint.id), NODE_SECONDS)
            _record_erased(checkpoint)


@transaction.atomic
def _record_erased(checkpoint: Checkpoint) -> None:
    locks.hold(locks.session(checkpoint.session_id))
    row = Checkpoint.objects.filter(pk=checkpoint.pk, state=State.ERASING)
    if not (found := row.first()):
        return
    row.update(state=State.ERASED, charged_bytes=0, env={}, programs=[], stored=None)
    if settings.HAS_BUCKET and found.on_node:
        CheckpointCopy.objects.get_or_create(checkpoint=found, node_id=found.node_id)
    found.cached_copies.update(cached_until=None)
    states.release(found.stored_id)
