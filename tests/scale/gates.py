"""Holding a transaction open at a chosen write, so that a race has one outcome that a test can rely on."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from tests.client import eventually

GATE = 7
_WAIT = f"""CREATE OR REPLACE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
AS 'BEGIN PERFORM pg_advisory_xact_lock_shared({GATE}); RETURN NULL; END'"""
_WAITING = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


class Gate:
    def __init__(self, database, threads):
        self._database, self._threads = database, threads

    def waiting(self):
        return self._database.execute(_WAITING).rowcount

    def has_seen(self, text):
        """Whether a statement with this in it has been sent since the gate was closed."""
        found = """SELECT FROM pg_stat_activity WHERE strpos(query, %s) > 0
            AND query_start > (SELECT backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid())"""
        return bool(self._database.execute(found, [text]).rowcount)

    def begin(self, call):
        return self._threads.submit(call)

    def send(self, call):
        """Begin it, and return its future once it waits for the gate or for a lock, or has finished."""
        before, future = self.waiting(), self.begin(call)
        eventually(lambda: future.done() or self.waiting() > before)
        return future


@contextmanager
def gate(stack, condition, after="INSERT ON sandboxes_event"):
    """Until the block ends, a transaction stops when it has written a row for which the condition holds."""
    with psycopg.connect(stack.database_url, autocommit=True) as database, ThreadPoolExecutor(16) as threads:
        database.execute(f"{_WAIT}; SELECT pg_advisory_lock({GATE})")
        database.execute(
            f"CREATE TRIGGER gate AFTER {after} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION gate()"
        )
        try:
            yield Gate(database, threads)
        finally:
            database.execute(f"SELECT pg_advisory_unlock({GATE})")
            threads.shutdown()
            database.execute("DROP FUNCTION gate CASCADE")


def race(stack, first, second, *, at, **where):
    """The second begins when the first has made its checks and written `at`, and has yet to commit."""
    with gate(stack, at if where else f"NEW.kind = '{at}'", **where) as closed:
        one = closed.send(first)
        assert not one.done(), one.result()
        other = closed.send(second)
    return one.result(), other.result()
