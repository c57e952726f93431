"""Setting up Django and the database, for every command that needs them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import django
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connection

from console.cli import data_locations
from console.cli.migration import has_restore_table, migrate
from console.common import data_folder, services
from runtimes.backup import RESTORE_NOTE, RESTORE_TABLE
from runtimes.base.durable import read_json
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

if TYPE_CHECKING:
    from sessions.models import User


def start_django(layout: Layout) -> "User":
    """Load the settings, migrate, make the first-run records, and return the operator."""
    load_django(layout)
    from sessions.people.bootstrap import ensure_first_run

    data_locations.require_consistent(layout)
    with setup_lock(layout):
        migrate(layout)
        data_locations.record(layout)
        _record_restore(layout)
        return ensure_first_run()


def load_django(layout: Layout) -> None:
    data_folder.claim(layout)
    # A value left over from another Django project must not be used.
    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
    try:
        django.setup()
    except ImproperlyConfigured as error:
        raise SetupError(str(error)) from error

    import console.worker.application  # noqa: F401


@contextmanager
def setup_lock(layout: Layout) -> Iterator[None]:
    """An exclusive lock across all processes that share the database."""
    shared = connection.vendor == "postgresql"
    try:
        database_lock = connection.one_at_a_time() if shared else nullcontext()  # type: ignore[attr-defined]
        with data_folder.exclusive_lock(layout, "setup"), database_lock:
            yield
    except DatabaseError as error:
        place = f"of {services.DATABASE}" if shared else f"in {layout.data}"
        raise SetupError(f"Cannot use the database {place}: {error}") from error
    finally:
        connection.close()


def _record_restore(layout: Layout) -> None:
    """`stockade restore` runs as root, which may not use the database, so it leaves a note."""
    from sessions.core import sql
    from sessions.core.actors import SYSTEM
    from sessions.lifecycle.restoration import record_restore

    if (note := layout.data / RESTORE_NOTE).exists():
        record_restore(**read_json(note), actor=SYSTEM)
        note.unlink()
    if has_restore_table():
        ((text,),) = sql.rows(f"SELECT note FROM {RESTORE_TABLE}")
        record_restore(**json.loads(text), actor=SYSTEM)
        with connection.cursor() as cursor:
            cursor.execute(f"DROP TABLE {RESTORE_TABLE}")
