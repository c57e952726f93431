"""Starting on a database that another release made."""

import os
import re
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

from django.db import connection

from tests.cli.support import ROOT


def run(data, *arguments):
    settings = {"STOCKADE_DATA": str(data), "DJANGO_SETTINGS_MODULE": "console.settings"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )


def token(data):
    return run(data, "-m", "console.cli", "token")


def migrations(path):
    with closing(sqlite3.connect(path)) as database:
        return set(database.execute("SELECT app, name FROM django_migrations"))


def described(database):
    """Each table and index, whatever the order of its columns, and the rows that every database has."""
    schema = database.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    return (
        {name: sorted(re.split(r", |[()]", sql)) if "CREATE TABLE" in sql else sql for name, sql in schema},
        set(database.execute("SELECT app, name FROM django_migrations")),
        set(database.execute("SELECT codename FROM auth_permission")),
    )


def test_a_new_database_is_as_the_migrations_would_make_it(db, tmp_path):
    assert token(tmp_path).returncode == 0
    with closing(sqlite3.connect(tmp_path / "stockade.sqlite3")) as new:
        assert described(new) == described(connection.connection)


def test_the_database_is_copied_before_it_is_migrated_and_a_later_one_is_refused(tmp_path):
    database, copies = tmp_path / "stockade.sqlite3", tmp_path / "before-migrating"
    assert run(tmp_path, "manage.py", "migrate", "sandboxes", "0001", "--skip-checks").returncode == 0
    before = migrations(database)

    copies.touch()
    failed = token(tmp_path)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "was not migrated" in failed.stderr
    assert migrations(database) == before

    copies.unlink()
    copies.mkdir()
    old = [copies / f"stockade-200{year}.sqlite3" for year in range(3)]
    for path in old:
        path.touch()
    migrated = token(tmp_path)
    assert migrated.stdout.startswith("stk_")
    *kept, copy = sorted(copies.iterdir())
    assert kept == old[1:]
    assert str(copy) in migrated.stderr
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    assert migrations(copy) == before < migrations(database)

    assert token(tmp_path).stderr == ""
    assert sorted(copies.iterdir()) == [*kept, copy]

    with closing(sqlite3.connect(database, isolation_level=None)) as later:
        later.execute(
            "INSERT INTO django_migrations (app, name, applied) VALUES ('sandboxes', '9999_next', '2999-01-01')"
        )
    refused = token(tmp_path)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "A later release" in refused.stderr
    assert "9999_next" in refused.stderr
