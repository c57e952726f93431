"""Replacing exact text in a session's file. It returns none of the file, so every tenant allows it."""

from runtimes.base.replacing import with_lf
from runtimes.protocol.edits import EditFile, EditOutcome
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid
from sessions.models import Session
from sessions.work.files import as_user, errors_about, full_path, path_detail

# It may wait for the session's other edits.
TIMEOUT_SECONDS = 300


def edit_file(
    session: Session, path: str, old_text: str, new_text: str, *, actor: Actor, replace_all: bool = False
) -> EditOutcome:
    path, old, new = full_path(path), old_text.encode(), new_text.encode()
    if not old:
        raise Invalid("old_text", "It is empty. Give the text to replace.")
    if with_lf(old) == with_lf(new):
        raise Invalid("new_text", "It is the same as old_text. An edit keeps the file's line endings.")
    request = EditFile(session.id, path, old, new, replace_all)
    with errors_about(path):
        outcome = as_user(session, "user", actor, lambda client: client.call(request, TIMEOUT_SECONDS))
        if outcome.state != "edited":
            raise Conflict(outcome.state, f"{_why_not(outcome)} Nothing was changed.")
    audit.record(
        "file_edited", session, actor=actor, **path_detail(path), matches=outcome.matches, size=outcome.size
    )
    return outcome


def _why_not(outcome: EditOutcome) -> str:
    if outcome.state == "several_matches":
        return (
            f"old_text occurs {outcome.matches} times, first on line {outcome.line}. "
            "Add some of the text around it, or set replace_all."
        )
    if outcome.state == "no_match":
        return (
            "old_text does not occur. Read the file again, and copy its spaces and tabs exactly. "
            "Leave out control characters and bytes that are not UTF-8."
        )
    return "A program wrote to the file during the edit. Try again."
