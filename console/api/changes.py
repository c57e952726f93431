"""The files that differ between a checkpoint and its session."""

from typing import Any

from ninja import Router, Schema
from pydantic import Field

from console.api.conventions import Request
from runtimes.protocol.comparisons import MAX_CHANGES, ChangeKind, Cut
from runtimes.protocol.files import EntryType
from sessions.core.access import Can
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.work import changes

router = Router(tags=["Checkpoints"])


class FileChange(Schema):
    path: str = Field(description="A byte that is not UTF-8 is shown as `\\xff`.")
    encoded_path: str = Field(description="Its exact bytes, percent-encoded.")
    change: ChangeKind
    type: EntryType
    size: int | None = Field(description="Of a file or a symlink, now.")
    previous_size: int | None = Field(description="Of a file or a symlink, in the checkpoint.")


class Changes(Schema):
    items: list[FileChange] = Field(description=f"At most {MAX_CHANGES}, sorted by path.")
    more: bool = Field(description="Whether other files differ, or may.")
    reason: Cut | None = Field(description="Why the search stopped short.")


@router.get("/checkpoints/{checkpoint_id}/changes", response=Changes)
def list_changes(request: Request, checkpoint_id: str) -> dict[str, Any]:
    """Paths whose content, mode or owner differs now. Does not resume the session."""
    checkpoint = checkpoint_for(request.auth, checkpoint_id, need=Can.CONTROL)
    found = changes.list_changes(checkpoint, actor=request.auth)
    return {"items": found.items, "more": found.cut is not None, "reason": found.cut}
