"""Lets a test have a process of its installation kill itself just before the Nth step that it takes.

A step is whatever outlasts the process: a commit, a rename, a removal, a program, a kill, a call to the node.
"""

import os
import signal
import sys
from pathlib import Path

_STEPS = {"os.rename", "os.remove", "os.rmdir", "shutil.rmtree", "subprocess.Popen", "os.kill"}
_left = [0]


def _step():
    if _left[0]:
        _left[0] -= 1
        if not _left[0]:
            os.kill(os.getpid(), signal.SIGKILL)


def _on_event(event, arguments):
    # The worker's messages to itself come and go all the time.
    if _left[0] and event in _STEPS and "/broker/" not in str(arguments[0]):
        _step()


def _watch_steps():
    sys.addaudithook(_on_event)
    if base := sys.modules.get("django.db.backends.base.base"):
        commit = base.BaseDatabaseWrapper._commit
        base.BaseDatabaseWrapper._commit = lambda self: (_step(), commit(self), _step())[1]


def _arm(*_, watching=[]):  # noqa: B006
    if not watching:
        watching.append(_watch_steps())
    order = Path(os.environ["STOCKADE_DATA"], "crash-at")
    steps = int(order.read_text())
    _left[0] = 0
    order.unlink()
    _left[0] = steps


def listen():
    signal.signal(signal.SIGUSR2, _arm)
