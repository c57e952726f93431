"""The part of a restore that goes into PostgreSQL and a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtimes.backup import bucket_objects, inventory
from runtimes.backup.archive import DUMP, INVENTORY
from runtimes.backup.dumps import Server
from runtimes.backup.reader import Reader
from runtimes.base.layout import Layout
from runtimes.protocol.bucket import Bucket


@dataclass(frozen=True)
class Services:
    """Each is None unless the backup has a part for it."""

    layout: Layout
    reader: Reader
    server: Server | None
    bucket: Bucket | None
    on_lack: bucket_objects.OnLack

    @property
    def _mark(self) -> list[str]:
        """Only the same restore into the same database may go on where one was interrupted."""
        return [self.reader.header["taken_at"], self.server.address if self.server else str(self.layout.data)]

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """It raises before anything has been written."""
        if self.server:
            self.server.require_tool("pg_restore")
        with self.server.reserved() if self.server else nullcontext():
            if self.bucket and self.reader.header["objects"]:
                bucket_objects.require_empty(self.bucket, self._mark)
            yield
        if self.bucket:
            bucket_objects.finish(self.bucket)

    def send_objects(self, unpacked: Path, note: dict[str, Any]) -> None:
        """If the backup left them out, this checks that the bucket has them."""
        if self.server:
            self.server.leave_note(note)
        if self.bucket and self.reader.header["objects"]:
            bucket_objects.send(self.reader, self.bucket, self._mark)
        elif self.bucket:
            for _ in bucket_objects.listed(self.bucket, inventory.read(unpacked / INVENTORY), self.on_lack):
                pass

    def load_database(self, unpacked: Path) -> None:
        """The last step, and one transaction: a process on another machine can start once it is done."""
        if self.server:
            self.server.load(unpacked / DUMP)
