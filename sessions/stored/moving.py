"""Taking a session off a node, or its data off that node's disk."""

from typing import Any

from django.db.models import QuerySet

from sessions.core.fields import assign
from sessions.models import Session, StaleCopy


def unchanged(session: Session) -> QuerySet[Session]:
    """Its row, unless that has had an order or another node since."""
    return Session.objects.filter(pk=session.pk, node=session.node_id, operation=session.operation)


def leave(session: Session, to: str, *, keep_copy: bool = False) -> dict[str, Any]:
    """The changes that give it to a node, which may be the same one, without its data.

    The caller has locked and then read the row. It must also raise `operation`, so that the old copy's
    erasure, however late it comes, cannot take one that has been fetched since.
    """
    if not session.generation:
        return {"node_id": to}
    if (session.on_node or session.cached_until) and not keep_copy:
        StaleCopy.objects.create(node_id=session.node_id, session_id=session.pk, operation=session.operation)
    return {"node_id": to, "on_node": False, "cached_until": None, "upload": None, "to_pack": False}


def reassign(session: Session, to: str) -> None:
    """For one that is in the bucket, and that the caller has locked and then read."""
    changes = leave(session, to) | {"operation": session.operation + 1}
    unchanged(session).update(**changes)
    assign(session, changes)
