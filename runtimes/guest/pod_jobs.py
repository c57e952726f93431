"""What the Kubernetes driver runs in containers that have only the agent's files, and no workload."""

import io
import json
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

VOLUME, SOURCE = "/volume", "/source"
FOLDERS = ("workspace", "home", "output", "input")
# Of `probe`. Any other status is a failure to tell.
REACHED, BLOCKED = 70, 71
# `copy_folders` adds an errno to this, which is above the statuses that Python uses.
FIRST_ERRNO = 2
# A network plugin may take a moment to apply its rules to a new Pod.
_SETTLE_SECONDS, _CONNECT_SECONDS = 10, 0.5


def make_folders() -> None:
    """The kubelet would make them for root, and git would then refuse /workspace."""
    for name in FOLDERS:
        os.makedirs(f"{VOLUME}/{name}", exist_ok=True)
        os.chmod(f"{VOLUME}/{name}", 0o755)
    _flush(VOLUME)


def copy_folders() -> None:
    """Fills a new volume from another. /input is filled when a session first starts on it."""
    from runtimes.base.tree_copy import copy_tree

    # Unwinding gives back their modes to any files that were made readable.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        make_folders()
        for name in set(FOLDERS) - {"input"}:
            copy_tree(f"{SOURCE}/{name}", f"{VOLUME}/{name}")
        _flush(VOLUME)
    except OSError as error:
        sys.exit(FIRST_ERRNO + (error.errno or 5))


def probe(host: str, port: str, expected: str) -> None:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
            connection.settimeout(_CONNECT_SECONDS)
            found = BLOCKED if connection.connect_ex((host, int(port))) else REACHED
        if found == int(expected) or time.monotonic() > deadline:
            sys.exit(found)
        time.sleep(0.2)


def fill_input() -> None:
    """Takes a line for each folder, link and file, until {}. A file's bytes follow its line."""
    for left in Path("/input").iterdir():
        shutil.rmtree(left) if left.is_dir() and not left.is_symlink() else left.unlink()
    source = sys.stdin.buffer
    while entry := json.loads(source.readline()):
        path = Path("/input", entry["path"])
        if "target" in entry:
            path.symlink_to(entry["target"])
        elif "size" not in entry:
            path.mkdir()
        else:
            with open(path, "wb") as file:
                while missing := entry["size"] - file.tell():
                    if not file.write(source.read(min(missing, 2**20))):
                        raise EOFError
            path.chmod(0o755 if entry["executable"] else 0o644)
    _flush("/input")


def _flush(path: str) -> None:
    from runtimes.base.durable import sync_filesystem

    sync_filesystem(Path(path))


def wait() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.pause()


def send_output() -> None:
    """Takes a line of {paths, budget}. The pack goes to stdout, and then [listing, summary] to stderr."""
    from runtimes.base import importer

    request, listing = json.loads(sys.stdin.buffer.readline()), io.StringIO()
    with importer.folder_at(Path(VOLUME, "output")) as top:
        budget = importer.Budget(**request["budget"])
        summary = importer.copy_tree(top, sys.stdout.buffer, listing, request["paths"], budget)
    json.dump([listing.getvalue(), summary], sys.stderr)
