"""The tools that read, write, edit and find files."""

from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from console.mcp.command_tools import outcome
from console.mcp.results import (
    IMAGES_WITHHELD,
    MAX_CHARACTERS,
    MAX_LISTED,
    Content,
    result,
    with_images,
    with_notices,
)
from console.mcp.server import READ_ONLY, Path, SessionId, identify, in_session, server
from runtimes.terminal.safe_text import label
from sessions.core.actors import Actor
from sessions.models import Command, Session
from sessions.work import edits, entries, excerpts, files, searching

# It leaves room for the escapes of a few control characters.
PAGE_BYTES = MAX_CHARACTERS - 2000


@server.tool(structured_output=False, annotations=READ_ONLY)
async def read_file(
    context: Context,
    session: SessionId,
    path: Path,
    first_line: Annotated[int, Field(ge=1, le=2**50)] = 1,
    lines: Annotated[int | None, Field(ge=1, description="At most this many lines.")] = None,
    offset: Annotated[
        int, Field(ge=0, le=2**50, description="Start at this byte, and count lines from there.")
    ] = 0,
) -> list[Content]:
    """Read a text file, or see a PNG, JPEG, GIF, WebP or BMP image.

    Returns up to 28,000 bytes of text, and says how to read on. Control characters are shown as escapes.
    """

    def work(found: Session, actor: Actor) -> list[Content]:
        read = excerpts.read_excerpt(
            found, path, actor=actor, max_bytes=PAGE_BYTES, offset=offset, first_line=first_line, lines=lines
        )
        summary = f"It has {read.size} bytes."
        if isinstance(read, excerpts.Lines):
            return [result(summary + _range(read, None if offset else first_line), file=read.text)]
        if read.png is None:
            return [f"{summary} {IMAGES_WITHHELD}"]
        return with_images(f"{summary} It is {read.width} by {read.height} pixels.", [read.png])

    return await in_session(context, session, work)


def _range(read: excerpts.Lines, first_line: int | None) -> str:
    if not (read.start or read.more):
        return ""
    if first_line and not read.ends_within_line:
        shown, then = (
            f"lines {first_line} to {first_line + read.count - 1}",
            f"first_line={first_line + read.count}",
        )
    else:
        shown, then = f"bytes {read.start} to {read.end - 1}", f"offset={read.end} and no first_line"
    return f" These are {shown}. " + (f"Read on with {then}." if read.more else "That is the end.")


@server.tool(
    structured_output=False, annotations=ToolAnnotations(idempotent_hint=True, open_world_hint=False)
)
async def write_file(context: Context, session: SessionId, path: Path, content: str) -> str:
    """Create or replace a text file, and any missing parent folders."""

    def work(found: Session, actor: Actor) -> str:
        written = files.write_file(found, path, filter(None, [content.encode()]), actor=actor)
        return f"Wrote {written.size} bytes."

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=ToolAnnotations(open_world_hint=False))
async def edit_file(
    context: Context,
    session: SessionId,
    path: Path,
    old_text: Annotated[str, Field(description="Exact text, with its indentation. It must occur once.")],
    new_text: str,
    replace_all: Annotated[bool, Field(description="Replace every occurrence instead.")] = False,
) -> str:
    """Replace exact text in a file. Its line endings, its mode and all its other bytes stay as they are."""

    def work(found: Session, actor: Actor) -> str:
        done = edits.edit_file(found, path, old_text, new_text, actor=actor, replace_all=replace_all)
        what = "1 match," if done.matches == 1 else f"{done.matches} matches, the first"
        return f"Replaced {what} on line {done.line}. The file has {done.size} bytes."

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=READ_ONLY)
async def list_directory(context: Context, session: SessionId, path: Path = files.WORKSPACE) -> str:
    """List a folder: each entry's type, size in bytes and name."""

    def work(found: Session, actor: Actor) -> str:
        page, more = entries.list_directory(found, path, actor=actor, limit=MAX_LISTED)
        summary = (
            f"The first {len(page)} entries. Use run with ls for the rest."
            if more
            else f"{len(page)} entries."
        )
        return result(
            summary,
            entries="\n".join(f"{each.type} {each.size} {label(each.name)}" for each in page),
        )

    return await in_session(context, session, work)


@server.tool(structured_output=False, annotations=READ_ONLY)
async def search(
    context: Context,
    session: SessionId,
    pattern: Annotated[
        str, Field(description="A Python regular expression, tried on each line. Leave it out to list files.")
    ] = "",
    glob: Annotated[
        str, Field(description="Only files like this, such as *.py, *.{js,ts} or src/**/test_*.")
    ] = "",
    path: Path = files.WORKSPACE,
    ignore_case: Annotated[bool, Field(description="For the pattern.")] = False,
    context_lines: Annotated[int, Field(ge=0, le=20, description="Lines to show around a match.")] = 0,
    limit: Annotated[int, Field(ge=1, le=1000, description="At most this many matches.")] = 100,
) -> str:
    """Find text in the files under a path, as path:line:text. With only a glob, find files, as size and path.

    Skips symbolic links, what git ignores, and .git, node_modules, .venv and __pycache__ folders. To search
    one of those, give it as the path. A pattern also skips binary files.
    """

    def work(found: Session, actor: Actor) -> str:
        view = searching.search(
            found,
            path,
            actor=actor,
            waiter=identify(context),
            pattern=pattern,
            glob=glob,
            ignore_case=ignore_case,
            context_lines=context_lines,
            limit=limit,
        )
        command = view.command
        if command.exit_code == 0:
            summary = "These are all the matches." if view.stdout else "Nothing matches."
        elif command.exit_code == searching.MORE:
            summary = "These are the first matches. There are more: narrow the search."
        elif command.state == Command.State.TIMED_OUT:
            summary = f"It was stopped after {searching.TIMEOUT_SECONDS} seconds. Narrow the search."
        else:
            raise ToolError(outcome(view))
        return with_notices(summary, command.notices, matches=view.stdout, errors=view.stderr)

    return await in_session(context, session, work)
