"""Filling an empty data folder from a verified backup."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runtimes.backup import RESTORE_NOTE, UNFINISHED_RESTORE
from runtimes.backup.archive import DATA, DUMP, INVENTORY, KEY, POOL, STORE
from runtimes.backup.reader import Owner, Reader
from runtimes.backup.services import Services
from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.images import garbage
from runtimes.images.digest_store import DigestStore
from runtimes.storage.pool import FILE as POOL_FILE
from runtimes.storage.pool import Pool

# What XFS needs beside the volumes' data.
POOL_MARGIN_BYTES, BYTES_PER_POOL_MAP_BYTE = 256 * MIB, 50


def require_empty(layout: Layout) -> None:
    if not layout.data.exists():
        return
    # The container image comes with an empty `blobs`.
    ignored = {"lost+found", *([] if any(layout.blobs.glob("*")) else [layout.blobs.name])}
    if not layout.data.is_dir() or set(os.listdir(layout.data)) - ignored:
        raise SetupError(
            f"{layout.data} is not an empty folder, and a restore replaces nothing. "
            "Move it away, or set STOCKADE_DATA to another."
        )


def restore(
    layout: Layout, reader: Reader, services: Services, *, key_file: Path, newcomer: Owner, by: str
) -> None:
    """The data folder's owner gets all but the node's folder and the store. `newcomer` owns a new one."""
    key = reader.read(KEY) if KEY in reader.sizes else b""
    if key and key_file.exists() and not set(key.split()) <= set(key_file.read_bytes().split()):
        raise SetupError(
            f"{key_file} holds another key, and a restore replaces nothing. "
            "Set STOCKADE_KEY_FILE to a new file, or unset it."
        )
    require_empty(layout)
    note = {
        "taken_at": reader.header["taken_at"],
        "restored_at": datetime.now(UTC).isoformat(),
        "by": by,
        "without_nodes": services.bucket is not None,
    }
    with services.reserved():
        _make_folders(layout.data, newcomer)
        _fill(layout, reader, services, note, key, key_file)
    if layout.images.exists() and not services.bucket:
        garbage.register(layout)
    sync_path(layout.data)


def _fill(
    layout: Layout, reader: Reader, services: Services, note: dict[str, Any], key: bytes, key_file: Path
) -> None:
    status = layout.data.stat()
    owner = (status.st_uid, status.st_gid)
    layout.data.chmod(0o700)
    # Only root can enter it, and no command starts while it exists.
    unfinished = layout.data / UNFINISHED_RESTORE
    unfinished.mkdir(mode=0o700)
    sync_path(layout.data)
    try:
        _unpack(layout, reader, unfinished, owner)
        services.send_objects(unfinished, note)
        if key and not key_file.exists():
            _make_folders(key_file.parent, owner)
            _write_private(key_file, key, owner)
        # The backup has one if it was taken straight after a restore.
        (unfinished / DATA / RESTORE_NOTE).unlink(missing_ok=True)
        if not services.server:
            _write_private(unfinished / DATA / RESTORE_NOTE, json.dumps(note).encode(), owner)
        for path in list((unfinished / DATA).iterdir()):
            path.rename(layout.data / path.name)
        sync_filesystem(layout.data)
        services.load_database(unfinished)
    except BaseException:
        _roll_back(layout)
        raise
    shutil.rmtree(unfinished)


def _unpack(layout: Layout, reader: Reader, unfinished: Path, owner: Owner) -> None:
    with ExitStack() as stack:
        drafts = _draft_store_entries(layout, reader, stack)
        pool = stack.enter_context(_draft_pool(layout, reader, unfinished)) if POOL in reader.sizes else None

        def place(name: str) -> tuple[Path, Owner | None] | None:
            top, *parts = name.split("/")
            if top in (DATA, DUMP, INVENTORY):
                return unfinished / name, None if parts[:1] == [layout.node.name] else owner
            if top == POOL and pool:
                return pool.mount_point.joinpath(*parts), None
            if top == STORE and (draft := drafts.get("/".join(parts[:2]))):
                return draft.joinpath(*parts[2:]), None
            return None

        reader.unpack(place)
        for folder in {draft.parent for draft in drafts.values()}:
            sync_filesystem(folder)
        for name, draft in drafts.items():
            # Another installation that shares the store may have been first.
            if not os.path.lexists(layout.images / name):
                draft.rename(layout.images / name)
                sync_path((layout.images / name).parent)


@contextmanager
def _draft_pool(layout: Layout, reader: Reader, unfinished: Path) -> Iterator[Pool]:
    """Volumes go straight into a pool, since the host's own filesystem may be unable to share blocks."""
    size = sum(size for name, size in reader.sizes.items() if name.startswith(f"{POOL}/"))
    needed = size + size // BYTES_PER_POOL_MAP_BYTE + POOL_MARGIN_BYTES
    pool = Pool(unfinished)
    try:
        pool.attach(headroom_bytes=0)
        if needed > pool.available_bytes():
            raise SetupError(
                f"Nothing was restored. The volumes need {needed // MIB} MB free for {layout.data}."
            )
        pool.balance(needed)
        yield pool
        sync_filesystem(pool.mount_point)
    finally:
        pool.detach()
    (unfinished / POOL_FILE).rename(unfinished / DATA / layout.node.name / POOL_FILE)


def _draft_store_entries(layout: Layout, reader: Reader, stack: ExitStack) -> dict[str, Path]:
    """Where to unpack each entry that the store lacks. It may be shared, so what it has stays."""
    scratch: dict[str, Path] = {}
    drafts = {}
    for name in reader.sizes:
        if name.startswith(f"{STORE}/") and name.count("/") == 2:
            _, kind, entry = name.split("/")
            if not os.path.lexists(layout.images / kind / entry):
                if kind not in scratch:
                    DigestStore(layout.images / kind).ensure_private()
                    folder = TemporaryDirectory(prefix=".restore-", dir=layout.images / kind)
                    scratch[kind] = Path(stack.enter_context(folder))
                drafts[f"{kind}/{entry}"] = scratch[kind] / entry
    return drafts


def _make_folders(folder: Path, owner: Owner) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(mode=0o700)
        os.chown(missing, *owner, follow_symlinks=False)


def _write_private(path: Path, content: bytes, owner: Owner) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        os.fchown(file.fileno(), *owner)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    sync_path(path.parent)


def _roll_back(layout: Layout) -> None:
    """The mark goes last, so it stays if anything else does."""
    with suppress(OSError):
        for path in sorted(layout.data.iterdir(), key=lambda path: path.name == UNFINISHED_RESTORE):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif path.name != "lost+found":
                shutil.rmtree(path)
