"""Making copies of a session."""

import time
import uuid
from collections.abc import Callable

from django.db.models import QuerySet

from sessions import admission
from sessions.capacity import quotas
from sessions.core import audit, locks, slots, validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.egress import grants, renewal
from sessions.lifecycle import checkpoint_store, checkpoints, managing, operations
from sessions.lifecycle.transitions import RETRY_SECONDS, follow, reload, settle
from sessions.models import Checkpoint, Session

MAX_COUNT = 100


def fork_session(
    session: Session,
    *,
    actor: Actor,
    count: int = 1,
    labels: dict[str, str] | None = None,
    credentials: list[str] | None = None,
    checkpoint: Checkpoint | None = None,
    memory: bool = True,
    on_created: Callable[[Session], object] = lambda copy: None,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
) -> list[Session]:
    """Copies of it as it is now, or at `checkpoint`, that the actor owns. All are made, or none.

    `on_created` is called for each, in the transaction that makes them.
    """
    if not 1 <= count <= MAX_COUNT:
        raise Invalid("count", f"It must be from 1 to {MAX_COUNT}.")
    if checkpoint and checkpoint.session_id != session.pk:
        raise Invalid("checkpoint", "It is of another session. Fork that one instead.")
    if checkpoint and not memory:
        raise Invalid("memory", "It applies only without `checkpoint`. Take a checkpoint without memory.")
    deadline, once = time.monotonic() + wait_seconds, once or without_key(actor)

    def make_from(source: Checkpoint) -> Session:
        create = managing.prepare_session(
            session.tenant,
            actor=actor,
            checkpoint=source,
            labels=labels,
            credentials=credentials,
            idle_seconds=session.idle_seconds,
            max_awake_seconds=session.max_awake_seconds,
            priority=session.priority,
        )

        def create_all() -> Session:
            locks.hold(locks.tenant(session.tenant_id, shared=True))
            reload(session)
            inherited = grants.inheritable(session, actor=actor) if credentials is None else None
            made = [create(key, inherited) for key in _ids(uuid.uuid4(), count)]
            for copy in made:
                on_created(copy)
            copies = [str(copy.id) for copy in made]
            audit.record("session_forked", session, actor=actor, checkpoint=str(source.id), copies=copies)
            checkpoint_store.hide(_if_implicit(source), actor=actor)
            return made[0]

        return once.make(Session, create_all)[0]

    if not (first := once.earlier(Session)):
        _check_ahead(session, actor, count, labels)
        source = checkpoint or checkpoints.take_checkpoint(
            session, actor=actor, memory=memory, kind=Checkpoint.Kind.FORK
        )
        try:
            first = make_from(source)
        finally:
            checkpoint_store.hide(_if_implicit(source), actor=actor)
            checkpoint_store.erase_unneeded(_if_implicit(source))
    return _start(_ids(first.pk, count), deadline)


def _ids(first: uuid.UUID, count: int) -> list[uuid.UUID]:
    """An idempotency key remembers one object, so the rest follow from the first."""
    return [first, *(uuid.uuid5(first, str(number)) for number in range(1, count))]


def _if_implicit(checkpoint: Checkpoint) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(pk=checkpoint.pk, kind=Checkpoint.Kind.FORK)


def _check_ahead(session: Session, actor: Actor, count: int, labels: dict[str, str] | None) -> None:
    """So that a plain mistake does not stop the session for a checkpoint."""
    assert actor.user
    validation.labels(labels or {})
    operations.require_not_ended(session)
    admission.admit(session.tenant, actor.user, session.runtime_class)
    most = quotas.quota_of(session.tenant).max_sessions
    used = session.tenant.sessions.filter(state__in=Session.UNENDED).count()
    if used + count > most:
        raise TooMany(
            "session_quota",
            f"{session.tenant} has {used} of its quota of {most} sessions, so it has no room for {count} "
            "more. Delete some, or ask the operator.",
            retry_after_seconds=60,
        )


def _start(ids: list[uuid.UUID], deadline: float) -> list[Session]:
    found = Session.objects.select_related("tenant", "owner").in_bulk(ids)
    copies = [found[key] for key in ids]
    renewal.renew_before_waking(copies[0])
    # Give every order before waiting for any, so that the node works on them together.
    for thread in [follow(copy) for copy in copies if copy.state in Session.IN_TRANSIT]:
        # `settle` would prepare and send each order a second time.
        while thread.is_alive() and time.monotonic() < deadline and not slots.client_gone():
            thread.join(RETRY_SECONDS)
    for copy in copies:
        if (left := deadline - time.monotonic()) > 0:
            reload(copy)
            settle(copy, left, queue_seconds=left)
    return copies
