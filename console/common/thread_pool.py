"""A pool of threads that grows as needed, and shrinks again.

ThreadPoolExecutor keeps every thread that a burst has started, and uses them in rotation. Each would either
hold a database connection for ever or open one for every request.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

Task = tuple[Future[Any], Callable[[], Any]]


class ThreadPool(Executor):
    """The thread that finished last runs the next task, since its caches are the warmest."""

    def __init__(self, name: str, *, max_idle: int, on_exit: Callable[[], None]) -> None:
        self._name, self._max_idle, self._on_exit = name, max_idle, on_exit
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Task]] = []

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name=self._name, daemon=True).start()
        future: Future[Any] = Future()
        inbox.put((future, partial(work, *arguments, **options)))
        return future

    def _serve(self, inbox: SimpleQueue[Task]) -> None:
        while True:
            _run(*inbox.get())
            with self._lock:
                if len(self._idle) >= self._max_idle:
                    break
                self._idle.append(inbox)
        self._on_exit()


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
