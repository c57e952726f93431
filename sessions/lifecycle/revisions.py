"""Takes a running session's committed limits and variables to its node. Any process can repeat it."""

from dataclasses import asdict
from typing import Any

from django.db import transaction

from runtimes.protocol.lifecycle import Resize, Resized
from runtimes.protocol.specs import host_memory_mb
from sessions.capacity import metering
from sessions.core import audit, hooks, locks
from sessions.core.actors import SYSTEM
from sessions.core.fields import assign
from sessions.lifecycle.transitions import reload
from sessions.models import Session
from sessions.nodes.node import node_of


def is_pending(session: Session) -> bool:
    return session.state == Session.State.RUNNING and session.applied_revision < session.revision


def charge_for(session: Session, limits: dict[str, float]) -> dict[str, Any]:
    memory_mb = int(limits["memory_mb"])
    on_host_mb = host_memory_mb(memory_mb, session.spec.overhead_mb)
    gpus = int(limits.get("gpus", 0))
    return {"cpus": limits["cpus"], "memory_mb": memory_mb, "host_memory_mb": on_host_mb, "gpus": gpus}


def store_limits(session: Session, limits: dict[str, float]) -> None:
    """The caller holds the transaction. The usage history gets the time so far at the old charge."""
    row = Session.objects.filter(pk=session.pk)
    changes = {"limits": limits, **charge_for(session, limits), **metering.close_interval(row, None)}
    row.update(**changes)
    assign(session, changes)
    hooks.announce_room()


def deliver(session: Session, timeout: float) -> Resized:
    """If the sandbox cannot take the new limits, the row goes back to those that it has."""
    revision, generation, spec = session.revision, session.generation, session.spec
    reply = node_of(session).call(Resize(session.id, generation, revision, spec.limits, spec.env), timeout)
    with transaction.atomic():
        locks.hold(locks.session(session.pk))
        reload(session)
        if (session.revision, session.generation) != (revision, generation):
            return reply
        if reply.revision > revision:
            # The row is from an older copy of the database.
            changes = {"revision": reply.revision + 1}
        else:
            changes = {"applied_revision": revision}
            if reply.error and session.applied_revision < revision:
                store_limits(session, asdict(reply.limits))
                audit.record("resize_failed", session, actor=SYSTEM, limits=session.limits, error=reply.error)
        Session.objects.filter(pk=session.pk).update(**changes)
        assign(session, changes)
    return reply
