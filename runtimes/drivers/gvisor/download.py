"""Fetching gVisor's latest official release."""

import hashlib
import os
import platform
import queue
import re
import shutil
import ssl
import tarfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError, without_credentials
from runtimes.images.builds import HELPERS

SETTING, OFFICIAL = "STOCKADE_GVISOR_URL", "https://storage.googleapis.com/gvisor/releases"
# With no route, a start waits no longer than this.
CONNECT_SECONDS = 5
READ_SECONDS, DOWNLOAD_SECONDS = 30, 1800
MAX_BYTES = 2048 * MIB

_WANTED = re.compile(rf"runsc|{HELPERS}/\w[\w.-]*")


def archive_url() -> str | None:
    """None if the operator wants no download."""
    base = os.environ.get(SETTING, "").strip() or OFFICIAL
    if base == "none":
        return None
    if not base.startswith(("https://", "http://")):
        raise SetupError(f"{SETTING} must start with https:// or http://, or be `none`.")
    return f"{base.rstrip('/')}/release/latest/{platform.machine()}/gvisor.tar.bz2"


@contextmanager
def _get(url: str) -> Iterator[httpx.Response]:
    shown, trusted = without_credentials(url), ssl.create_default_context()
    try:
        with httpx.stream("GET", url, verify=trusted, follow_redirects=True, timeout=READ_SECONDS) as reply:
            if reply.status_code != 200:
                raise SetupError(f"{shown} answered {reply.status_code}.")
            yield reply
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"{shown} could not be fetched: {error}.") from error


def published_checksum(url: str) -> str:
    answers: queue.Queue[bytes | SetupError] = queue.Queue()

    def ask() -> None:
        try:
            with _get(f"{url}.sha512") as reply:
                answers.put(next(reply.iter_bytes(1024), b""))
        except SetupError as error:
            answers.put(error)

    # In a thread, since no timeout covers the look-up of a name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        answer = SetupError(f"{without_credentials(url)}.sha512 did not answer in {CONNECT_SECONDS} s.")
    if isinstance(answer, SetupError):
        raise answer
    if not (found := re.match(rb"[0-9a-f]{128}\b", answer)):
        raise SetupError(f"{without_credentials(url)}.sha512 holds no checksum.")
    return found[0].decode()


def fetch(url: str, checksum: str, folder: Path) -> Path:
    """Return runsc, in `folder` and with its helpers beside it."""
    archive, found = folder / "gvisor.tar.bz2", hashlib.sha512()
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    with _get(url) as reply, open(archive, "wb") as file:
        for chunk in reply.iter_bytes():
            found.update(chunk)
            file.write(chunk)
            if file.tell() > MAX_BYTES or time.monotonic() > deadline:
                raise SetupError(f"The download passed {MAX_BYTES // MIB} MB or {DOWNLOAD_SECONDS} s.")
    if found.hexdigest() != checksum:
        raise SetupError("The download does not match its published checksum.")
    (folder / HELPERS).mkdir()
    try:
        with tarfile.open(archive, "r|bz2") as tar:
            for member in tar:
                name = member.name.removeprefix("./")
                if member.isfile() and _WANTED.fullmatch(name) and (content := tar.extractfile(member)):
                    with open(folder / name, "wb") as file:
                        shutil.copyfileobj(content, file, MIB)
                    (folder / name).chmod(0o755)
    except tarfile.TarError as error:
        raise SetupError(f"The download cannot be unpacked: {error}.") from error
    if not (folder / "runsc").exists():
        raise SetupError("The download holds no runsc.")
    return folder / "runsc"
