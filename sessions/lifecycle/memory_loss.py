"""Marks the audit event at which a session lost memory that nobody asked to discard, once for each loss.

Each function takes the session as it was before, and gives details to add to the event.
"""

from runtimes.protocol.records import Launched, Outcome
from sessions.models import Session

# The node's reasons for a stop that the user chose, or that the session's runtime class always needs.
_EXPECTED = ("memory_discarded", "files_only", "published", "checkpointed", "seeding")


def at_stop(session: Session, outcome: Outcome) -> dict[str, str]:
    had_memory = session.awake_since is not None or session.kept == Session.Kept.SNAPSHOT
    # The node hears of a move to another build as a request to discard.
    reason = session.reason if session.reason == "build_changed" else outcome.stopped.reason
    if outcome.snapshot or not had_memory or reason in _EXPECTED:
        return {}
    return {"memory_lost": reason or "interrupted"}


def at_launch(session: Session, launched: Launched) -> dict[str, str]:
    had_memory = session.seed.memory if session.seed else session.kept == Session.Kept.SNAPSHOT
    if launched.memory or not had_memory or launched.reason in _EXPECTED:
        return {}
    return {"memory_lost": launched.reason or "no_snapshot"}
