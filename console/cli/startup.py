"""Bringing up Django and the database, for every command that needs them."""

import os
from typing import TYPE_CHECKING

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor

from console.cli import data_folder
from runtimes.layout import Layout
from runtimes.storage.tools import SetupError

if TYPE_CHECKING:
    from sessions.models import User


def start_django(layout: Layout) -> "User":
    """Load the settings, migrate, make the first-run records, and return the operator."""
    data_folder.claim(layout)
    # A value left over from another Django project must not be used.
    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
    try:
        django.setup()
    except ImproperlyConfigured as error:
        raise SetupError(str(error)) from error

    import console.celery  # noqa: F401
    from sessions.bootstrap import ensure_first_run

    try:
        with data_folder.one_at_a_time(layout, "setup"):
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", interactive=False, verbosity=0, skip_checks=True)
            return ensure_first_run()
    except DatabaseError as error:
        raise SetupError(f"Cannot use the database in {layout.data}: {error}") from error
    finally:
        connection.close()
