"""The reconciler's part for the installation: expiry, the queue and preemption."""

import logging
from uuid import UUID

from django.conf import settings
from django.utils import timezone

from runtimes.protocol.lifecycle import GetStatuses, Status
from sessions.core import backlog
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.lifecycle import (
    queue,
    yielding,
)
from sessions.lifecycle.transitions import move, order_end
from sessions.models import Session
from sessions.nodes import node, parallel
from sessions.nodes.node import node_named
from sessions.reconcile_node import BACKLOGS, LIVE, errors_logged, reconcile_node

State = Session.State

# The queue waits no longer than this for a node.
STATUS_SECONDS = 2

log = logging.getLogger(__name__)


def reconcile() -> None:
    due = backlog.among("expired", "waiting", "overdue", *BACKLOGS)
    if "expired" in due:
        _end_expired()
        due.add("live")
    if not settings.HAS_BUCKET:
        _reconcile_only_node(due)
    elif "waiting" in due:
        _serve_queue(*_ask_nodes())
    if "overdue" in due:
        _quarantine_overdue()


def _reconcile_only_node(due: set[str]) -> None:
    """In this pass, so that the queue is served from the statuses that have just been read."""
    try:
        sessions, statuses = reconcile_node(node.all_nodes()[0], due)
        if "waiting" in due:
            _serve_queue(sessions, statuses)
    except Unavailable as refusal:
        log.debug("The node is unavailable: %s", refusal.detail)


def _ask_nodes() -> tuple[list[Session], dict[UUID, Status]]:
    """The live sessions of the nodes that answer, and the status of each."""
    sessions = list(Session.objects.filter(LIVE, node__lost_at=None, node__answers=True))
    ids = node.ids_by_node(sessions)
    answers = parallel.on_each(
        ids, lambda name: node_named(name).call(GetStatuses(ids[name]), STATUS_SECONDS)
    )
    statuses = {key: status for answer in answers.values() for key, status in answer.items()}
    return [session for session in sessions if session.pk in statuses], statuses


def _serve_queue(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    yielding.follow_up(sessions, statuses)
    queue.admit_queued()
    yielding.make_room(sessions, statuses)


def _end_expired() -> None:
    """Each node's own pass delivers these orders."""
    expired = Session.objects.filter(expires_at__lte=timezone.now())
    for session in expired.exclude(state__in=(State.STOPPING, State.QUARANTINED, State.ENDED))[:100]:
        with errors_logged(session):
            order_end(session, actor=SYSTEM, reason="expired")


def _quarantine_overdue() -> None:
    overdue = Session.objects.filter(state__in=Session.IN_TRANSIT, deadline__lt=timezone.now())
    for session in overdue.filter(node__lost_at=None):
        detail = f"The node did not confirm that the session had finished {session.state}."
        move(
            session,
            State.QUARANTINED,
            "session_quarantined",
            actor=SYSTEM,
            reason="timed_out",
            reason_detail=detail,
        )
