"""One effective beat among several workers: the one that holds a short lock in Redis.

The lock only saves work. Two workers may both lead for a moment, since every step is safe to repeat.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

from django import db
from kombu.exceptions import OperationalError
from redis import Redis, RedisError
from redis.exceptions import LockError

from console.common.services import REDIS_SECONDS
from console.worker import application, backlogs

LOCK_NAME = "stockade:beat"
LOCK_SECONDS, RENEW_SECONDS = 5, 1
# Any worker may take these. The rest must not overlap themselves, so only the leader runs them.
SHARED = ("advance_jobs", "renew_credentials")
# It is sent once for each node, so that the nodes are spread over the workers.
FOR_EACH_NODE = "reconcile_nodes"

log = logging.getLogger(__name__)


class LeaderElection:
    def __init__(self) -> None:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), REDIS_SECONDS)
        self.redis = Redis.from_url(str(application.REDIS_URL), **timeouts)
        self._lock = self.redis.lock(LOCK_NAME, timeout=LOCK_SECONDS, blocking=False, thread_local=False)
        self.is_leader = False
        self.redis_up = True

    def is_follower(self) -> bool:
        return self.redis_up and not self.is_leader

    def campaign(self) -> NoReturn:
        """While Redis is down no worker can take over, so the last leader continues."""
        while True:
            try:
                acquired = self._acquire_or_renew()
            except RedisError as error:
                if self.redis_up:
                    log.warning("Redis cannot be reached, so publications wait: %s", error)
                self.redis_up = False
            else:
                if acquired != self.is_leader:
                    log.info("This worker %s the beat", "now runs" if acquired else "no longer runs")
                self.is_leader, self.redis_up = acquired, True
            time.sleep(RENEW_SECONDS)

    def _acquire_or_renew(self) -> bool:
        with suppress(LockError):
            return bool(self._lock.reacquire())
        return bool(self._lock.acquire())


election = LeaderElection()
_threads = ThreadPoolExecutor(len(application.SCHEDULE_SECONDS) + 1, "beat")


class Scheduler(application.Scheduler):
    # Celery's own would wait for Redis before every task, those that need none too.
    producer = None  # type: ignore[assignment]

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        if not (election.is_leader and backlogs.may_have_work(entry.name)):
            return
        task = self.app.tasks[entry.task]
        if entry.name in SHARED and election.redis_up:
            with suppress(OperationalError):
                task.apply_async(**entry.options)
        elif entry.name == FOR_EACH_NODE and election.redis_up:
            _share_among_workers(task, entry.options)
        else:
            _threads.submit(_run, task)


def _share_among_workers(task: Any, options: dict[str, Any]) -> None:
    # Celery's app is imported before Django is set up.
    from sessions.nodes.node import reachable_names

    # The next beat tries again, and the other tasks log a database's failure.
    with suppress(OperationalError, db.Error):
        for name in reachable_names():
            task.apply_async([name], **options)


def _run(task: Any) -> None:
    try:
        task()
    except Exception:
        log.exception("The task %s failed", task.name)
