"""The threads on which web does what may block."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from django.db import close_old_connections, connections

from console.common.thread_pool import ThreadPool
from sessions.core import slots

Outcome = TypeVar("Outcome")

# Slots bound how many start, so that no request queues for one.
REQUEST_THREADS = ThreadPool("request", max_idle=64, on_exit=connections.close_all)
# Not Channels' one thread, where one slow query would stall every socket.
_SHARED_THREADS = ThreadPoolExecutor(64, thread_name_prefix="streams")


async def in_thread(work: Callable[[], Outcome]) -> Outcome:
    """For queries. All tenants share these few threads, so it must not wait for a session."""
    return await _run(_SHARED_THREADS, work)


async def in_own_thread(work: Callable[[], Outcome]) -> Outcome:
    """For what may wait for a session, in a request that has taken its slot."""
    return await _run(REQUEST_THREADS, work)


def in_background(work: Callable[[], object]) -> None:
    """For what must follow a request whose client has gone. Nothing waits for it."""
    REQUEST_THREADS.submit(contextvars.Context().run, _with_clean_up, work)


async def _run(threads: Executor, work: Callable[[], Outcome]) -> Outcome:
    run = partial(contextvars.copy_context().run, _with_clean_up, work)
    return await asyncio.get_running_loop().run_in_executor(threads, run)


def _with_clean_up(work: Callable[[], Outcome]) -> Outcome:
    with slot.in_use() if (slot := slots.current.get()) else nullcontext():
        try:
            return work()
        finally:
            close_old_connections()
