"""`stockade move`: an embedded installation's database into PostgreSQL, and its blobs into a bucket.

Nothing is set aside until all has been read back and compared, so it is safe to interrupt and to repeat.
"""

import hashlib
import sqlite3
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.core.files import File
from django.core.files.storage import storages

from console.cli import data_locations
from console.cli.migration import migrate
from console.cli.output import say
from console.cli.startup import load_django, setup_lock
from console.common import data_folder, services
from runtimes.base import databases
from runtimes.base.durable import sync_path
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from sessions.core.errors import Refusal

OLD_DATA_FOLDER = "before-moving"
FILES_AT_ONCE = 16


def run(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    if not data_locations.configured():
        raise SetupError(f"Set {services.DATABASE}, {services.STORAGE} or both to the destination.")
    load_django(layout)
    data_locations.require_none_unset(layout)
    if not (parts := data_locations.to_move(layout)):
        raise SetupError(f"There is nothing to move in {layout.data}.")
    for name in ("up", "web", "worker", "backup"):
        if data_folder.take_lock(layout, name) is None:
            raise SetupError(f"`stockade {name}` is running on {layout.data}. Stop it first.")
    from sessions.core.actors import SYSTEM
    from sessions.lifecycle.restoration import record_move

    try:
        with setup_lock(layout):
            migrate(layout)
            details = {"files": _copy_blobs(layout)} if "storage" in parts else {}
            if "database" in parts:
                from console.cli.maintenance.move_rows import copy_rows

                details["rows"] = copy_rows(services.embedded_database(layout))
            data_locations.record(layout)
            kept = [_set_aside(layout, part) for part in parts]
            record_move(actor=SYSTEM, **details)
    except (Refusal, OSError, sqlite3.Error) as error:
        raise SetupError(f"The move stopped, and can be run again. {error}") from error
    say(f"Moved {' and '.join(f'{count} {kind}' for kind, count in details.items())}, and read them back.")
    say(f"Start Stockade with these settings. Once it works, delete {' and '.join(map(str, kept))}.")


def _copy_blobs(layout: Layout) -> int:
    bucket = storages["blobs"]

    def copy(path: Path) -> None:
        name = str(path.relative_to(layout.blobs))
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            bucket.save(name, File(file))
        with bucket.open(name) as stored:
            if hashlib.file_digest(stored.file, "sha256").digest() != digest:  # type: ignore[call-overload]
                raise SetupError(f"The bucket returned different bytes for {name}. Nothing was moved.")

    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        return len(list(threads.map(copy, layout.blobs.glob("v1/*/*/*"))))


def _set_aside(layout: Layout, part: str) -> Path:
    if part == "storage":
        # Within `blobs`, which may be another disk.
        kept = (layout.blobs / "v1").rename(layout.blobs / OLD_DATA_FOLDER)
        sync_path(layout.blobs)
        return kept
    kept = layout.data / OLD_DATA_FOLDER / layout.database.name
    kept.parent.mkdir(mode=0o700, exist_ok=True)
    kept.unlink(missing_ok=True)
    with databases.read_snapshot(layout.database) as source:
        databases.copy(source, kept)
    sync_path(kept.parent)
    for path in sorted(layout.data.glob(f"{layout.database.name}*")):
        path.unlink()
    sync_path(layout.data)
    return kept.parent
