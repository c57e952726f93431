"""The copies of the database that are made before a migration, in the data folder or in the bucket."""

import base64
import filecmp
import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.db import connection
from pyrage import x25519

from runtimes.backup import dumps, encryption
from runtimes.base import databases
from runtimes.base.durable import sync_path
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.bucket import objects
from runtimes.protocol.errors import NodeError

KEPT = 3
SKIP = "STOCKADE_SKIP_DUMP"
BUCKET_FOLDER = "before-migrating/"
MAX_KEY_LINE_BYTES = 1024


class Copies:
    """In the data folder. A copy's name sorts by its time."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._folder = layout, layout.database_copies

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("stockade-*"))

    def place_of(self, name: str) -> str:
        return str(self._folder / name)

    def _keep(self, draft: Path, name: str) -> None:
        sync_path(draft)
        draft.rename(self._folder / name)
        sync_path(self._folder)
        sync_path(self._layout.data)

    def _delete(self, name: str) -> None:
        (self._folder / name).unlink()

    def add(self, migrations_applied: int) -> str:
        """A supervisor restarts a failing migration without end, so a repeat must add no further copy."""
        stem = f"stockade-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        if connection.vendor == "sqlite":
            advice = "Check that the folder can be written and the disk has free space, then start again."
            with self._draft(advice) as draft:
                return self._add_file(draft, f"{stem}.sqlite3")
        with self._draft(f"Or dump it yourself, and start once with {SKIP}=1.") as draft:
            return self._add_dump(draft, stem, f"-{migrations_applied}.dump")

    def _add_file(self, draft: Path, name: str) -> str:
        with databases.read_snapshot(self._layout.database) as source:
            databases.copy(source, draft)
        if (names := self.names()) and filecmp.cmp(self._folder / names[-1], draft, shallow=False):
            return names[-1]
        self._keep(draft, name)
        return name

    def _add_dump(self, draft: Path, stem: str, suffix: str) -> str:
        server = dumps.Server(os.environ[dumps.SETTING])
        server.require_tool("pg_dump")
        server.dump(draft)
        replaced = [name for name in self.names()[-1:] if name.endswith(suffix)]
        self._keep(draft, stem + suffix)
        for name in replaced:
            self._delete(name)
        return stem + suffix

    @contextmanager
    def _draft(self, advice: str) -> Iterator[Path]:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._remove_drafts()
            yield self._folder / "draft"
        except (OSError, sqlite3.Error, SetupError, NodeError) as error:
            cause = error.detail if isinstance(error, NodeError) else str(error)
            raise SetupError(
                f"The database was not migrated, because it could not be copied to {self.place_of('')} "
                f"first: {cause.rstrip('.')}. {advice}"
            ) from error
        finally:
            with suppress(OSError):
                self._remove_drafts()

    def _remove_drafts(self) -> None:
        for path in self._folder.glob("draft*"):
            path.unlink()

    def prune(self, keeping: str) -> None:
        for name in sorted(set(self.names()) - {keeping}, reverse=True)[KEPT - 1 :]:
            self._delete(name)


class BucketCopies(Copies):
    """For PostgreSQL with a bucket, where a data folder may last no longer than its Pod."""

    def __init__(self, layout: Layout) -> None:
        from sessions.stored import keys

        super().__init__(layout)
        self._bucket = keys.bucket()
        # Not the credentials' key, which a rotation would drop.
        digest = hashlib.sha256(f"{BUCKET_FOLDER}{settings.SECRET_KEY}".encode()).digest()
        self._cipher = Fernet(base64.urlsafe_b64encode(digest))

    def names(self) -> list[str]:
        found = objects.listing(self._bucket, f"{BUCKET_FOLDER}stockade-")
        return sorted(name.removeprefix(BUCKET_FOLDER) for name, _ in found)

    def place_of(self, name: str) -> str:
        return f"the bucket's {BUCKET_FOLDER}{name}"

    def _keep(self, draft: Path, name: str) -> None:
        identity = x25519.Identity.generate()
        with open(draft, "rb") as plain, open(draft.with_suffix(encryption.SUFFIX), "x+b") as file:
            file.write(self._cipher.encrypt(str(identity).encode()) + b"\n")
            with encryption.encrypting(file, [identity.to_public()]) as sink:
                shutil.copyfileobj(plain, sink)
            file.seek(0)
            objects.upload(self._bucket, BUCKET_FOLDER + name, file)

    def _delete(self, name: str) -> None:
        objects.delete(self._bucket, BUCKET_FOLDER + name)

    def fetch(self, name: str, target: Path) -> None:
        """Decrypted, as a new file."""
        sealed, draft = (target.with_name(target.name + suffix) for suffix in (encryption.SUFFIX, ".new"))
        with open(sealed, "x+b") as file:
            try:
                objects.download(self._bucket, BUCKET_FOLDER + name, file)
                file.seek(0)
                secret = self._cipher.decrypt(file.readline(MAX_KEY_LINE_BYTES).strip()).decode()
                draft.touch(mode=0o600)
                identities = [x25519.Identity.from_str(secret)]
                with encryption.decrypting(file, identities) as plain, open(draft, "wb") as out:
                    shutil.copyfileobj(plain, out)
                draft.rename(target)
            except InvalidToken:
                raise SetupError(
                    f"{name} was encrypted under another secret.key. Set STOCKADE_SECRET_KEY_FILE to that."
                ) from None
            finally:
                sealed.unlink()
                draft.unlink(missing_ok=True)


def of(layout: Layout) -> Copies:
    in_bucket = settings.HAS_BUCKET and connection.vendor == "postgresql"
    return BucketCopies(layout) if in_bucket else Copies(layout)
