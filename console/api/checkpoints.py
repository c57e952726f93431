"""Checkpoints, rollback and forks."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Status
from pydantic import BaseModel, Field

from console.api import sessions
from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, WaitSeconds, once, page_of
from sessions.core.access import Can, session_for
from sessions.lifecycle import checkpoints, forks, rollback
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.models import Checkpoint, User

router = Router(tags=["Checkpoints"])


class NewCheckpoint(Body):
    name: str | None = None
    memory: bool = Field(True, description="False saves the files only.")


class Rollback(Body):
    checkpoint: str = Field(description="The id of one of this session's checkpoints.")
    memory: bool = Field(True, description="False saves only the files of the present state.")
    wait_seconds: WaitSeconds = 30


class NewForks(Body):
    count: int = Field(1, ge=1, le=forks.MAX_COUNT)
    checkpoint: str | None = Field(None, description="Copy this checkpoint instead of the present state.")
    memory: bool = Field(True, description="False copies only the files of the present state.")
    labels: dict[str, str] | None = None
    credentials: list[str] | None = Field(
        None, description="By default, those of the source that you may grant."
    )
    wait_seconds: WaitSeconds = 30


class CheckpointOut(BaseModel):
    id: UUID
    session: UUID
    name: str
    kind: Literal["manual", "before_rollback", "before_recovery"]
    maker: str | None
    generation: int = Field(description="The session's, when it was taken.")
    memory: bool = Field(description="Whether it restores running processes. If not, it gives files only.")
    files_only_reason: str | None
    size_bytes: int = Field(description="Its memory, and the files that its session has changed since.")
    created_at: datetime


class Forks(BaseModel):
    items: list[sessions.SessionOut]


def describe(found: list[Checkpoint]) -> list[dict[str, Any]]:
    reasons = checkpoints.files_only_reasons(found)
    makers = {user.pk: user.name for user in User.objects.filter(pk__in={each.maker_id for each in found})}
    return [
        vars(each)
        | {"session": each.session_id, "maker": each.maker_id and makers.get(each.maker_id)}
        | {"memory": each.pk not in reasons, "files_only_reason": reasons.get(each.pk)}
        for each in found
    ]


@router.post("/sessions/{session_id}/checkpoints", response={201: CheckpointOut}, openapi_extra=IDEMPOTENT)
def create_checkpoint(request: Request, session_id: str, body: NewCheckpoint | None = None) -> Status[Any]:
    """Does not resume the session. If its memory cannot be saved: 409 `snapshot_failed`, with `holders`."""
    session, body = session_for(request.auth, session_id, need=Can.CONTROL), body or NewCheckpoint()
    taken = checkpoints.take_checkpoint(
        session, actor=request.auth, name=body.name or "", memory=body.memory, once=once(request, body)
    )
    return Status(201, describe([taken])[0])


@router.get("/sessions/{session_id}/checkpoints", response=Page[CheckpointOut])
def list_checkpoints(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """Newest first."""
    session = session_for(request.auth, session_id, need=Can.WATCH)
    return page_of(checkpoints.checkpoints_of(session), paging, describe, order="-created_at")


@router.get("/checkpoints/{checkpoint_id}", response=CheckpointOut)
def get_checkpoint(request: Request, checkpoint_id: str) -> dict[str, Any]:
    return describe([checkpoint_for(request.auth, checkpoint_id, need=Can.WATCH)])[0]


@router.delete("/checkpoints/{checkpoint_id}", response={204: None})
def delete_checkpoint(request: Request, checkpoint_id: str) -> Status[None]:
    """Copies and templates that were made from it are unharmed."""
    checkpoint = checkpoint_for(request.auth, checkpoint_id, need=Can.CONTROL)
    checkpoints.delete_checkpoint(checkpoint, actor=request.auth)
    return Status(204, None)


@router.post("/sessions/{session_id}/rollback", response=sessions.SessionOut, openapi_extra=IDEMPOTENT)
def roll_back(request: Request, session_id: str, body: Rollback) -> dict[str, Any]:
    """First saves the present state as a checkpoint. Like any resume, it may queue."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    rollback.roll_back(
        session,
        checkpoint_for(request.auth, body.checkpoint, need=Can.WATCH),
        actor=request.auth,
        memory=body.memory,
        once=once(request, body),
        wait_seconds=body.wait_seconds,
    )
    return sessions.describe([session])[0]


@router.post("/sessions/{session_id}/forks", response={201: Forks}, openapi_extra=IDEMPOTENT)
def fork_session(request: Request, session_id: str, body: NewForks | None = None) -> Status[Any]:
    """The caller owns the copies. All are made or none, and those that do not fit the quota are queued."""
    session, body = session_for(request.auth, session_id, need=Can.CONTROL), body or NewForks()
    fields, key = body.model_dump(exclude={"checkpoint"}), once(request, body)
    # A repeat must find its copies even if the checkpoint has gone since.
    if body.checkpoint is not None and not key.is_repeat():
        fields["checkpoint"] = checkpoint_for(request.auth, body.checkpoint, need=Can.WATCH)
    copies = forks.fork_session(session, actor=request.auth, once=key, **fields)
    return Status(201, {"items": sessions.describe(copies)})
