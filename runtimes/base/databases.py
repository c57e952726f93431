"""Copying an SQLite database that others may be writing to, and naming PostgreSQL's advisory locks."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from runtimes.base.durable import sync_path

BUSY_SECONDS = 60
SET_UP_LOCK = 0x53544B02


def advisory_number(kind: str, key: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii((kind, key)).encode()).digest()[:8], signed=True)


def _connect(path: Path, options: str) -> closing[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?{options}"
    return closing(sqlite3.connect(address, uri=True, isolation_level=None, timeout=BUSY_SECONDS))


@contextmanager
def write_locked(path: Path) -> Iterator[None]:
    with _connect(path, "mode=rw") as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def read_snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """A read transaction: it sees no later commit, and blocks no writer."""
    with _connect(path, "mode=rw") as connection:
        connection.execute("BEGIN")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
        yield connection


def read_only(path: Path) -> closing[sqlite3.Connection]:
    # Even a read-only connection would leave a log and its index beside a database that has none.
    return _connect(path, "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1")


def copy(source: sqlite3.Connection, target: Path) -> None:
    """Write a new, private file that needs no log beside it."""
    os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    with _connect(target, "mode=rw") as connection:
        source.backup(connection)
    sync_path(target)
