"""What commands and terminals have in common: asking the sandbox to start a program."""

from collections.abc import Callable
from typing import TypeVar

from django.db import transaction

from runtimes.protocol.messages import Reply
from runtimes.terminal.safe_text import safe_text
from sessions.core import audit, validation
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Refusal, Unavailable
from sessions.core.idempotency import Once
from sessions.lifecycle import operations
from sessions.models import Command, Session, Terminal

Program = TypeVar("Program", Command, Terminal)

MAX_SUMMARY_LENGTH = 2000


def check_context(*, user: str, cwd: str | None, env: dict[str, str]) -> None:
    validation.user(user)
    validation.argument("cwd", cwd or "", validation.MAX_PATH_BYTES)
    validation.env(env)


def require_allowed_user(session: Session, user: str) -> None:
    if user == "root" and not session.allows_root:
        raise Forbidden("root_not_allowed", "This session's runtime class does not allow root.")


def summary_of(command: str) -> str:
    cut = "…" if len(command) > MAX_SUMMARY_LENGTH else ""
    return safe_text(command[:MAX_SUMMARY_LENGTH].encode()) + cut


def start(
    program: Program,
    ask_node: Callable[[], Reply],
    *,
    actor: Actor,
    once: Once,
    queue_seconds: float = operations.WAIT_SECONDS,
) -> Reply:
    """Start what has just been recorded. If the sandbox refuses, the record goes so that a retry works."""
    session, rows = program.session, type(program).objects.filter(pk=program.pk)

    def attempt() -> Reply:
        # Once more, since the wake may have taken root away.
        require_allowed_user(session, program.user)
        if program.generation != session.generation:
            program.generation = session.generation
            rows.update(generation=session.generation)
        return ask_node()

    try:
        return operations.while_awake(session, attempt, actor=actor, queue_seconds=queue_seconds)
    except Refusal as refusal:
        # With no answer from the node it may have started all the same. The reconciler will find out.
        unanswered = isinstance(refusal, Unavailable) and refusal.code.startswith("node_")
        if not unanswered or refusal.code == "node_lost":
            subject = type(program).__name__.lower()
            with transaction.atomic():
                event_detail = {subject: str(program.pk), "code": refusal.code}
                audit.record(f"{subject}_refused", session, actor=actor, **event_detail)
                rows.delete()
                once.forget()
        raise
