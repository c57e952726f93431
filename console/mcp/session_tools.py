"""The tools that open a session and publish its output."""

from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations
from pydantic import Field

from console.mcp.results import MAX_LISTED, result
from console.mcp.server import SessionId, as_caller, in_session, server
from runtimes.terminal.safe_text import label
from sessions.core import access
from sessions.core.actors import Actor
from sessions.lifecycle import managing
from sessions.models import Session
from sessions.review import publications


@server.tool(
    structured_output=False, annotations=ToolAnnotations(destructive_hint=False, idempotent_hint=True)
)
async def open_session(
    context: Context,
    name: Annotated[
        str, Field(min_length=1, description="For example, the project name. A name identifies one session.")
    ],
    image: Annotated[str | None, Field(description="The image of a new session. Optional.")] = None,
    template: Annotated[
        str | None, Field(description="The name of a prepared template to start a new session from.")
    ] = None,
    credentials: Annotated[
        list[str] | None, Field(description="Names of the credentials that a new session may use.")
    ] = None,
) -> str:
    """Return the id of your session with this name, creating it if needed. Every other tool needs the id."""
    request = context.request_context.request
    slug = request.query_params.get("tenant") if request else None

    def work(actor: Actor) -> str:
        tenant = access.tenant_for(actor, slug)
        found, new = managing.find_or_create(
            tenant, name, actor=actor, image=image, template=template, credentials=credentials
        )
        if new:
            return f"Session {found.id} is new, and {found.state}.{lost_processes(found)}"
        return f"Session {found.id} is the one you had, and {found.state}."

    return await as_caller(context, work)


def lost_processes(session: Session) -> str:
    resume = session.last_resume if session.state == Session.State.RUNNING else None
    return (
        f" It has its files, but no processes: {resume['reason']}." if resume and not resume["memory"] else ""
    )


@server.tool(
    structured_output=False, annotations=ToolAnnotations(destructive_hint=False, open_world_hint=False)
)
async def publish(
    context: Context,
    session: SessionId,
    note: Annotated[str, Field(description="Tell the reviewer what the files are.")] = "",
    paths: Annotated[
        list[str] | None, Field(description="Relative to /output. Leave it out for all of it.")
    ] = None,
) -> str:
    """Send the files in /output to a person for review. They can be downloaded once that person approves."""

    def work(found: Session, actor: Actor) -> str:
        row = publications.publish(found, actor=actor, paths=paths, note=note, wait_seconds=45)
        listed = row.artifacts.order_by("path")[:MAX_LISTED]
        return result(
            f"Publication {row.id} is {row.reason or row.state}, with {row.artifacts.count()} files.",
            files="\n".join(f"{each.state} {each.size} {label(each.path)}" for each in listed),
            skipped="\n".join(f"{each['reason']} {label(each['path'])}" for each in row.skipped[:MAX_LISTED]),
        )

    return await in_session(context, session, work)
