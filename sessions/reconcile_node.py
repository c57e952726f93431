"""The reconciler's part for one node: finishes what requests began there, and applies the idle policy."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from runtimes.protocol.lifecycle import Status
from sessions import admission, journal
from sessions.capacity import host_capacity
from sessions.capacity.preemption import MAX_SUSPENDING
from sessions.core.actors import SYSTEM
from sessions.core.errors import Refusal
from sessions.lifecycle import (
    build_moves,
    lifetimes,
    operations,
    orphans,
    revisions,
)
from sessions.lifecycle.transitions import POLL_TIMEOUT_SECONDS
from sessions.models import Command, Node, Session, Terminal
from sessions.work import commands, terminals

State = Session.State

LIVE = Q(state__in=(*Session.IN_TRANSIT, State.RUNNING, State.QUARANTINED)) | Session.AWAITS_MACHINE
BACKLOGS = ("live", "pauses", "cancels", "build_moves")
# What a search finds has been lost for minutes already.
PASSES_PER_SEARCH = 30
LONGEST_RETRY_SECONDS = 3600

log = logging.getLogger(__name__)
_passes = Counter[str]()


def reconcile_node(node: Node, due: set[str]) -> tuple[list[Session], dict[UUID, Status]]:
    """`due` is from BACKLOGS. Returns the node's live sessions, and its status of each."""
    host_capacity.observe(node)
    journal.read(node)
    sessions = list(Session.objects.filter(LIVE, node=node)) if "live" in due else []
    statuses = operations.refresh(sessions)
    if "live" in due:
        _suspend_revoked(node)
    if "pauses" in due:
        lifetimes.pause_due(node.name)
    _apply_idle_policy(sessions, statuses)
    if "cancels" in due:
        _repeat_cancels(node, statuses)
    _deliver_revisions(sessions, statuses)
    if "build_moves" in due:
        _move_builds(node)
    orphans.stop_unaccounted(node.name, set(statuses))
    if _passes[node.name] % PASSES_PER_SEARCH == 0:
        _find_undelivered(node, statuses)
    _passes[node.name] += 1
    return sessions, statuses


@contextmanager
def errors_logged(session: Session) -> Iterator[None]:
    """One session's trouble must not keep the loop from the others."""
    try:
        yield
    except Refusal as refusal:
        log.debug("Session %s: %s", session.id, refusal.detail)
    except Exception:
        log.exception("Session %s could not be reconciled", session.id)


def _suspend_revoked(node: Node) -> None:
    barred = admission.no_longer_admitted((State.RUNNING, State.QUEUED), node=node.name)
    for session in (
        Session.objects.filter(pk__in=barred, state__in=(State.RUNNING, State.QUEUED)) if barred else ()
    ):
        with errors_logged(session):
            # With force, or a workload could stay awake by making its snapshots fail.
            operations.suspend_session(session, actor=SYSTEM, reason="revoked", force=True, wait_seconds=0)


def _repeat_cancels(node: Node, statuses: dict[UUID, Status]) -> None:
    """One may have reached the node before its command did, or not at all."""
    cancelling = Command.objects.filter(state=Command.State.CANCELLING)
    for command in cancelling.filter(session__state=State.RUNNING, session__node=node):
        status = statuses.get(command.session_id)
        # A busy session would keep this loop waiting.
        if status and not status.busy and status.running and command.id in status.running.programs:
            with errors_logged(command.session):
                commands.send_cancel(command)


def _deliver_revisions(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    for session in filter(revisions.is_pending, sessions):
        if not statuses[session.id].busy:
            with errors_logged(session):
                revisions.deliver(session, POLL_TIMEOUT_SECONDS)


def _move_builds(node: Node) -> None:
    for session in build_moves.pending(node.name, MAX_SUSPENDING):
        with errors_logged(session):
            build_moves.advance(session)


def _apply_idle_policy(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    slots = MAX_SUSPENDING - sum(session.state == State.SUSPENDING for session in sessions)
    for session in sessions:
        running = statuses[session.id].running
        if slots <= 0 or session.state != State.RUNNING or running is None:
            continue
        # One that is kept frozen has had no chance to be active.
        if session.has_yielded or not running.leased:
            continue
        if reason := _suspension_due(session, running.quiet_seconds):
            slots -= 1
            with errors_logged(session):
                idle_seconds = session.idle_seconds if reason == "idle" else None
                operations.suspend_session(
                    session, actor=SYSTEM, reason=reason, if_quiet_seconds=idle_seconds, wait_seconds=0
                )


def _suspension_due(session: Session, quiet_seconds: float) -> str | None:
    now = timezone.now()
    awake_seconds = (now - (session.awake_since or now)).total_seconds()
    if session.max_awake_seconds and awake_seconds >= session.max_awake_seconds:
        due, overdue_seconds = "max_awake", 0.0
    elif quiet_seconds >= session.idle_seconds:
        due, overdue_seconds = "idle", quiet_seconds - session.idle_seconds
    else:
        return None
    # It is frozen meanwhile, so little changes, and each try adds to its audit trail.
    pause_seconds = max(settings.SNAPSHOT_RETRY_SECONDS, min(overdue_seconds / 2, LONGEST_RETRY_SECONDS))
    return (
        None if session.snapshot_error and (now - session.changed_at).total_seconds() < pause_seconds else due
    )


def _find_undelivered(node: Node, statuses: dict[UUID, Status]) -> None:
    """Settle the commands and terminals of running sessions that the node is not running."""
    known = {key for status in statuses.values() if status.running for key in status.running.programs}
    old = {
        "session__node": node,
        "session__state": State.RUNNING,
        "created_at__lt": timezone.now() - commands.DELIVERY_TIME,
    }
    for command in Command.objects.filter(state__in=Command.UNFINISHED, **old):
        if command.id not in known:
            commands.view_commands(command.session, [command])
    for terminal in Terminal.objects.filter(state=Terminal.State.RUNNING, **old):
        if terminal.id not in known:
            terminals.refresh_terminals(terminal.session, [terminal])
