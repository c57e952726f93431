"""The tools for checkpoints, rollback and forks."""

from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations
from pydantic import Field

from console.mcp.results import result
from console.mcp.server import READ_ONLY, SessionId, in_session, server
from console.mcp.session_tools import lost_processes
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.lifecycle import checkpoints, forks
from sessions.lifecycle.rollback import roll_back
from sessions.models import Checkpoint, Session

# No tool deletes a session, so one call must not be able to use up the tenant's quota.
MAX_FORKS = 10

Memory = Annotated[
    bool, Field(description="False saves only the present files. Use it if saving memory was refused.")
]

_ADDS = ToolAnnotations(destructive_hint=False, open_world_hint=False)


@server.tool(structured_output=False, annotations=_ADDS)
async def checkpoint(
    context: Context,
    session: SessionId,
    name: Annotated[str, Field(description="What this state is, such as 'tests pass'.")] = "",
    memory: Memory = True,
) -> str:
    """Save the session's files and running processes, to roll back to or fork later. The session goes on."""

    def work(found: Session, actor: Actor) -> str:
        taken = checkpoints.take_checkpoint(found, actor=actor, name=name, memory=memory)
        why = checkpoints.files_only_reasons([taken]).get(taken.id)
        return f"Checkpoint {taken.id} has {f'files only. {why}' if why else 'the files and processes.'}"

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=READ_ONLY)
async def list_checkpoints(context: Context, session: SessionId) -> str:
    """List the session's checkpoints, newest first: each one's id, time, contents and name."""

    def work(found: Session, actor: Actor) -> str:
        listed = list(checkpoints.checkpoints_of(found).order_by("-created_at"))
        files_only = checkpoints.files_only_reasons(listed)
        lines = (
            f"{each.id} {each.created_at:%Y-%m-%dT%H:%M:%SZ} "
            f"{'files' if each.id in files_only else 'files+processes'} {each.name}"
            for each in listed
        )
        return result(f"{len(listed)} checkpoints.", checkpoints="\n".join(lines))

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=ToolAnnotations(open_world_hint=False))
async def rollback(
    context: Context,
    session: SessionId,
    checkpoint: Annotated[str, Field(description="The id of one of the session's checkpoints.")],
    memory: Memory = True,
) -> str:
    """Put the session's files and processes back to a checkpoint. The present is saved first, as another.

    Commands and terminals that began later end. Nothing outside the sandbox, such as a git push, is undone.
    """

    def work(found: Session, actor: Actor) -> str:
        roll_back(
            found, checkpoints.checkpoint_for(actor, checkpoint, need=Can.WATCH), actor=actor, memory=memory
        )
        saved = checkpoints.checkpoints_of(found).filter(kind=Checkpoint.Kind.BEFORE_ROLLBACK)
        undo = saved.order_by("created_at").last()
        summary = f"Rolled back. The session is {found.state}.{lost_processes(found)}"
        return f"{summary} To undo this, roll back to {undo.id}." if undo else summary

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=_ADDS)
async def fork(
    context: Context,
    session: SessionId,
    count: Annotated[int, Field(ge=1, le=MAX_FORKS)] = 1,
    checkpoint: Annotated[
        str | None, Field(description="The id of a checkpoint to copy, in place of the present state.")
    ] = None,
    memory: Memory = True,
) -> str:
    """Make independent copies of the session, with its files and processes, to try several approaches.

    Returns an id for each, which every tool takes. A queued copy starts once the tenant has room.
    """

    def work(found: Session, actor: Actor) -> str:
        source = None if checkpoint is None else checkpoints.checkpoint_for(actor, checkpoint, need=Can.WATCH)
        copies = forks.fork_session(found, actor=actor, count=count, checkpoint=source, memory=memory)
        return "\n".join(f"Session {copy.id} is {copy.state}.{lost_processes(copy)}" for copy in copies)

    return await in_session(context, session, work)
