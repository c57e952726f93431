"""Migrating the database, after copying it for rollback."""

import os
import sys

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from console.cli import database_copies
from runtimes.backup import RESTORE_TABLE
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.protocol.errors import NodeError


def migrate(layout: Layout) -> None:
    """The caller holds the set-up lock."""
    executor = MigrationExecutor(connection)
    if not _is_behind(layout, executor):
        return
    skip = connection.vendor == "postgresql" and os.environ.get(database_copies.SKIP) == "1"
    copies, applied = database_copies.of(layout), len(executor.loader.applied_migrations)
    if copy := copies.add(applied) if applied and not skip else None:
        _tell(f"Migrating the database. A copy of it as it was is in {copies.place_of(copy)}")
    if not applied:
        _create_tables(executor)
    call_command("migrate", interactive=False, verbosity=0, skip_checks=True)
    # Only now, or the retries of a migration that fails half way would push out the one good copy.
    if copy:
        try:
            copies.prune(keeping=copy)
        except NodeError as error:
            _tell(f"Older copies of the database are left in the bucket. {error.detail}")


def _create_tables(executor: MigrationExecutor) -> None:
    """Replaying every migration would add several seconds to the first start, for the same empty tables."""
    executor.recorder.ensure_schema()
    with connection.schema_editor() as editor:
        for model in executor.loader.project_state().apps.get_models():
            editor.create_model(model)
        for migration in executor.loader.graph.nodes:
            executor.recorder.record_applied(*migration)


def require_current(layout: Layout) -> None:
    """For a command that must not migrate the database of an earlier release, which may be running."""
    if _is_behind(layout, MigrationExecutor(connection)):
        raise SetupError(
            "The database is empty, or is from an earlier release. Start this release on it first."
        )


def has_restore_table() -> bool:
    return connection.vendor == "postgresql" and RESTORE_TABLE in connection.introspection.table_names()


def _tell(text: str) -> None:
    # Not on stdout, which scripts capture from `stockade token`.
    print(text, file=sys.stderr, flush=True)


def _is_behind(layout: Layout, executor: MigrationExecutor) -> bool:
    if not executor.loader.applied_migrations and has_restore_table():
        raise SetupError(
            "A restore into the database was interrupted. Run it again, or use another database."
        )
    _refuse_later_release(layout, executor.loader)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def _refuse_later_release(layout: Layout, loader: MigrationLoader) -> None:
    known = set(loader.disk_migrations)
    known.update(replaced for each in loader.disk_migrations.values() for replaced in each.replaces)
    if unknown := sorted(set(loader.applied_migrations) - known):
        raise SetupError(
            f"A later release of Stockade has migrated {connection.settings_dict['NAME']}: this one does not "
            f"know {'.'.join(unknown[-1])}. Run that release, or go back to a backup or to a copy in "
            f"{database_copies.of(layout).place_of('')}."
        )
