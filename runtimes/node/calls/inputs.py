"""The call that fills a session's /input, before its first start."""

import asyncio
import shutil
from pathlib import Path

from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.node.calls.dispatch import Context, any_session_call
from runtimes.node.session import Session
from runtimes.protocol.wire import Fields, NodeError, Peer


@any_session_call
async def store_input(context: Context, session: Session) -> Fields:
    """Answers {needed}. If so, it takes {path, size, executable} and the bytes of each file, until {}."""
    async with session.lock:
        final, draft = session.input_folder, session.input_folder.with_suffix(".new")
        needed = not final.exists() and session.record.phase != "ended"
        await context.peer.send({"needed": needed})
        if not needed:
            return {}
        try:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(parents=True)
            while isinstance(entry := await context.peer.receive(), dict) and entry:
                await _store(context.peer, draft, entry)
            await asyncio.to_thread(sync_filesystem, draft)
            draft.rename(final)
            await asyncio.to_thread(sync_path, final.parent)
        except ConnectionError:
            raise
        except OSError as error:
            raise NodeError("input_failed", f"The host could not store /input: {error.strerror}.") from None
        finally:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
    return {}


async def _store(peer: Peer, folder: Path, entry: Fields) -> None:
    # Root writes here, and the caller is not root.
    if {"", ".", ".."} & set(entry["path"].split("/")):
        raise NodeError("input_failed", "A path of /input leads outside it.")
    path = folder / entry["path"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        while file.tell() < entry["size"] and isinstance(data := await peer.receive(), bytes):
            file.write(data)
    path.chmod(0o755 if entry["executable"] else 0o644)
    await asyncio.sleep(0)
