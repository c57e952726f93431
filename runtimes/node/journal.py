"""What happened on the node unasked. The node never calls upward: the reconciler reads this by cursor."""

import json
import logging
import sqlite3
import time
import uuid
from pathlib import Path

from msgspec import convert, to_builtins

from runtimes.protocol.events import Event, JournalEntry, JournalPage

FORMAT = 1
MAX_UNREAD = 200_000
PAGE = 500

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(folder / f"journal-v{FORMAT}.sqlite3", isolation_level=None)
        self._db.executescript("""
            PRAGMA journal_mode=WAL;
            PRAGMA synchronous=NORMAL;
            CREATE TABLE IF NOT EXISTS entries (number INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT);
        """)
        # A power cut can take back entries that were read, and their numbers would then be used again.
        # So a cursor holds for one run of the node, and a reader must cope with seeing an entry twice.
        self._id = uuid.uuid4().hex

    def add(self, session: str, generation: int, event: Event) -> None:
        body = json.dumps(
            to_builtins(event) | {"session": session, "generation": generation, "at": time.time()}
        )
        try:
            number = self._db.execute("INSERT INTO entries (body) VALUES (?)", [body]).lastrowid
            if number and number % PAGE == 0:
                self._forget_through(number - MAX_UNREAD)
        except sqlite3.Error as error:
            log.warning("Cannot write the journal: %s", error)

    def read(self, journal_id: str, cursor: int) -> JournalPage:
        if journal_id == self._id:
            self._forget_through(cursor)
        rows = self._db.execute("SELECT number, body FROM entries ORDER BY number LIMIT ?", [PAGE]).fetchall()
        page = JournalPage(self._id, None, [])
        for page.cursor, body in rows:
            try:
                fields = json.loads(body)
                page.entries.append(convert(fields | {"event": fields}, JournalEntry))
            except (ValueError, TypeError) as error:
                # Or it would keep every later one from being read.
                log.error("Journal entry %s is dropped: %s", page.cursor, error)
        return page

    def _forget_through(self, number: int) -> None:
        self._db.execute("DELETE FROM entries WHERE number <= ?", [number])
