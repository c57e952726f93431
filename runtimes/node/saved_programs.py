"""The commands and terminals that run in a checkpoint's memory: saving them, and reviving them elsewhere.

An agent knows each by the id that it began with, so a record keeps that name whatever its id becomes.
"""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

from msgspec import structs, to_builtins

from runtimes.base.durable import write_json
from runtimes.node import shells
from runtimes.node.session import Session
from runtimes.storage.checkpoints import COMMANDS, TERMINALS
from runtimes.terminal.segments import segment_numbers, segment_path


class SavedPrograms:
    """Made while the guest is paused. The node then has all that it has acknowledged, and nothing newer."""

    def __init__(self, session: Session, folder: Path, *, memory: bool) -> None:
        commands = session.commands.running if memory else {}
        terminals = session.terminals.running if memory else {}
        self.commands, self.terminals = list(map(UUID, commands)), list(map(UUID, terminals))
        self._sizes: dict[Path, int] = {}
        self._records: dict[Path, object] = {}
        (folder / COMMANDS).mkdir()
        (folder / TERMINALS).mkdir()
        self._records[folder / COMMANDS / shells.FILE_NAME] = session.commands.shells.stored()
        for name, command in commands.items():
            record = structs.replace(command.counted_record(), guest_name=command.guest_name)
            if record.deadline is not None:
                record.seconds_left, record.deadline = record.deadline - time.time(), None
            self._records[folder / COMMANDS / f"{name}.running"] = to_builtins(record)
            for log in command.logs.values():
                self._link(log.paths(), folder / COMMANDS)
        for name, terminal in terminals.items():
            (target := folder / TERMINALS / name).mkdir()
            stored = structs.replace(terminal.record, guest_name=terminal.guest_name)
            self._records[target / "record.json"] = to_builtins(stored)
            self._link(
                [segment_path(terminal.folder, each) for each in segment_numbers(terminal.folder)], target
            )

    def _link(self, paths: list[Path], folder: Path) -> None:
        for path in paths:
            os.link(path, folder / path.name)
            self._sizes[folder / path.name] = path.stat().st_size

    def write(self) -> None:
        """Once the guest has gone on. The files are only appended to, so each still begins as it did."""
        for path, size_bytes in self._sizes.items():
            draft = shutil.copyfile(path, path.with_name(f"{path.name}.new"))
            os.truncate(draft, size_bytes)
            draft.replace(path)
        for path, record in self._records.items():
            write_json(path, record, sync=False)


def stage(checkpoint_folder: Path, staging: Path, ids: Mapping[UUID, UUID]) -> None:
    """Copy a checkpoint's programs under their new ids."""
    names = {old.hex: new.hex for old, new in ids.items()}
    for kind in (COMMANDS, TERMINALS):
        (staging / kind).mkdir(parents=True)
        for path in (checkpoint_folder / kind).glob("*"):
            name, dot, rest = path.name.partition(".")
            target = staging / kind / f"{names.get(name, name)}{dot}{rest}"
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target)


def revive(session: Session, staging: Path, reason: str) -> None:
    """Those that the session runs and the checkpoint lacks end with `reason`."""
    session.commands.replace_running(staging / COMMANDS, reason)
    session.terminals.replace_running(staging / TERMINALS, reason)
