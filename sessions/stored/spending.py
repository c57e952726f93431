"""What an order does to its session's state in the bucket.

No node is given an order for a session that is `in_bucket`, except to destroy it. So such a session has not
run since it was stored, and may be given to any other node.
"""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sessions.core.fields import assign
from sessions.models import Session, StaleCopy, StoredState
from sessions.stored import moving, states

_SPENT = {"in_bucket": False, "cached_until": None}


def changes_for_order(session: Session, order: dict[str, Any], node_name: str) -> dict[str, Any]:
    """With its row locked. An upload may have ended since `session` was read."""
    row = moving.unchanged(session).filter(state=session.state, generation=session.generation)
    if not (found := row.first()):
        return {}
    changes = {name: getattr(found, name) for name in ("on_node", "in_bucket", "stored_id", "cached_until")}
    if node_name != found.node_id:
        assert found.in_bucket or not found.generation, "Its only copy is on its node."
        changes |= moving.leave(found, node_name)
    if order["kind"] == "launch" and changes["on_node"]:
        _mark_spent(found)
        return changes | _SPENT | {"order": order | {"spent": "cached" if found.in_bucket else ""}}
    if order["kind"] == "suspend":
        # One that sleeps is suspended only to discard its memory, which then need not be fetched.
        _mark_spent(found)
    return changes


def _mark_spent(session: Session) -> None:
    if session.stored_id:
        StoredState.objects.filter(pk=session.stored_id, spent=False).update(spent=True)


@transaction.atomic
def spend(session: Session) -> bool:
    """Its node has its data, so the order may now be given. False if the row has moved on."""
    changes = {**_SPENT, "on_node": True, "order": session.order | {"spent": "fetched"}}
    if session.state in Session.ASLEEP:
        return False
    if not moving.unchanged(session).filter(state=session.state, in_bucket=True).update(**changes):
        return False
    _mark_spent(session)
    assign(session, changes)
    return True


@transaction.atomic
def unspend(session: Session) -> bool:
    """The node has refused the launch that spent its state, for lack of the data. So nothing has run."""
    # By two, so that the fetch outdates any copy of that launch which is still on its way.
    changes = {"on_node": False, "in_bucket": True, "operation": session.operation + 2}
    if not moving.unchanged(session).filter(state=session.state, in_bucket=False).update(**changes):
        return False
    if session.kept == Session.Kept.SNAPSHOT:
        StoredState.objects.filter(sessions=session).update(spent=False)
    assign(session, changes)
    return True


def has_run(session: Session) -> bool:
    return session.generation > 0 and session.events.filter(kind="session_started").exists()


def files_generation(session: Session) -> int:
    """For `Launch`: how recent its node's copy must be."""
    if session.stored_id:
        return StoredState.objects.values_list("generation", flat=True).get(pk=session.stored_id)
    return int(settings.HAS_BUCKET and session.generation > 1 and session.can_be_stored and has_run(session))


def first_store_at(session: Session, *, was_in_bucket: bool) -> datetime:
    """For one that has just started. Short runs that outpace their uploads must not put this off for ever."""
    is_new = was_in_bucket or session.generation == 1
    unstored_since = timezone.now() if is_new else session.stored_at or session.created_at
    return unstored_since + timedelta(seconds=settings.STORE_SECONDS)


def forget(session: Session) -> None:
    """In the transaction that records its end. One that is in the bucket ends even if its node is away."""
    if session.stored_id:
        if session.in_bucket and (session.on_node or session.cached_until):
            StaleCopy.objects.create(
                node_id=session.node_id, session_id=session.pk, operation=session.operation
            )
        changes = {**_SPENT, "stored_id": None, "stored_at": None}
        Session.objects.filter(pk=session.pk).update(**changes)
        states.release(session.stored_id)
        assign(session, changes)
