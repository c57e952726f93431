"""Writes that share a transaction."""

import subprocess
import sys

from tests.stack import ROOT

WRITE_TOGETHER = """
import sqlite3, sys, threading
from concurrent.futures import ThreadPoolExecutor
from django.conf import settings
database = {"ENGINE": "sessions.core.sqlite", "NAME": sys.argv[1], "OPTIONS": {"timeout": 10}}
settings.configure(DATABASES={"default": database})
from django.db import IntegrityError, connection, transaction
from sessions.core import group_commit
from tests.client import eventually

run = connection.cursor().execute
run("CREATE TABLE parents (id INTEGER PRIMARY KEY)")
run("CREATE TABLE items (name, parent REFERENCES parents DEFERRABLE INITIALLY DEFERRED)")

def stored():
    return sorted(name for name, in sqlite3.connect(sys.argv[1]).execute("SELECT name FROM items"))

def add(name):
    def work():
        parent = 1 if name == "orphan" else None
        connection.cursor().execute("INSERT INTO items VALUES (%s, %s)", [name, parent])
        if name == "refused":
            raise ValueError
        return threading.get_ident()
    thread = group_commit.atomically(work)
    assert name in stored()
    return thread

def together(*names):
    began, go_on = threading.Event(), threading.Event()
    with ThreadPoolExecutor(10) as threads:
        threads.submit(group_commit.atomically, lambda: (began.set(), go_on.wait()))
        began.wait()
        futures = [threads.submit(add, name) for name in names]
        eventually(lambda: len(group_commit._queue) > len(names))
        go_on.set()
    return [type(future.exception()) if future.exception() else future.result() for future in futures]

first, second, third = together("a", "b", "c")
assert first == second == third
assert together("d", "refused", "e")[1] is ValueError
# This one fails only at the commit.
assert together("f", "orphan", "g")[1] is IntegrityError
# A connection that is closed within a transaction must not keep the next writer waiting.
with transaction.atomic():
    connection.close()
together("h")
print(*stored())
"""


def test_writes_commit_together_and_a_failure_reaches_only_its_own_caller(tmp_path):
    command = [sys.executable, "-c", WRITE_TOGETHER, tmp_path / "database"]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=60) == "a b c d e f g h\n"
