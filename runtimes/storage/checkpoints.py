"""A checkpoint's folder. It is whole once it has its manifest, and never changes after that."""

import os
import shutil
from pathlib import Path

from msgspec import convert, to_builtins

from runtimes.base.durable import read_json, sync_filesystem, sync_path, sync_tree, write_json
from runtimes.base.sizes import allocated_bytes
from runtimes.protocol.checkpoints import Taken
from runtimes.storage.snapshots import Damaged, Snapshot

FOLDER, MANIFEST, FORMAT = "checkpoints", "checkpoint.json", 1
COMMANDS, TERMINALS = "commands", "terminals"


class StoredCheckpoint:
    def __init__(self, node_folder: Path, checkpoint: str) -> None:
        self.id, self.folder = checkpoint, node_folder / FOLDER / checkpoint
        self.snapshot, self.input_folder = Snapshot(self.folder), self.folder / "input"
        self._manifest = self.folder / MANIFEST

    @classmethod
    def all(cls, node_folder: Path) -> list["StoredCheckpoint"]:
        return [cls(node_folder, folder.name) for folder in (node_folder / FOLDER).glob("?" * 32)]

    @property
    def is_whole(self) -> bool:
        return self._manifest.exists()

    def begin(self) -> None:
        """Durably, or a power cut could leave a volume that nothing would ever erase."""
        self.folder.mkdir(parents=True)
        sync_path(self.folder.parent)

    def commit(self, taken: Taken) -> None:
        for name in (COMMANDS, TERMINALS):
            sync_tree(self.folder / name)
        write_json(self._manifest, to_builtins(taken))

    def read(self) -> Taken:
        try:
            taken = convert(read_json(self._manifest), Taken)
        except FileNotFoundError:
            raise Damaged("The checkpoint is not on this node.") from None
        except (OSError, ValueError) as error:
            raise Damaged("The checkpoint's manifest cannot be read.") from error
        if taken.format != FORMAT:
            raise Damaged(f"The checkpoint has format {taken.format}, which this release does not know.")
        return taken

    def program_bytes(self) -> int:
        return allocated_bytes(self.folder / COMMANDS) + allocated_bytes(self.folder / TERMINALS)

    def memory_bytes(self) -> int:
        return allocated_bytes(self.snapshot.folder)

    def invalidate(self) -> None:
        if self.is_whole:
            self._manifest.unlink()
            sync_path(self.folder)

    def erase(self) -> None:
        """Its volume must be gone already."""
        if self.folder.exists():
            shutil.rmtree(self.folder)


def link_missing(source: Path, target: Path) -> None:
    """Durably hard-link a tree into another. What is there stays, and no symbolic link is followed."""
    target.mkdir(parents=True, exist_ok=True)
    if not (source.exists() and os.listdir(source)):
        return
    waiting = [(source, target)]
    while waiting:
        source, target = waiting.pop()
        present = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(target)}
        for entry in os.scandir(source):
            if entry.is_dir(follow_symlinks=False) and present.get(entry.name, True):
                (target / entry.name).mkdir(exist_ok=True)
                waiting.append((source / entry.name, target / entry.name))
            elif entry.name not in present:
                os.link(entry.path, target / entry.name, follow_symlinks=False)
    sync_filesystem(target)
