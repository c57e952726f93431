"""The Celery app. A process that sends tasks must import it, or they go to Celery's default broker."""

import os
from typing import Any

from celery import Celery, beat

from console.common import services
from console.worker import backlogs
from runtimes.base.layout import Layout

SCHEDULE_SECONDS = {
    "reconcile": 1,
    "advance_jobs": 1,
    "advance_images": 1,
    "renew_credentials": 0.5,
    "keep_spares": 1,
    "measure": 3,
    "free_storage": 3,
    "keep_checkpoints": 3,
    "measure_shared_blocks": 3,
    "check_identities": 5,
    "pack_snapshots": 10,
    "tidy": 600,
}
# Without a bucket there is one node, which `reconcile` sees to.
BUCKET_SCHEDULE_SECONDS = {
    "reconcile_nodes": 1,
    "follow_departures": 1,
    "store_states": 1,
    "free_node_disks": 2,
    "erase_states": 2,
}
if services.is_set(services.STORAGE):
    SCHEDULE_SECONDS |= BUCKET_SCHEDULE_SECONDS
THREADS = 12

# Celery looks for this as the app is made, and only then closes database connections between tasks.
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
# Django's checks would load every page and route into the worker.
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")

_MESSAGES = str(Layout.from_environment().data / "broker")


class Scheduler(beat.Scheduler):
    def adjust(self, n: float, drift: float = 0) -> float:
        """Celery's own wakes 10 ms early and spins until the task is due, which costs 2% of a core."""
        return n

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        if backlogs.may_have_work(entry.name):
            super().apply_entry(entry, producer)


app = Celery("stockade")
if REDIS_URL := services.redis_url():
    app.conf.update(
        broker_url=REDIS_URL,
        broker_transport_options={
            **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), services.REDIS_SECONDS),
            "max_retries": 0,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A request must not wait for a wake-up that the reconciler will send again.
        task_publish_retry=False,
    )
else:
    app.conf.update(
        # Kombu warns at every start of a URL with no host, though this transport uses none.
        broker_url="filesystem://localhost",
        broker_transport="console.worker.broker:Transport",
        broker_transport_options={
            "data_folder_in": _MESSAGES,
            "data_folder_out": _MESSAGES,
        },
    )
app.conf.update(
    imports=["sessions.tasks"],
    task_ignore_result=True,
    # Opening the database anew would cost more than most tasks do.
    CELERY_DB_REUSE_MAX=1000,
    worker_pool="threads",
    worker_concurrency=THREADS,
    worker_enable_remote_control=False,
    # Every period is short, so a restart that forgets the last runs loses nothing worth a file.
    beat_scheduler="console.worker.leader_election:Scheduler"
    if REDIS_URL
    else "console.worker.application:Scheduler",
    beat_schedule={
        # Wake-ups that were missed must not all run at once afterwards.
        name: {"task": f"sessions.tasks.{name}", "schedule": seconds, "options": {"expires": 3 * seconds}}
        for name, seconds in SCHEDULE_SECONDS.items()
    },
)
# The current app is otherwise known only to the thread that imported this module.
app.set_default()
