"""The reconciler: finishes what a request began, takes in the node's journal, and applies the idle policy."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec import to_builtins

from runtimes.protocol.events import (
    AllowanceUsed,
    CommandOutcome,
    CredentialUsed,
    EgressDenied,
    JournalEntry,
    ReadJournal,
    TerminalOutcome,
)
from runtimes.protocol.lifecycle import Status
from sessions import admission
from sessions.capacity import host_capacity
from sessions.capacity.preemption import MAX_SUSPENDING
from sessions.core import audit, backlog
from sessions.core.actors import SYSTEM
from sessions.core.errors import Refusal, Unavailable
from sessions.core.fields import assign
from sessions.egress import allowances, credentials, egress_rules
from sessions.lifecycle import (
    build_moves,
    lifetimes,
    operations,
    orphans,
    queue,
    revisions,
    yielding,
)
from sessions.lifecycle.transitions import POLL_TIMEOUT_SECONDS, move
from sessions.models import Command, Node, Session, Terminal
from sessions.nodes import node
from sessions.nodes.node import node_named
from sessions.work import commands, terminals

State = Session.State

# What a search finds has been lost for minutes already.
PASSES_PER_SEARCH = 30
LONGEST_RETRY_SECONDS = 3600

log = logging.getLogger(__name__)
_passes = itertools.count()


def reconcile() -> None:
    due = backlog.among("expired", "live", "pauses", "waiting", "cancels", "build_moves", "overdue")
    if "expired" in due:
        _end_expired()
    try:
        _read_journal()
        live = Q(state__in=(*Session.IN_TRANSIT, State.RUNNING, State.QUARANTINED))
        sessions = list(Session.objects.filter(live | Session.AWAITS_MACHINE)) if "live" in due else []
        statuses = operations.refresh(sessions)
        if "live" in due:
            _suspend_revoked()
        if "pauses" in due:
            lifetimes.pause_due()
        host_capacity.observe()
        if "waiting" in due:
            yielding.follow_up(sessions, statuses)
            queue.admit_queued()
        _apply_idle_policy(sessions, statuses)
        if "waiting" in due:
            yielding.make_room(sessions, statuses)
        if "cancels" in due:
            _repeat_cancels(statuses)
        _deliver_revisions(sessions, statuses)
        if "build_moves" in due:
            _move_builds()
        orphans.stop_unaccounted(set(statuses))
        if next(_passes) % PASSES_PER_SEARCH == 0:
            _find_undelivered(statuses)
    except Unavailable as refusal:
        log.debug("The node is unavailable: %s", refusal.detail)
    if "overdue" in due:
        _quarantine_overdue()


@contextmanager
def _errors_logged(session: Session) -> Iterator[None]:
    """One session's trouble must not keep the loop from the others."""
    try:
        yield
    except Refusal as refusal:
        log.debug("Session %s: %s", session.id, refusal.detail)
    except Exception:
        log.exception("Session %s could not be reconciled", session.id)


def _end_expired() -> None:
    expired = Session.objects.filter(expires_at__lte=timezone.now())
    for session in expired.exclude(state__in=(State.STOPPING, State.QUARANTINED, State.ENDED))[:100]:
        with _errors_logged(session):
            operations.end_session(session, actor=SYSTEM, reason="expired", wait_seconds=0)


def _quarantine_overdue() -> None:
    for session in Session.objects.filter(state__in=Session.IN_TRANSIT, deadline__lt=timezone.now()):
        detail = f"The node did not confirm that the session had finished {session.state}."
        move(
            session,
            State.QUARANTINED,
            "session_quarantined",
            actor=SYSTEM,
            reason="timed_out",
            reason_detail=detail,
        )


def _suspend_revoked() -> None:
    barred = admission.no_longer_admitted((State.RUNNING, State.QUEUED))
    for session in (
        Session.objects.filter(pk__in=barred, state__in=(State.RUNNING, State.QUEUED)) if barred else ()
    ):
        with _errors_logged(session):
            # With force, or a workload could stay awake by making its snapshots fail.
            operations.suspend_session(session, actor=SYSTEM, reason="revoked", force=True, wait_seconds=0)


