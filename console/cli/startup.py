"""Bringing up Django and the database, for every command that needs them."""

import os
from typing import TYPE_CHECKING

import django
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connection

from console.cli import data_folder
from console.cli.migrating import migrate
from runtimes.backup import RESTORE_NOTE
from runtimes.layout import Layout
from runtimes.storage.durable import read_json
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
            migrate(layout)
            _record_restore(layout)
            return ensure_first_run()
    except DatabaseError as error:
        raise SetupError(f"Cannot use the database in {layout.data}: {error}") from error
    finally:
        connection.close()


def _record_restore(layout: Layout) -> None:
    """`stockade restore` runs as root, which may not use the database, so it leaves a note."""
    from sessions.actors import SYSTEM
    from sessions.restoration import record_restore

    note = layout.data / RESTORE_NOTE
    if note.exists():
        told = read_json(note)
        record_restore(
            taken_at=told["taken_at"], restored_at=told["restored_at"], by=told["by"], actor=SYSTEM
        )
        note.unlink()
