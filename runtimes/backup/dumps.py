"""Dumping and loading a PostgreSQL database with its own programs. Only a call imports psycopg."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from runtimes.backup import RESTORE_TABLE
from runtimes.base.databases import BUSY_SECONDS, SET_UP_LOCK, advisory_number
from runtimes.base.tools import INSTALL_SCALE, SetupError, find_tool, run_tool

SETTING = "STOCKADE_DATABASE_URL"
# So that a statement to a server that has vanished fails, rather than waits for ever.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4}
# The database that it is loaded into may have another owner, who is no superuser.
_PORTABLE = ("--no-owner", "--no-privileges", "--no-comments")


class Server:
    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise SetupError(f"{SETTING} is set, and psycopg is not installed. {INSTALL_SCALE}") from None
        self._psycopg = psycopg
        try:
            self._options: dict[str, Any] = _TIMEOUTS | psycopg.conninfo.conninfo_to_dict(url.strip())
        except psycopg.Error:
            # Its own message may quote the password.
            raise SetupError(f"{SETTING} is not a URL that PostgreSQL's programs accept.") from None
        self.address = "{}:{}/{}".format(*(self._options.get(key, "") for key in ("host", "port", "dbname")))

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        """It is rolled back unless the block commits."""
        try:
            with closing(self._psycopg.connect(**self._options)) as connection:
                yield connection
        except self._psycopg.Error as error:
            raise SetupError(f"Cannot use the database of {SETTING}: {error}") from error

    def require_tool(self, name: str) -> None:
        with self._transaction() as connection:
            needed = connection.info.server_version // 10_000
        advice = f"Install PostgreSQL's client programs (postgresql-client), version {needed} or later."
        if not (path := find_tool(name)):
            raise SetupError(f"{name} is not installed. {advice}")
        version = re.search(r"\(PostgreSQL\) (\d+)", run_tool([path, "--version"], purpose=f"run {name}"))
        if version and int(version[1]) < needed:
            raise SetupError(f"{path} is version {version[1]}, which is older than the server. {advice}")

    def _run(self, name: str, *arguments: str | Path, purpose: str) -> None:
        """Any user can read a command line, so the address goes in a private file."""
        options = dict(self._options)
        env = {"PGPASSWORD": options.pop("password")} if "password" in options else {}
        with NamedTemporaryFile("w") as file:
            file.writelines(["[stockade]\n", *(f"{key}={value}\n" for key, value in options.items())])
            file.flush()
            command = [name, "--no-password", "--dbname=service=stockade", *_PORTABLE, *arguments]
            run_tool(command, purpose=purpose, env=env | {"PGSERVICEFILE": file.name})

    @contextmanager
    def write_locked(self) -> Iterator[None]:
        """Keeps out every change that takes one of the locks of `sessions.core.locks`."""
        with self._transaction() as connection:
            connection.execute(f"SET LOCAL lock_timeout = '{BUSY_SECONDS}s'")
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [advisory_number("EVERYTHING", "")])
            yield

    @contextmanager
    def read_snapshot(self) -> Iterator["Snapshot"]:
        with self._transaction() as connection:
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield Snapshot(connection)

    def dump(self, target: Path, snapshot: "Snapshot | None" = None) -> None:
        target.touch(mode=0o600, exist_ok=False)
        options = ["--format=custom", f"--file={target}", f"--exclude-table={RESTORE_TABLE}"]
        options += [f"--snapshot={snapshot.name}"] if snapshot else []
        self._run("pg_dump", *options, purpose="dump the database")

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """For a restore: it is empty, and no process starts on it during the block."""
        with self._transaction() as connection:
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            if not connection.execute("SELECT pg_try_advisory_xact_lock(%s)", [SET_UP_LOCK]).fetchone()[0]:
                raise SetupError(f"Another process is setting up the database of {SETTING}. Stop it first.")
            others = (
                "SELECT FROM pg_tables WHERE schemaname = ANY(current_schemas(false)) AND tablename <> %s"
            )
            if connection.execute(others, [RESTORE_TABLE]).rowcount:
                raise SetupError(
                    f"The database of {SETTING} has tables, and a restore replaces nothing. Name another."
                )
            yield

    def leave_note(self, note: dict[str, Any]) -> None:
        """For the first start, which may be on any machine. Until the dump is loaded, it blocks that."""
        with self._transaction() as connection:
            connection.execute(f"DROP TABLE IF EXISTS {RESTORE_TABLE}")
            connection.execute(f"CREATE TABLE {RESTORE_TABLE} (note text)")
            connection.execute(f"INSERT INTO {RESTORE_TABLE} VALUES (%s)", [json.dumps(note)])
            connection.commit()

    def load(self, dump: Path) -> None:
        self._run("pg_restore", "--single-transaction", dump, purpose="load the database")


class Snapshot:
    """A read transaction, whose instant other connections can share by its name."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.name: str = connection.execute("SELECT pg_export_snapshot()").fetchone()[0]

    def execute(self, query: str) -> Iterator[Any]:
        """The rows come a few at a time."""
        with self._connection.cursor("rows") as cursor:
            cursor.itersize = 2000
            yield from cursor.execute(query)