def _repeat_cancels(statuses: dict[UUID, Status]) -> None:
    """One may have reached the node before its command did, or not at all."""
    for command in Command.objects.filter(state=Command.State.CANCELLING, session__state=State.RUNNING):
        status = statuses.get(command.session_id)
        # A busy session would keep this loop waiting.
        if status and not status.busy and status.running and command.id in status.running.programs:
            with _errors_logged(command.session):
                commands.send_cancel(command)


def _deliver_revisions(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    for session in filter(revisions.is_pending, sessions):
        if not statuses[session.id].busy:
            with _errors_logged(session):
                revisions.deliver(session, POLL_TIMEOUT_SECONDS)


def _move_builds() -> None:
    for session in build_moves.pending(MAX_SUSPENDING):
        with _errors_logged(session):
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
            with _errors_logged(session):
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


def _read_journal() -> None:
    position = node.local_node()
    while True:
        page = node_named(position.name).call(ReadJournal(position.journal_id, position.journal_cursor))
        if page.cursor is None:
            return
        here = {"journal_id": position.journal_id, "journal_cursor": position.journal_cursor}
        there = {"journal_id": page.journal_id, "journal_cursor": page.cursor}
        entries = _not_yet_recorded(page.entries)
        with transaction.atomic():
            if not Node.objects.filter(pk=position.pk, **here).update(**there):
                return
            for entry in entries:
                try:
                    with transaction.atomic():
                        _apply_entry(entry)
                except (LookupError, TypeError, ValueError):
                    # Left in place, one bad entry would keep every later one from being read.
                    log.exception("A journal entry of session %s is dropped", entry.session)
        assign(position, there)


def _not_yet_recorded(entries: list[JournalEntry]) -> list[JournalEntry]:
    """Web records the end of most commands itself. A query for each would hold up every writer."""
    ended = [entry.event.command for entry in entries if isinstance(entry.event, CommandOutcome)]
    unfinished = set(
        Command.objects.filter(pk__in=ended, state__in=Command.UNFINISHED).values_list("pk", flat=True)
    )
    return [
        entry
        for entry in entries
        if not isinstance(entry.event, CommandOutcome) or entry.event.command in unfinished
    ]


def _apply_entry(entry: JournalEntry) -> None:
    event = entry.event
    # A rollback brings programs back, and must not be undone by a late report of their earlier end.
    its_own = {"session": entry.session, "generation__lte": entry.generation}
    if isinstance(event, CommandOutcome):
        for command in Command.objects.filter(pk=event.command, **its_own):
            commands.record_outcome(command, event)
    elif isinstance(event, TerminalOutcome):
        for terminal in Terminal.objects.filter(pk=event.terminal, **its_own):
            terminals.record_outcome(terminal, event)
    elif session := Session.objects.filter(pk=entry.session).first():
        session.generation, at = entry.generation, datetime.fromtimestamp(entry.at, UTC)
        if isinstance(event, EgressDenied):
            egress_rules.record_denial(session, event, at)
        elif isinstance(event, AllowanceUsed):
            allowances.record_use(session, event.allowance)
        elif isinstance(event, CredentialUsed):
            credentials.record_use(session, event, at)
        else:
            detail = to_builtins(event)
            audit.record(detail.pop("kind"), session, actor=SYSTEM, **detail)


def _find_undelivered(statuses: dict[UUID, Status]) -> None:
    """Settle the commands and terminals of running sessions that the node is not running."""
    known = {key for status in statuses.values() if status.running for key in status.running.programs}
    old = {"session__state": State.RUNNING, "created_at__lt": timezone.now() - commands.DELIVERY_TIME}
    for command in Command.objects.filter(state__in=Command.UNFINISHED, **old):
        if command.id not in known:
            commands.view_commands(command.session, [command])
    for terminal in Terminal.objects.filter(state=Terminal.State.RUNNING, **old):
        if terminal.id not in known:
            terminals.refresh_terminals(terminal.session, [terminal])
