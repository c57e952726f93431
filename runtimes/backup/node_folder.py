"""The node's part of a backup: sessions, checkpoints and their volumes."""

import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from runtimes import drivers
from runtimes.backup.archive import DATA, KEY, POOL
from runtimes.backup.holding import SESSION_NAME, SessionHold
from runtimes.backup.shared_blocks import StoredBlocks
from runtimes.backup.writer import Writer
from runtimes.base.durable import sync_filesystem
from runtimes.base.extents import shared_bytes
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.tools import SetupError
from runtimes.protocol.records import RECORD, Cause, Record
from runtimes.storage import pool
from runtimes.storage.checkpoints import StoredCheckpoint
from runtimes.storage.volumes import VERSION_1, VERSION_2, Volume, VolumeFile

# At the top of the data folder and the node's: what only running processes need, and what is copied apart.
EXCLUDED_FILES = (
    "ballast",
    pool.FILE,
    pool.FOLDER,
    "*.new",
    "lock",
    "*.lock",
    "*.pid",
    "*.sock",
    "broker",
    "*.sqlite3",
    "*.sqlite3-*",
    f"{KEY}*",
)
# In a driver's folder, and in its folder for a session: what only this installation's sandboxes need.
RUNTIME_ONLY = ("run", "volume")


def included_children(folder: Path) -> list[Path]:
    children = sorted(folder.iterdir())
    return [path for path in children if not any(fnmatch(path.name, each) for each in EXCLUDED_FILES)]


def add_node(
    writer: Writer, layout: Layout, hold: SessionHold, checkpoints: list[StoredCheckpoint], scratch: Path
) -> None:
    """Each session is released once it has been copied."""
    with pool.Pool(layout.node).attached(), StoredBlocks() as blocks:
        _NodeFolder(writer, layout, scratch, blocks).add(hold, checkpoints)


class _NodeFolder:
    def __init__(self, writer: Writer, layout: Layout, scratch: Path, blocks: StoredBlocks) -> None:
        self._writer, self._layout, self._scratch, self._blocks = writer, layout, scratch, blocks
        self._pool, self._has_volumes = pool.Pool(layout.node), False

    def add(self, hold: SessionHold, checkpoints: list[StoredCheckpoint]) -> None:
        """`sessions` and each driver's folder alike hold a folder for each session."""
        node = self._layout.node
        children = included_children(node)
        folders = [path for path in children if path.is_dir()]
        of_checkpoints = [path for folder in (node, *folders) if (path := folder / CHECKPOINTS).is_dir()]
        for folder in dict.fromkeys([node, *folders, *of_checkpoints]):
            self._writer.add_folder(self._name(folder), folder)
        for session in hold.one_by_one():
            for folder in folders:
                if folder.name == "sessions":
                    self._add_records(folder / session, hold.without_memory.get(session))
                else:
                    self._add_files(folder / session, folder.name)
        for checkpoint in checkpoints:
            self._add_checkpoint(checkpoint, of_checkpoints)
        shared = [path for folder in folders for path in included_children(folder)]
        for path in [path for path in children if path not in folders] + shared:
            if not SESSION_NAME.fullmatch(path.name) and path.name not in (*RUNTIME_ONLY, CHECKPOINTS):
                self._writer.add_tree(self._name(path), path)

    def _name(self, path: Path) -> str:
        return f"{DATA}/{path.relative_to(self._layout.data)}"

    def _add_checkpoint(self, checkpoint: StoredCheckpoint, folders: list[Path]) -> None:
        try:
            for folder in folders:
                self._add_files(folder / checkpoint.id, folder.parent.name)
        except (FileNotFoundError, SetupError):
            # Otherwise the database had given it up before the backup began, and erases what is left of it.
            if checkpoint.is_whole:
                raise

    def _add_records(self, folder: Path, unsaved: str | None) -> None:
        if unsaved is None:
            self._writer.add_tree(self._name(folder), folder)
            return
        self._writer.add_tree(self._name(folder), folder, without=(RECORD,))
        record = Record.load(folder)
        record.phase = "running"
        record.stopped = Cause("backup", f"It is from a backup that lacks its memory. {unsaved}")
        record.save(self._scratch)
        self._writer.add_tree(self._name(folder / RECORD), self._scratch / RECORD)

    def _add_files(self, folder: Path, driver: str) -> None:
        if not folder.exists():
            return
        if driver in drivers.DRIVERS and drivers.DRIVERS[driver].volumes == "exported":
            self._writer.add_folder(self._name(folder), folder)
            with drivers.backup_of(driver).saved_files(self._layout, folder, self._scratch) as file:
                if file:
                    self._writer.add_tree(self._name(folder / file.name), file)
            return
        volume = Volume(self._pool, folder)
        if os.path.ismount(volume.mount_point):
            # One that has failed is copied as it is.
            with suppress(OSError):
                sync_filesystem(volume.mount_point)
        pooled = volume.file.pooled.exists()
        without = (*RUNTIME_ONLY, VERSION_1, VERSION_2) if pooled else RUNTIME_ONLY
        self._writer.add_tree(self._name(folder), folder, without=without)
        if pooled:
            self._add_volume(volume.file)

    def _add_volume(self, file: VolumeFile) -> None:
        folder = f"{POOL}/{self._pool.volumes.name}"
        if not self._has_volumes:
            self._writer.add_folder(POOL, self._pool.mount_point)
            self._writer.add_folder(folder, self._pool.volumes)
            self._has_volumes = True
        # Before the clone is made, which shares everything.
        name, is_shared = f"{folder}/{file.pooled.name}", shared_bytes(file.pooled) > 0
        with file.clone() as clone:
            extents, shared = self._blocks.split(name, clone.fileno(), remember=is_shared)
            self._writer.add_file(name, file.pooled, clone.fileno(), extents, shared)
