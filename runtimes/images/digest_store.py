"""A folder of entries named by digest, which several installations may fill at once."""

import fcntl
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runtimes.base.durable import read_json, sync_filesystem, sync_path, write_json
from runtimes.base.tools import Progress, SetupError, run_tool

MANIFEST_FORMAT = 1
DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
DRAFT_PREFIX = "draft-"


def read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = read_json(path)
    except FileNotFoundError:
        return None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise SetupError(f"{path} is damaged. Restore it from a backup, or remove it and start again.")
    if manifest["format"] != MANIFEST_FORMAT:
        raise SetupError(
            f"{path} has format {manifest['format']}, and this Stockade reads format {MANIFEST_FORMAT}. "
            "Upgrade Stockade, or point STOCKADE_IMAGES at another folder."
        )
    return manifest


def write_manifest(path: Path, **fields: Any) -> None:
    write_json(path, {"format": MANIFEST_FORMAT, **fields})


class DigestStore:
    """Entries appear and vanish whole, by a rename, so readers take no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entry(self, digest: str) -> Path:
        return self.folder / digest.removeprefix("sha256:")

    def manifest(self, digest: str) -> dict[str, Any] | None:
        if not DIGEST.fullmatch(digest):
            return None
        return read_manifest(self.entry(digest) / "manifest.json")

    def digests(self) -> list[str]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(digest for name in names if DIGEST.fullmatch(digest := f"sha256:{name}"))

    def ensure_private(self) -> None:
        """Make the folder private: images hold setuid files, and root runs the builds."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise SetupError(
                f"{self.folder} is a link or belongs to another user, so its content cannot be trusted. "
                "Remove it, or point STOCKADE_IMAGES at another folder."
            )
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.folder.chmod(0o700)

    @contextmanager
    def locked(self, progress: Progress) -> Iterator[None]:
        with open(self.folder / "lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another installation that is writing to {self.folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in self.folder.glob(DRAFT_PREFIX + "*"):
                remove_tree(abandoned)
            yield

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A scratch folder on the same filesystem as the entries. The caller holds the lock."""
        folder = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=self.folder))
        try:
            yield folder
        finally:
            remove_tree(folder)

    def publish(self, draft: Path, digest: str, **fields: Any) -> None:
        if self.manifest(digest) is not None:
            return
        write_manifest(draft / "manifest.json", digest=digest, **fields)
        # After a power cut, the entry must not exist with files that never reached the disk.
        if sys.platform == "linux":
            sync_filesystem(draft)
        else:
            os.sync()
        remove_tree(self.entry(digest))
        draft.rename(self.entry(digest))
        sync_path(self.folder)

    def touch(self, digest: str) -> None:
        """Keep it from being collected for a while. The caller holds the lock."""
        os.utime(self.entry(digest))

    def touched_at(self, digest: str) -> float:
        # Not the time of modification, which a restored entry brings with it.
        return self.entry(digest).stat().st_ctime

    def discard(self, digest: str) -> None:
        """It vanishes whole, even if the removal is cut short. The caller holds the lock."""
        with self.draft() as draft:
            self.entry(digest).rename(draft / "discarded")
            sync_path(self.folder)


def remove_tree(folder: Path) -> None:
    if sys.platform != "linux":
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    # An interrupted build may have left the host's /dev or /proc mounted inside.
    run_tool(["rm", "-rf", "--one-file-system", "--", folder], purpose=f"remove {folder}")
