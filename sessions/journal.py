"""Taking in a node's journal: what happened there unasked."""

import logging
from datetime import UTC, datetime

from django.db import transaction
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
from sessions.core import audit, locks
from sessions.core.actors import SYSTEM
from sessions.core.fields import assign
from sessions.egress import allowances, credentials, egress_rules
from sessions.models import Command, Node, Session, Terminal
from sessions.nodes.node import node_named
from sessions.work import commands, terminals

READ_SECONDS = 10

log = logging.getLogger(__name__)


def read(node: Node) -> None:
    while True:
        page = node_named(node.name).call(ReadJournal(node.journal_id, node.journal_cursor), READ_SECONDS)
        if page.cursor is None:
            return
        here = {"journal_id": node.journal_id, "journal_cursor": node.journal_cursor}
        there = {"journal_id": page.journal_id, "journal_cursor": page.cursor}
        entries = _not_yet_recorded(page.entries)
        with transaction.atomic():
            locks.hold(*(locks.session(entry.session) for entry in entries), locks.node(node.name))
            if not Node.objects.filter(pk=node.pk, **here).update(**there):
                return
            for entry in entries:
                try:
                    with transaction.atomic():
                        _apply_entry(node, entry)
                except (LookupError, TypeError, ValueError):
                    # Left in place, one bad entry would keep every later one from being read.
                    log.exception("A journal entry of session %s is dropped", entry.session)
        assign(node, there)


def _not_yet_recorded(entries: list[JournalEntry]) -> list[JournalEntry]:
    """Web records the end of most commands itself. A query for each would keep their sessions locked."""
    ended = [entry.event.command for entry in entries if isinstance(entry.event, CommandOutcome)]
    unfinished = set(
        Command.objects.filter(pk__in=ended, state__in=Command.UNFINISHED).values_list("pk", flat=True)
    )
    return [
        entry
        for entry in entries
        if not isinstance(entry.event, CommandOutcome) or entry.event.command in unfinished
    ]


def _apply_entry(node: Node, entry: JournalEntry) -> None:
    event = entry.event
    # A rollback brings programs back, and must not be undone by a late report of their earlier end.
    its_own = {"session": entry.session, "session__node": node, "generation__lte": entry.generation}
    if isinstance(event, CommandOutcome):
        for command in Command.objects.filter(pk=event.command, **its_own):
            commands.record_outcome(command, event)
    elif isinstance(event, TerminalOutcome):
        for terminal in Terminal.objects.filter(pk=event.terminal, **its_own):
            terminals.record_outcome(terminal, event)
    elif session := Session.objects.filter(pk=entry.session).first():
        session.generation, at = entry.generation, datetime.fromtimestamp(entry.at, UTC)
        # Its traffic belongs in the audit trail even if the node no longer has it.
        if isinstance(event, EgressDenied):
            egress_rules.record_denial(session, event, at)
        elif isinstance(event, AllowanceUsed):
            allowances.record_use(session, event.allowance)
        elif isinstance(event, CredentialUsed):
            credentials.record_use(session, event, at)
        elif session.node_id == node.name:
            detail = to_builtins(event)
            audit.record(detail.pop("kind"), session, actor=SYSTEM, **detail)
