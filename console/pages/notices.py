"""Notices of lost state for the terminal page, whose users never see a command's response."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.http import HttpResponse

from console.pages.base import UserRequest, page
from console.pages.session import redirect_to_session
from console.pages.session_status import SessionStatus, why_no_memory
from sessions.core.access import Can, session_for
from sessions.core.errors import Unavailable
from sessions.models import Session
from sessions.work import commands

# Stored in the Django session, so that one user's dismissal hides nothing from another.
_DISMISSED, MAX_DISMISSED = "dismissed_notices", 200
_KEY_LENGTH = 16


@dataclass(frozen=True)
class Notice:
    key: str
    kind: str
    detail: str
    at: datetime | None = None


def _key(session: Session, *parts: object) -> str:
    return hashlib.sha256(repr((session.id, parts)).encode()).hexdigest()[:_KEY_LENGTH]


def _undismissed(request: UserRequest, notices: list[Notice]) -> list[Notice]:
    return [notice for notice in notices if notice.key not in request.session.get(_DISMISSED, [])]


def earlier_memory_loss(request: UserRequest, session_status: SessionStatus) -> list[Notice]:
    """The latest memory loss, unless the heading shows it. The audit log outlasts a command's notice."""
    session = session_status.session
    if session_status.just_lost_memory or session.kept == Session.Kept.FILES or not session.last_resume:
        return []
    losses = session.events.filter(kind="session_resumed", detail__memory=False).order_by("-id")[:1]
    return _undismissed(
        request,
        [
            Notice(_key(session, loss.id), "memory_lost", why_no_memory(loss.detail), loss.at)
            for loss in losses
        ],
    )


def other_losses(request: UserRequest, session: Session) -> list[Notice]:
    """Notices that no command has returned yet."""
    pending = []
    with suppress(Unavailable):
        pending = [each for each in commands.pending_notices(session) if each["kind"] != "memory_lost"]
    return _undismissed(
        request, [Notice(_key(session, each), each["kind"], each["detail"]) for each in pending]
    )


@page("POST")
def dismiss(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.WATCH)
    keys = [*request.session.get(_DISMISSED, []), request.GET.get("key", "")[:_KEY_LENGTH]]
    request.session[_DISMISSED] = keys[-MAX_DISMISSED:]
    return redirect_to_session(request, session)
