"""Copying the databases and the key as they are at one instant."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from runtimes.backup.archive import DATA, DUMP
from runtimes.backup.dumps import Server, Snapshot
from runtimes.base import databases
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

_SEALED_IN_SQLITE = (
    "SELECT each.name FROM sqlite_master AS each, pragma_table_info(each.name) AS field "
    "WHERE each.type = 'table' AND field.name = 'sealed'"
)
_SEALED_IN_POSTGRESQL = (
    "SELECT table_name FROM information_schema.columns "
    "WHERE table_schema = current_schema() AND column_name = 'sealed'"
)

View = sqlite3.Connection | Snapshot


@dataclass(frozen=True)
class Moment:
    # Each copy, by its name in the archive.
    copies: dict[str, Path]
    key: bytes
    # The installation's database. It can be read until the block ends.
    view: View


@contextmanager
def copied(
    layout: Layout,
    server: Server | None,
    key_file: Path | None,
    scratch: Path,
    while_locked: Callable[[], list[Path]] = list,
) -> Iterator[Moment]:
    """`while_locked` returns further SQLite databases to copy."""
    with ExitStack() as stack:
        # With no writer, no session is made, no key is rotated and no journal entry is taken in.
        with server.write_locked() if server else databases.write_locked(layout.database):
            paths = {*while_locked(), *([] if server else [layout.database])}
            views = {path: stack.enter_context(databases.read_snapshot(path)) for path in sorted(paths)}
            snapshot = stack.enter_context(server.read_snapshot()) if server else None
            key = key_file.read_bytes() if key_file and key_file.exists() else b""
        main = snapshot or views[layout.database]
        if key_file and not _opens_credentials(key, main):
            raise SetupError(
                f"The key to the credentials is not in {key_file}. Set STOCKADE_KEY_FILE as it is "
                "set for `stockade up`, or use --without-key."
            )
        copies = {}
        for number, (path, view) in enumerate(views.items()):
            copies[f"{DATA}/{path.relative_to(layout.data)}"] = copy = scratch / f"{number}.sqlite3"
            databases.copy(view, copy)
        if server:
            copies[DUMP] = scratch / DUMP
            server.dump(copies[DUMP], snapshot)
        yield Moment(copies, key, main)


def _opens_credentials(key: bytes, view: View) -> bool:
    """sudo drops STOCKADE_KEY_FILE, and nobody would miss the key until the day of the restore."""
    tables = list(view.execute(_SEALED_IN_POSTGRESQL if isinstance(view, Snapshot) else _SEALED_IN_SQLITE))
    query = "SELECT sealed FROM \"{}\" WHERE sealed LIKE 'v1:%'"
    values = [row for (table,) in tables for row in view.execute(query.format(table))]
    for (sealed,) in values:
        with suppress(InvalidToken, ValueError):
            MultiFernet(map(Fernet, key.split())).decrypt(sealed.removeprefix("v1:"))
            return True
    return not values
