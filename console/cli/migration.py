"""Migrating the database, after copying it for rollback."""

import filecmp
import sqlite3
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from runtimes.base import databases
from runtimes.base.durable import sync_path
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

COPIES_KEPT = 3


def migrate(layout: Layout) -> None:
    """The caller holds the set-up lock."""
    executor = MigrationExecutor(connection)
    _refuse_later_release(layout, executor.loader)
    if not executor.migration_plan(executor.loader.graph.leaf_nodes()):
        return
    embedded = connection.vendor == "sqlite"
    copy = _copy_database(layout) if embedded and executor.loader.applied_migrations else None
    if copy:
        # Not on stdout, which scripts capture from `stockade token`.
        print(f"Migrating the database. A copy of it as it was is in {copy}", file=sys.stderr, flush=True)
    call_command("migrate", interactive=False, verbosity=0, skip_checks=True)
    # Only now, or the retries of a migration that fails half way would push out the one good copy.
    older = sorted(set(layout.database_copies.glob("stockade-*.sqlite3")) - {copy}, reverse=True)
    for path in older[COPIES_KEPT - 1 :] if copy else []:
        path.unlink()


def _refuse_later_release(layout: Layout, loader: MigrationLoader) -> None:
    known = set(loader.disk_migrations)
    known.update(replaced for each in loader.disk_migrations.values() for replaced in each.replaces)
    if unknown := sorted(set(loader.applied_migrations) - known):
        copies = f" or to a copy in {layout.database_copies}" if connection.vendor == "sqlite" else ""
        raise SetupError(
            f"A later release of Stockade has migrated {connection.settings_dict['NAME']}: this one does not "
            f"know {'.'.join(unknown[-1])}. Run that release, or go back to a backup{copies}."
        )


def _copy_database(layout: Layout) -> Path:
    folder = layout.database_copies
    draft, final = folder / "draft", folder / f"stockade-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.sqlite3"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        for abandoned in folder.glob("draft*"):
            abandoned.unlink()
        with databases.read_snapshot(layout.database) as source:
            databases.copy(source, draft)
        # A supervisor restarts a failing migration without end, and each try would add a copy.
        latest = max(folder.glob("stockade-*.sqlite3"), default=None)
        if latest and filecmp.cmp(latest, draft, shallow=False):
            draft.unlink()
            return latest
        draft.rename(final)
        sync_path(folder)
        sync_path(layout.data)
    except (OSError, sqlite3.Error) as error:
        with suppress(OSError):
            draft.unlink()
        raise SetupError(
            f"The database was not migrated, because it could not be copied to {folder} first: {error}. "
            "Check that the folder can be written and the disk has free space, then start again."
        ) from error
    return final
