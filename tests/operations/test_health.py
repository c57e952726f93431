import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx

from console.common import data_folder
from tests.client import eventually
from tests.stack import Stack


def health(stack):
    try:
        return httpx.get(f"{stack.url}/healthz", trust_env=False, timeout=60).status_code
    except httpx.TransportError:
        return None


def test_a_slow_start_logs_no_error_and_an_outage_logs_one():
    stack = Stack()
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(stack.__enter__)
        try:
            node = eventually(lambda: stack.pid("node"), 120)
            os.kill(node, signal.SIGSTOP)
            try:
                eventually(lambda: health(stack), 120)
                assert [health(stack) for _ in range(3)] == [503] * 3
            finally:
                os.kill(node, signal.SIGCONT)
            starting.result()
            assert health(stack) == 200
            assert "ERROR" not in stack.log
            assert stack.log.count("Not ready yet") == 1
            assert stack.log.index("Starting Stockade") < stack.log.index("Stockade is running")

            # Stopped, `up` cannot start another node.
            os.kill(supervisor := stack._process.pid, signal.SIGSTOP)
            os.kill(node, signal.SIGKILL)
            eventually(lambda: not data_folder.is_locked(stack.layout, "node"))
            statuses = [health(stack) for _ in range(3)]
            os.kill(supervisor, signal.SIGCONT)
            assert statuses == [503] * 3
            (error,) = (line for line in stack.log.splitlines() if "ERROR" in line)
            assert "Sessions can no longer be created: The node" in error
            eventually(lambda: health(stack) == 200, 120)
            assert stack.log.count("Ready: sessions can be created") == 2
        finally:
            if not starting.exception():
                stack.__exit__()
