"""What goes into a backup, and the order that makes it consistent.

Every session is held still while the database is read, so the backup shows one moment. Checkpoints,
blobs and the store's entries never change, and are copied after the sessions have been let go.
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from runtimes import drivers
from runtimes.backup import encryption, inventory, moment
from runtimes.backup.archive import DATA, INVENTORY, KEY, STORE
from runtimes.backup.dumps import Server
from runtimes.backup.holding import HoldCall, SessionHold
from runtimes.backup.node_folder import add_node, included_children
from runtimes.backup.writer import Writer
from runtimes.base.durable import sync_path
from runtimes.base.layout import Layout
from runtimes.base.pinning import blobs_pinned
from runtimes.base.tools import Progress, SetupError
from runtimes.images import garbage
from runtimes.images.builds import BuildStore
from runtimes.images.digest_store import DIGEST, read_manifest
from runtimes.images.image_store import NAME_SUFFIX
from runtimes.protocol.checkpoints import Taken as Manifest
from runtimes.protocol.records import Record
from runtimes.storage.checkpoints import StoredCheckpoint
from runtimes.storage.snapshots import Damaged

# In the data folder, and among the excluded files.
SCRATCH_PREFIX, SCRATCH_SUFFIX = "backup-", ".new"


@dataclass(frozen=True)
class Choices:
    key_file: Path
    with_key: bool
    with_store: bool
    recipients: Sequence[encryption.Recipient]
    # None for SQLite.
    server: Server | None

    @property
    def key_to_copy(self) -> Path | None:
        return self.key_file if self.with_key else None


@dataclass(frozen=True)
class Taken:
    sessions: int
    checkpoints: int
    # A sentence for each thing that it lacks.
    notes: list[str]


def take(layout: Layout, destination: Path, call: HoldCall | None, choices: Choices, say: Progress) -> Taken:
    """`call` is an open `HoldForBackup`, if the node runs."""
    if choices.with_store and layout.node.exists() and not (layout.images / "images").is_dir():
        raise SetupError(
            f"There is no store in {layout.images}. Set STOCKADE_IMAGES as it is set for `stockade up`, "
            "or use --without-store."
        )
    hold = SessionHold(layout, call)

    def hold_the_rest() -> list[Path]:
        hold.hold_new()
        return [*layout.data.glob("*.sqlite3"), *layout.node.glob("*.sqlite3")]

    with draft_of(layout, destination, choices) as (file, scratch), blobs_pinned(layout):
        hold.hold_new()
        services = {"services": ["database"]} if choices.server else {}
        writer = Writer(file, taken_at=datetime.now(UTC).isoformat(timespec="seconds"), **services)
        # Most of those that were made meanwhile, so that writers wait for few.
        hold.hold_new()
        with moment.copied(layout, choices.server, choices.key_to_copy, scratch, hold_the_rest) as copied:
            if choices.server:
                inventory.write(scratch / INVENTORY, inventory.blobs_in(copied.view))
        if copied.key:
            writer.add_bytes(KEY, copied.key)
        writer.add_folder(DATA, layout.data)
        # While the sessions are held, so that none is later than the database.
        checkpoints = [each for each in StoredCheckpoint.all(layout.node) if each.is_whole]
        if layout.node.exists():
            add_node(writer, layout, hold, checkpoints, scratch)
        for name, copy in copied.copies.items():
            writer.add_tree(name, copy)
        _add_the_rest(writer, layout, choices)
        if choices.server:
            _require_blobs(layout, scratch / INVENTORY)
        records = [record for record in hold.records.values() if record and record.spec]
        if choices.with_store and layout.images.exists():
            _add_store(writer, layout, [*records, *_manifests(checkpoints)], say)
        writer.finish()
    notes = [
        f"It has the files of session {uuid.UUID(name)}, and not its memory. {why}"
        for name, why in sorted(hold.without_memory.items())
    ]
    return Taken(len(records), len(checkpoints), notes)


@contextmanager
def draft_of(layout: Layout, destination: Path, choices: Choices) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a stream, which becomes `destination` once it is whole, and a scratch folder."""
    recipients = choices.recipients
    # A backup that was killed leaves one.
    for stale in layout.data.glob(f"{SCRATCH_PREFIX}*{SCRATCH_SUFFIX}"):
        shutil.rmtree(stale)
    with (
        TemporaryDirectory(prefix="stockade-unfinished-", dir=destination.parent) as beside,
        # Scratch copies are not encrypted, so they must stay off the disk that an encrypted backup goes to.
        TemporaryDirectory(SCRATCH_SUFFIX, SCRATCH_PREFIX, layout.data if recipients else beside) as scratch,
    ):
        draft = Path(beside, "draft")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            with encryption.encrypting(file, recipients) if recipients else nullcontext(file) as plain:
                yield plain, Path(scratch)
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(destination):
            raise SetupError(f"{destination} appeared meanwhile, and is not replaced. Choose another name.")
        draft.rename(destination)
    sync_path(destination.parent)


def _require_blobs(layout: Layout, listed: Path) -> None:
    """With PostgreSQL, web and workers may have other data folders, where they store and erase unchecked."""
    for item in inventory.read(listed):
        if not (layout.blobs / item.name).exists():
            raise SetupError(
                f"No backup was made, because the upload or artifact {item.name} is not in {layout.blobs}. "
                "Every web and worker must share that folder. If it has just been deleted, try again."
            )


def _add_the_rest(writer: Writer, layout: Layout, choices: Choices) -> None:
    apart = (layout.node, layout.images, layout.data / "store", layout.database_copies, choices.key_file)
    owner = layout.data.stat().st_uid
    for path in included_children(layout.data):
        if path in apart or path.resolve() in apart:
            continue
        # `blobs` may be a link to another disk. Root must not fetch for the owner what is not theirs.
        followed = path.is_symlink() and path.exists() and path.stat().st_uid == owner
        if path.is_symlink() and not followed:
            raise SetupError(f"{path} is a link to nothing that the data folder's owner owns. Remove it.")
        writer.add_tree(f"{DATA}/{path.name}", path.resolve(), without=("drafts",))


def _manifests(checkpoints: list[StoredCheckpoint]) -> Iterator[Manifest]:
    for checkpoint in checkpoints:
        with suppress(Damaged):
            yield checkpoint.read()


def _add_store(writer: Writer, layout: Layout, records: list[Record | Manifest], say: Progress) -> None:
    """What sessions and checkpoints were last run with, and what a new session could get."""
    store = layout.images
    pointers = sorted(store.glob(f"*/*{NAME_SUFFIX}"))
    digests = set(garbage.imported_by(layout))
    for record in records:
        assert record.spec
        builds_are_stored = drivers.DRIVERS[record.spec.driver].build_folder
        digests.update(
            digest for kind, digest in record.origin.items() if kind != "build" or builds_are_stored
        )
        digests.add(record.spec.image_digest)
    digests.update(manifest["digest"] for manifest in map(read_manifest, pointers) if manifest)
    if build := BuildStore(store).newest():
        digests.add(build.digest)
    entries = []
    for match in filter(None, map(DIGEST.fullmatch, sorted(digests))):
        if not (found := list(store.glob(f"*/{match[1]}"))):
            say(f"Warning: {match[0]} is missing from the store. `stockade doctor` says what needs it.")
        entries += found
    writer.add_folder(STORE, store)
    for parent in sorted({path.parent for path in entries + pointers}):
        writer.add_folder(f"{STORE}/{parent.name}", parent)
    for path in entries + pointers:
        writer.add_tree(f"{STORE}/{path.relative_to(store)}", path)
