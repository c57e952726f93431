"""The periodic tasks that beat sends only while they may have work."""

from django import db

# By task, a kind of `sessions.core.backlog`.
KINDS = {
    "follow_departures": "departures",
    "advance_jobs": "jobs",
    "advance_images": "images",
    "renew_credentials": "renewals",
    "free_storage": "garbage",
    "measure_shared_blocks": "checkpoints",
    "pack_snapshots": "snapshots",
    "store_states": "unstored",
    "free_node_disks": "cached",
    "erase_states": "states",
}


def may_have_work(task: str) -> bool:
    """Asking costs a fraction of sending a task that finds nothing."""
    # Celery's app is imported before Django is set up.
    from sessions.core import backlog

    try:
        return task not in KINDS or backlog.has(KINDS[task])
    except db.Error:
        # The task meets the same error, and logs it.
        db.connection.close()
        return True
