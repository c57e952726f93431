"""The pool of threads that requests run on."""

import threading

import pytest

from console.common.thread_pool import ThreadPool
from tests.client import eventually


def test_a_burst_runs_at_once_and_only_a_few_of_its_threads_stay():
    ended, together = [], threading.Barrier(10, timeout=30)
    pool = ThreadPool("test", max_idle=2, on_exit=lambda: ended.append(threading.current_thread()))

    def meet():
        together.wait()
        return threading.current_thread()

    threads = {future.result() for future in [pool.submit(meet) for _ in range(10)]}
    eventually(lambda: len(ended) == 8)
    assert pool.submit(threading.current_thread).result() in threads - set(ended)
    with pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result()
