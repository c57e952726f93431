"""Moving the store's entries to and from the bucket. Runtime builds are the operator's to install."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtimes.base import disk_space
from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.base.tools import SetupError, search_path
from runtimes.bucket import streams
from runtimes.bucket.packs import Check
from runtimes.images.digest_store import DIGEST, DigestStore, remove_tree
from runtimes.protocol.bucket import StateRef, Stored
from runtimes.protocol.errors import NodeError

# In the store: a folder for each entry that has been fetched, with its lock and its draft.
FETCHING = "images/fetching"
# The one file of an entry in `disks`. On the node that made it, it is a link.
DISK = "disk.ext4"
# What each kind of entry holds, apart from what a driver has made of it.
# No two kinds have a digest in common, so the digest alone finds an entry.
_PARTS = {
    "images": ("manifest.json", "rootfs", "rootfs.tar"),
    "agents": ("python", "runtimes"),
    "disks": (DISK,),
}
# This format keeps times to the nanosecond.
_CREATE = ("--create", "--format=posix", "--pax-option=delete=atime,delete=ctime", "--sparse")


def _parts_of(entry: Path) -> list[Path]:
    return [entry / name for name in _PARTS[entry.parent.name] if (entry / name).exists()]


def find(store: Path, digest: str) -> Path | None:
    """It is not collected for a while."""
    for kind in _PARTS if DIGEST.fullmatch(digest) else ():
        if _parts_of(entry := DigestStore(store / kind).entry(digest)):
            with suppress(FileNotFoundError):
                os.utime(entry)
                return entry
    return None


@contextmanager
def _tar(folder: Path, *arguments: str | Path) -> Iterator["subprocess.Popen[bytes]"]:
    argv = ["tar", "--numeric-owner", "--blocking-factor=128", "--directory", folder, *arguments]
    with tempfile.TemporaryFile() as errors:
        pipe, env = subprocess.PIPE, {"PATH": search_path()}
        with (
            # It has failed, and says why below.
            suppress(BrokenPipeError),
            subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors, env=env) as tar,
        ):
            yield tar
        if tar.wait():
            # Its last line could be only that there were errors.
            raise SetupError(os.pread(errors.fileno(), 300, 0).decode(errors="replace").partition("\n")[0])


def upload(store: Path, digest: str, target: StateRef, check: Check) -> Stored:
    if (entry := find(store, digest)) is None:
        raise NodeError("not_on_node", "It is no longer in the node's store.")
    follow = ["--dereference"] if entry.parent.name == "disks" else []
    with _tar(store, *_CREATE, *follow, *(part.relative_to(store) for part in _parts_of(entry))) as tar:
        assert tar.stdout
        return streams.store_stream(target, tar.stdout, check)


def download(store: Path, digest: str, source: StateRef, check: Check) -> None:
    """The entry appears whole, or not at all."""
    if not DIGEST.fullmatch(digest):
        raise NodeError("bad_message", "That is not a digest.")

    def check_room() -> None:
        check()
        disk_space.require_room(store, disk_space.HOST_RESERVE_BYTES)

    DigestStore(store / "images").ensure_private()
    # A lock of its own, since an import holds the store's for minutes.
    work = DigestStore(DigestStore(store / FETCHING).entry(digest))
    work.folder.mkdir(parents=True, exist_ok=True)
    with work.locked(lambda _: None), work.draft() as draft:
        if find(store, digest):
            return
        with _tar(draft, "--extract", "--preserve-permissions") as tar:
            assert tar.stdin
            streams.fetch_stream(source, tar.stdin, check_room)
        if (fetched := find(draft, digest)) is None:
            raise NodeError("state_damaged", "The stored state holds another entry of the store.")
        fetched.chmod(0o755)
        sync_filesystem(draft)
        entry = store / fetched.relative_to(draft)
        entry.parent.mkdir(exist_ok=True)
        # It may have been built or imported here meanwhile.
        if not find(store, digest):
            remove_tree(entry)
            fetched.rename(entry)
            sync_path(entry.parent)
