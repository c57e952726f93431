"""The backend.

A writer polls for SQLite's lock, and the longer it has waited, the less often. So in a burst the lock lies
unused, and the first to come wait for seconds. Here a process's transactions queue, and only the first polls.
"""

import threading
from typing import Any

from django.db import OperationalError
from django.db.backends.sqlite3 import base

_writing = threading.Lock()


class DatabaseWrapper(base.DatabaseWrapper):
    _is_writing = False

    def set_autocommit(self, autocommit: bool, *arguments: Any, **options: Any) -> None:
        if not autocommit and not self._is_writing:
            self.ensure_connection()
            if not _writing.acquire(timeout=self.settings_dict["OPTIONS"]["timeout"]):
                raise OperationalError("database is locked")
            self._is_writing = True
        try:
            super().set_autocommit(autocommit, *arguments, **options)
        except BaseException:
            self._end_turn()
            raise

    def commit(self) -> None:
        super().commit()
        self._end_turn()

    def rollback(self) -> None:
        super().rollback()
        self._end_turn()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        if self._is_writing:
            self._is_writing = False
            _writing.release()
