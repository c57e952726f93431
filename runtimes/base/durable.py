"""Writing small files so that a crash leaves the old content or the new, never a mix."""

import ctypes
import json
import os
from pathlib import Path
from typing import Any


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for root, _, names in os.walk(folder):
        for name in (*names, "."):
            sync_path(Path(root, name))


def sync_filesystem(path: Path) -> None:
    """Flush everything on the filesystem that holds a path."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any, *, sync: bool = True) -> None:
    """Replace a file in one step. Without `sync` it survives a killed process but not a power cut."""
    draft = path.with_name(path.name + ".new")
    draft.write_text(json.dumps(value))
    if sync:
        sync_path(draft)
    draft.replace(path)
    if sync:
        sync_path(path.parent)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
