"""Removing the images, agent copies and runsc builds that no installation on a store needs.

Each installation registers in the store. What it uses is read from its own files, even while it is stopped.
"""

import hashlib
import math
import os
import re
import shlex
import sqlite3
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from runtimes.base import databases
from runtimes.base.durable import read_json, write_json
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError
from runtimes.images.builds import BuildStore
from runtimes.images.digest_store import DigestStore, read_manifest, write_manifest
from runtimes.images.image_store import ImageStore
from runtimes.images.sharing import FETCHING

# An image or agent is chosen a moment before the row or record that refers to it is written.
GRACE_SECONDS = 300
KINDS = ("image", "agent", "build", "disk")
# In the node's folder: a record for each image that a tenant has imported.
IMPORT_RECORDS = "images"
_REPORT = "needed-v1.json"
_LIVE_SESSIONS = "SELECT DISTINCT image_digest, runtime_build FROM sandboxes_session WHERE state != 'ended'"


@dataclass
class Collected:
    removed: list[dict[str, str]] = field(default_factory=list)
    # Unused, but only since a moment ago.
    waiting: list[dict[str, str]] = field(default_factory=list)


def _registration_of(store: Path, data: Path) -> tuple[Path, str]:
    # A store inside its data folder moves with it.
    location = os.path.relpath(data, store) if store.is_relative_to(data) else str(data)
    return (
        store / "installations" / f"{hashlib.sha256(os.fsencode(location)).hexdigest()[:32]}.json",
        location,
    )


def register(layout: Layout, current: Iterable[str] = ()) -> None:
    """`current` is what its node gives new sandboxes."""
    registration, location = _registration_of(layout.images, layout.data)
    DigestStore(registration.parent).ensure_private()
    write_manifest(registration, data=location, current=sorted(current))


def forget(store: Path, data: Path) -> None:
    try:
        _registration_of(store, data)[0].unlink()
    except FileNotFoundError:
        raise SetupError(f"No installation in {data} is known to use {store}.") from None


def report_in_use(layout: Layout, digests: list[str]) -> None:
    """What the database's sessions name now, for a collector that cannot read the database."""
    write_json(layout.node / _REPORT, {"at": time.time(), "digests": digests})


def in_use(store: Path) -> tuple[set[str], float]:
    """The digests in use, and as of when. Raises if unsure, since a wrong answer would break snapshots."""
    as_of = time.time()
    digests = {image.digest for image in ImageStore(store).all()}
    if build := BuildStore(store).newest():
        digests.add(build.digest)
    for layout, current in _installations(store):
        try:
            named, named_at = _named_by_rows(layout)
            digests |= {*current, *named, *_named_by_records(layout), *imported_by(layout)}
            as_of = min(as_of, named_at)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"Nothing is collected, since the installation in {layout.data} uses this store and cannot "
                f"be read ({error}). If it is gone for good, run:\n"
                f"  stockade image collect --forget {shlex.quote(str(layout.data))}"
            ) from error
    return digests, as_of


def _installations(store: Path) -> list[tuple[Layout, list[str]]]:
    registrations = filter(None, map(read_manifest, sorted(store.glob("installations/*.json"))))
    return [
        (Layout(Path(os.path.normpath(store / each["data"])), store), each["current"])
        for each in registrations
    ]


def imported_by(layout: Layout) -> list[str]:
    """The digest of each image that its tenants have imported."""
    records = map(read_manifest, (layout.node / IMPORT_RECORDS).glob("*.json"))
    return [record["digest"] for record in records if record]


def imports_of(store: Path, digest: str) -> int:
    """In every installation, since one that was restored from a backup has its original's tenants."""
    return sum(imported_by(layout).count(digest) for layout, _ in _installations(store))


def _named_by_rows(layout: Layout) -> tuple[set[str], float]:
    """A queued session has only its row."""
    if not layout.database.exists() and (layout.node / _REPORT).exists():
        report = read_json(layout.node / _REPORT)
        return set(report["digests"]), report["at"]
    with databases.read_only(layout.database) as database:
        return {digest for row in database.execute(_LIVE_SESSIONS) for digest in row}, math.inf


def _named_by_records(layout: Layout) -> set[str]:
    """A session that the database has lost has only the node's record."""
    digests: set[str] = set()
    folders = layout.node / "sessions"
    for name in os.listdir(folders) if folders.exists() else []:
        with suppress(FileNotFoundError, NotADirectoryError):
            # As text, so that a record in a later format, or a damaged one, still keeps what it names.
            text = (folders / name / "record.json").read_text(errors="replace")
            if '"phase": "ended"' not in text[:32]:
                with suppress(FileNotFoundError):
                    text += (folders / name / "snapshot.json").read_text(errors="replace")
                digests.update(re.findall(r"sha256:[0-9a-f]{64}", text))
    for manifest in layout.node.glob("checkpoints/*/checkpoint.json"):
        with suppress(FileNotFoundError):
            digests.update(re.findall(r"sha256:[0-9a-f]{64}", manifest.read_text(errors="replace")))
    return digests


def refuse_to_wait(waiting: str) -> None:
    """As `progress`, it makes a lock that is held an error."""
    raise BlockingIOError(waiting)


def collect(store: Path, progress: Progress, *, grace_seconds: float = GRACE_SECONDS) -> Collected:
    stores = {kind: DigestStore(store / f"{kind}s") for kind in KINDS if (store / f"{kind}s").is_dir()}
    collected = Collected()
    # Taking this lock removes what a killed build or fetch has left.
    for work in (ImageStore(store).build_folder, *map(DigestStore, (store / FETCHING).glob("*"))):
        with suppress(BlockingIOError, FileNotFoundError), work.locked(refuse_to_wait):
            pass
    with ExitStack() as locks:
        for entries in stores.values():
            locks.enter_context(entries.locked(progress))
        keep, as_of = in_use(store)
        cutoff = as_of - grace_seconds
        for kind, entries in stores.items():
            for digest in sorted(set(entries.digests()) - keep):
                if entries.touched_at(digest) > cutoff:
                    collected.waiting.append({"kind": kind, "digest": digest})
                else:
                    entries.discard(digest)
                    collected.removed.append({"kind": kind, "digest": digest})
    return collected
