"""The backend.

Writers run side by side, and hold what they need through sessions.core.locks.

A thread has one of the pool's connections only during a statement or a transaction, or a few long polls
would hold them all.
"""

import re
import select
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import psycopg
from django.db.backends import utils
from django.db.backends.postgresql import base
from psycopg.types.json import Jsonb

from runtimes.base.databases import SET_UP_LOCK

# The second limit frees the locks of a process that has hung or lost its network, before the others give up.
_TIMEOUTS_SQL = "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '15s'"
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def storable(value: Any) -> Any:
    """PostgreSQL refuses a NUL even in a search, and a form or a path can carry one."""
    if isinstance(value, str):
        return _UNSTORABLE.sub("\ufffd", value)
    if isinstance(value, Jsonb):
        return Jsonb(storable(value.obj), value.dumps)
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    return list(map(storable, value)) if isinstance(value, list | tuple) else value


class Cursor(utils.CursorWrapper):
    def execute(self, sql: Any, params: Any = None) -> Any:
        return super().execute(sql, storable(params))

    def close(self) -> None:
        self.cursor.close()
        self.db.open_cursors.discard(self)
        self.db.release_to_pool()


def _is_disconnected(connection: Any) -> bool:
    """A server says nothing to an idle connection but goodbye. Asking it would double every round trip."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))


@dataclass(frozen=True)
class _BeforeCommit:
    """Kept among the callbacks for after the commit, so that a rollback drops it too."""

    work: Callable[[], None]

    def __call__(self) -> None:
        pass


class DatabaseWrapper(base.DatabaseWrapper):
    # SQLite has neither lengths nor 32-bit numbers, and whatever it has stored must fit here.
    data_types = base.DatabaseWrapper.data_types | {
        **dict.fromkeys(("CharField", "SlugField"), "text"),
        **dict.fromkeys(("IntegerField", "PositiveIntegerField"), "bigint"),
    }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.open_cursors: WeakSet[Cursor] = WeakSet()
        self._connecting = False

    def connect(self) -> None:
        # Django checks the server's version on the way, which must not give the connection back.
        self._connecting = True
        try:
            super().connect()
        finally:
            self._connecting = False

    def get_new_connection(self, conn_params: Any) -> Any:
        while _is_disconnected(connection := super().get_new_connection(conn_params)):
            connection.close()
            self.pool.putconn(connection)  # type: ignore[attr-defined]
        return connection

    def make_cursor(self, cursor: Any) -> Cursor:
        self.open_cursors.add(wrapped := Cursor(cursor, self))
        return wrapped

    def get_autocommit(self) -> bool:
        return self.connection is None or self.autocommit

    def set_autocommit(self, autocommit: bool, *arguments: Any, **options: Any) -> None:
        ends_transaction = autocommit and self.connection is not None and not self.connection.autocommit
        super().set_autocommit(autocommit, *arguments, **options)
        if not autocommit:
            self._set_timeouts()
        elif ends_transaction:
            self.release_to_pool()

    def _set_timeouts(self) -> None:
        try:
            with self.wrap_database_errors:
                self.connection.execute(_TIMEOUTS_SQL)
        except BaseException:
            self.close()
            raise

    def before_commit(self, work: Callable[[], None]) -> None:
        self.on_commit(_BeforeCommit(work))

    def commit(self) -> None:
        for entry in self.run_on_commit:
            if isinstance(entry[1], _BeforeCommit):
                entry[1].work()
        super().commit()

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """For migrating. On a connection of its own, whose failure also says why, as the pool's does not."""
        with self.wrap_database_errors:
            holder = psycopg.connect(**self.get_connection_params())
        with closing(holder):
            with self.wrap_database_errors:
                holder.execute(f"SELECT pg_advisory_xact_lock({SET_UP_LOCK})")
            yield

    def release_to_pool(self) -> None:
        if self.autocommit and not (self.in_atomic_block or self.open_cursors or self._connecting):
            self.close()
