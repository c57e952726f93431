"""Encrypting and decrypting a backup as a stream, in age's format.

pyrage copies from a reader to a writer in one call, so it runs in a thread at the other end of a pipe.
"""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

import pyrage
from pyrage import ssh, x25519

from runtimes.backup.archive import CHUNK_BYTES
from runtimes.base.tools import SetupError

SETTING = "STOCKADE_BACKUP_RECIPIENT"
SUFFIX = ".age"
MAGIC = b"age-encryption.org/"
MAX_IDENTITY_BYTES = 1024 * 1024

Recipient: TypeAlias = x25519.Recipient | ssh.Recipient
Identity: TypeAlias = x25519.Identity | ssh.Identity


def recipients_in(text: str) -> list[Recipient]:
    """No error repeats the text, which may be a secret key that was set by mistake."""
    # An SSH key has spaces of its own, and may end with a comment.
    entries = re.split(r"[,\n]|\s(?=age1|ssh-(?:ed25519|rsa)\s)", text)
    found = []
    for number, entry in enumerate(filter(None, map(str.strip, entries)), 1):
        try:
            found.append((ssh if entry.startswith("ssh-") else x25519).Recipient.from_str(entry))
        except (pyrage.RecipientError, UnicodeError):
            raise SetupError(
                f"Entry {number} of {SETTING} is not a public key. Give keys that start with age1, "
                "ssh-ed25519 or ssh-rsa, separated by commas."
            ) from None
    if not found:
        raise SetupError(f"{SETTING} is set, and names no key. Give one, or unset it to skip encryption.")
    return found


def identities_in(path: Path) -> list[Identity]:
    with open(path, "rb") as file:
        content = file.read(MAX_IDENTITY_BYTES)
    with suppress(pyrage.IdentityError, UnicodeError):
        if content.startswith(b"-----BEGIN"):
            return [ssh.Identity.from_buffer(content)]
        lines = [line.strip() for line in content.decode().splitlines()]
        if keys := [line for line in lines if line and not line.startswith("#")]:
            return [x25519.Identity.from_str(key) for key in keys]
    raise SetupError(f"{path} must hold age secret keys, or one SSH private key, with no passphrase.")


class _Sink:
    """Remembers a failed write. pyrage ignores the failure of its last one, and would report success."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        """The file's owner does that."""


@contextmanager
def encrypting(file: BinaryIO, recipients: Sequence[Recipient]) -> Iterator[BinaryIO]:
    """What is written to the yielded stream goes into `file`, encrypted."""
    (read_end, write_end), sink = os.pipe(), _Sink(file)

    def encrypt() -> None:
        with open(read_end, "rb", CHUNK_BYTES) as plain:
            try:
                pyrage.encrypt_io(plain, sink, recipients)
            finally:
                if sink.error:
                    raise sink.error

    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(encrypt)
        try:
            with open(write_end, "wb", CHUNK_BYTES) as plain:
                yield plain
        except BrokenPipeError:
            # The thread's own error is the cause, such as a full disk.
            job.result()
            raise
        job.result()


@contextmanager
def decrypting(file: BinaryIO, identities: Sequence[Identity]) -> Iterator[BinaryIO]:
    """Yields only authenticated bytes. The stream ends early at a fault, which is raised on leaving."""
    read_end, write_end = os.pipe()

    def decrypt() -> None:
        # The reader may have all that it wants before the end.
        with suppress(BrokenPipeError), open(write_end, "wb", CHUNK_BYTES) as plain:
            sink = _Sink(plain)
            try:
                pyrage.decrypt_io(file, sink, identities)
            except (pyrage.DecryptError, OSError) as error:
                raise sink.error or _explained(file, error) from None

    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(decrypt)
        try:
            with open(read_end, "rb", CHUNK_BYTES) as plain:
                yield plain
        finally:
            job.result()


def _explained(file: BinaryIO, error: Exception) -> SetupError:
    if "No matching keys" in str(error):
        return SetupError(
            f"{file.name} was not encrypted to this identity, or its start is damaged. "
            f"Give the secret key of one of the recipients that were in {SETTING}."
        )
    return SetupError(
        f"The backup {file.name} is damaged or incomplete: it cannot be decrypted ({error}). Use another."
    )
