"""The blobs and states that a copy of the database needs. They may be millions, so the list is a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from runtimes.backup.moment import View

_BLOBS = """
    SELECT tenant_id, sha256, size FROM sandboxes_blob AS content
    WHERE EXISTS (
        SELECT 1 FROM sandboxes_artifact AS artifact JOIN sandboxes_session AS own ON own.id = session_id
        WHERE artifact.sha256 = content.sha256 AND own.tenant_id = content.tenant_id
            AND NOT expired AND staged_in_id IS NULL
    ) OR EXISTS (
        SELECT 1 FROM sandboxes_uploadedfile AS part JOIN sandboxes_upload AS own ON own.id = upload_id
        WHERE part.sha256 = content.sha256 AND own.tenant_id = content.tenant_id
    )"""


class Item(NamedTuple):
    # Below the bucket's prefix: a blob, or a state's folder with its slash.
    name: str
    # Of all its objects.
    size: int

    @property
    def is_blob(self) -> bool:
        return not self.name.endswith("/")


def blobs_in(view: View) -> Iterator[Item]:
    for tenant, sha256, size in view.execute(_BLOBS):
        yield Item(f"v1/{tenant}/{sha256[:2]}/{sha256}", size)


def write(path: Path, items: Iterable[Item]) -> None:
    with open(path, "x") as file:
        file.writelines(f"{name} {size}\n" for name, size in items)


def read(path: Path) -> Iterator[Item]:
    with open(path) as file:
        for name, size in map(str.split, file):
            yield Item(name, int(size))
