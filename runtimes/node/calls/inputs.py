"""The call that fills a session's /input, before its first start."""

import asyncio
import shutil
from pathlib import Path

from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import FileHeader, StoreInput
from runtimes.protocol.wire import Peer


@handles_in_session(StoreInput, must_exist=False)
async def store_input(context: Context, session: Session, request: StoreInput) -> None:
    async with session.lock:
        final, draft = session.input_folder, session.input_folder.with_suffix(".new")
        needed = not final.exists() and session.record.phase != "ended"
        peer = await context.accept(request, needed)
        if not needed:
            return
        try:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(parents=True)
            while isinstance(header := await peer.receive(), FileHeader):
                await _store(peer, draft, header)
            await asyncio.to_thread(sync_filesystem, draft)
            draft.rename(final)
            await asyncio.to_thread(sync_path, final.parent)
        except ConnectionError:
            raise
        except OSError as error:
            raise NodeError("input_failed", f"The host could not store /input: {error.strerror}.") from None
        finally:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)


async def _store(peer: Peer[None, FileHeader | bytes | None], folder: Path, header: FileHeader) -> None:
    # Root writes here, and the caller is not root.
    if {"", ".", ".."} & set(header.path.split("/")):
        raise NodeError("input_failed", "A path of /input leads outside it.")
    path = folder / header.path
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        while file.tell() < header.size and isinstance(data := await peer.receive(), bytes):
            file.write(data)
    path.chmod(0o755 if header.executable else 0o644)
    await asyncio.sleep(0)
