"""The tools that find a session's servers and show them to people. None makes a link for outsiders."""

from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations
from pydantic import Field

from console.mcp.results import result
from console.mcp.server import READ_ONLY, SessionId, in_session, server
from sessions.core.actors import Actor
from sessions.models import Session
from sessions.work import ports, previews


@server.tool(structured_output=False, annotations=READ_ONLY)
async def list_ports(context: Context, session: SessionId) -> str:
    """List the TCP ports on which the session's programs listen: each one's number and command."""

    def work(found: Session, actor: Actor) -> str:
        if found.state != Session.State.RUNNING:
            return f"The session is {found.state}. Run any command to resume it, and ask again."
        listed = ports.listening(found)
        return result(
            f"{len(listed)} ports.", ports="\n".join(f"{each.port} {each.command}" for each in listed)
        )

    return await in_session(context, session, work)


@server.tool(
    structured_output=False,
    annotations=ToolAnnotations(destructive_hint=False, idempotent_hint=True, open_world_hint=False),
)
async def preview(context: Context, session: SessionId, port: Annotated[int, Field(ge=1, le=65535)]) -> str:
    """Return a URL at which a person can open the web app on this port. The app may listen on localhost."""

    def work(found: Session, actor: Actor) -> str:
        url = previews.url_of(previews.preview_of_port(found, port, actor=actor))
        return f"Give the user this URL. It opens for those who sign in and may control the session.\n{url}"

    return await in_session(context, session, work)
