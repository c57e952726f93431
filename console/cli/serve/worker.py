"""`stockade worker`: Celery's worker and its beat in one process, so that a kill leaves no orphan."""

import logging
import os
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from celery import beat
from celery.worker import state
from django.conf import settings

from console.cli.startup import start_django
from console.common import data_folder
from runtimes.base.descriptors import CONSOLE_DESCRIPTORS, set_descriptor_limit
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

logger = logging.getLogger(__name__)

# A task is only a wake-up, and the next reconciliation finishes one that was cut short.
FINISH_TASKS_SECONDS = 5


def run(arguments: Namespace) -> None:
    set_descriptor_limit(CONSOLE_DESCRIPTORS)
    layout = Layout.from_environment()
    start_django(layout)
    from console.worker.application import REDIS_URL, app
    from sessions.node_watch import keep_searching, keep_watching
    from sessions.webhooks.sending import keep_sending

    # Without Redis to choose between them, a second beat would send everything twice.
    if data_folder.take_lock(layout, "worker", shared=bool(REDIS_URL)) is None:
        raise SetupError(f"A worker is already running on {layout.data}. Only one is needed.")
    parts: dict[str, Callable[..., None]] = {"leases": keep_watching}
    if settings.NODE_POOL:
        parts["pool"] = partial(keep_searching, settings.NODE_POOL)
    if REDIS_URL:
        from console.worker.leader_election import election
        from console.worker.watch_locks import watch_locks

        if "pool" in parts:
            parts["pool"] = partial(parts["pool"], unless=election.is_follower)
        parts |= {
            "leases": partial(keep_watching, watch_locks.own),
            "lead": election.campaign,
            "watch locks": watch_locks.keep,
        }
    work(app, on_ready=lambda: data_folder.mark_ready(layout, "worker"), webhooks=keep_sending, **parts)


def work(app: Any, on_ready: Callable[[], None], **more_parts: Callable[[], None]) -> NoReturn:
    stop_requested = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop_requested.set())
    worker = app.WorkController(
        ready_callback=lambda consumer: on_ready(),
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    schedule = beat.Service(app, scheduler_cls=app.conf.beat_scheduler)
    for name, part in {"worker": worker.start, "beat": schedule.start, **more_parts}.items():
        threading.Thread(target=_run_or_exit, args=(name, part), name=name, daemon=True).start()
    stop_requested.wait()
    _let_tasks_finish()
    _exit(0)


def _run_or_exit(name: str, part: Callable[[], None]) -> NoReturn:
    """A process that lived on without one of its parts would never be restarted."""
    try:
        part()
        logger.error("Celery's %s stopped", name)
    except BaseException:
        logger.exception("Celery's %s failed", name)
    _exit(1)


def _let_tasks_finish() -> None:
    deadline = time.monotonic() + FINISH_TASKS_SECONDS
    while state.active_requests and time.monotonic() < deadline:
        time.sleep(0.02)


def _exit(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)
