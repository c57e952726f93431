"""The call that fills a session's /input, before its first start."""

import asyncio
import shutil
from pathlib import Path

from runtimes.base.durable import sync_filesystem, sync_path, sync_tree
from runtimes.node import prewarm
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import FileHeader, StoreInput
from runtimes.protocol.wire import Peer

# With more, one flush of the whole filesystem is quicker than one of each file.
MAX_FILES_SYNCED_ALONE = 32


@handles_in_session(StoreInput, must_exist=False)
async def store_input(context: Context, session: Session, request: StoreInput) -> None:
    async with session.lock:
        final, draft = session.input_folder, prewarm.input_draft(session)
        needed = not final.exists() and session.record.phase != "ended"
        peer = await context.accept(request, needed)
        if not needed:
            return
        try:
            # A spare has its empty draft mounted.
            if not session.prewarmed:
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
                draft.mkdir(parents=True)
            links, files = [], 0
            while isinstance(header := await peer.receive(), FileHeader):
                if header.target:
                    links.append(header)
                else:
                    files += 1
                    async with session.disk.writing(header.size):
                        await _store(peer, draft, header)
            await asyncio.to_thread(_make_links, draft, links)
            # `sync_tree` would follow a link.
            sync = sync_filesystem if links or files > MAX_FILES_SYNCED_ALONE else sync_tree
            await asyncio.to_thread(sync, draft)
            draft.rename(final)
            await asyncio.to_thread(sync_path, final.parent)
        except ConnectionError:
            raise
        except OSError as error:
            raise NodeError("input_failed", f"The host could not store /input: {error.strerror}.") from None
        finally:
            if not final.exists():
                # A spare would go on showing the removed folder.
                await prewarm.drop(session)
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)


def _within(folder: Path, path: str) -> Path:
    # Root writes here, and the caller is not root.
    if {"", ".", ".."} & set(path.split("/")):
        raise NodeError("input_failed", "A path of /input leads outside it.")
    return folder / path


def _make_links(folder: Path, links: list[FileHeader]) -> None:
    """Every file and folder is made before the first link, so that nothing is written through one."""
    for link in links:
        _within(folder, link.path).parent.mkdir(parents=True, exist_ok=True)
        if link.folder:
            _within(folder, link.folder).mkdir(parents=True, exist_ok=True)
    for link in links:
        (folder / link.path).symlink_to(link.target)


async def _store(peer: Peer[None, FileHeader | bytes | None], folder: Path, header: FileHeader) -> None:
    path = _within(folder, header.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        while file.tell() < header.size and isinstance(data := await peer.receive(), bytes):
            file.write(data)
    path.chmod(0o755 if header.executable else 0o644)
    await asyncio.sleep(0)
