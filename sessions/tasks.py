"""Celery's tasks. A broker can lose one, so each is only a wake-up, and the work is in the database."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps

from celery import shared_task
from django.conf import settings

from runtimes.protocol.node import ForgetEnded
from sessions import reconcile as reconciler
from sessions.capacity import host_capacity, metering, shared_blocks, storage, usage_history
from sessions.content import erasing, transfers, uploads
from sessions.core import background, backlog, idempotency
from sessions.core.errors import Unavailable
from sessions.egress import egress_rules, renewal
from sessions.lifecycle import (
    checkpoint_collection,
    draining,
    image_builds,
    image_imports,
    node_loss,
    node_return,
    over_quota,
    rollback,
    spares,
)
from sessions.models import Node
from sessions.nodes import cordons, parallel
from sessions.nodes.node import node_named, reachable_names
from sessions.people import identity_checks
from sessions.reconcile_node import BACKLOGS, reconcile_node
from sessions.review import artifacts, importing, job_steps
from sessions.stored import entries, eviction, garbage, images, uploading
from sessions.webhooks import sending
from sessions.work import previews

# A pass over thousands of sessions would otherwise take most of the worker's time, and of the node's.
REST_PER_CPU_SECOND = 8


def _one_at_a_time(work: Callable[[], None]) -> Callable[[], None]:
    """Behind a slow node, passes would pile up and take every thread."""
    running, rested_at = threading.Lock(), 0.0

    @wraps(work)
    def unless_running() -> None:
        nonlocal rested_at
        if time.monotonic() >= rested_at and running.acquire(blocking=False):
            before = time.thread_time()
            try:
                work()
            finally:
                rest = REST_PER_CPU_SECOND * (time.thread_time() - before)
                # Any longer, and leases could run out before the next pass renews them.
                rested_at = time.monotonic() + min(rest, settings.LEASE_SECONDS / 3)
                running.release()

    return unless_running


@shared_task
@_one_at_a_time
def reconcile() -> None:
    reconciler.reconcile()
    if backlog.has("imports"):
        importing.wake_unclaimed()


@shared_task
def reconcile_nodes(name: str | None = None) -> None:
    """With a bucket. Each pass gets a thread of its own, so that a slow node takes none of Celery's."""
    for each in [name] if name else reachable_names():
        background.start(("reconcile", each), _pass_over(each))


@shared_task
@_one_at_a_time
def follow_departures() -> None:
    """Drains and losses. What calls a node gets a thread of its own."""
    for node in Node.objects.filter(state__in=cordons.EMPTYING):
        background.start(("drain", node.name), partial(draining.advance, node))
    background.start("stranded copies", node_return.settle_copies)
    draining.bring_back()
    node_loss.advance()


@cache
def _pass_over(name: str) -> Callable[[], None]:
    @_one_at_a_time
    def run() -> None:
        # Until its disk is known, what that has may be waiting under another row.
        if node := Node.objects.filter(name=name, lost_at=None).exclude(disk_id="").first():
            reconcile_node(node, backlog.among(*BACKLOGS))

    return run


@shared_task
@_one_at_a_time
def measure() -> None:
    host_capacity.note_worker()
    if backlog.has("sizes"):
        over_quota.measure_and_suspend()
    usage_history.take_sample()
    if backlog.has("metering"):
        metering.update_when_due()


@shared_task
@_one_at_a_time
def keep_spares() -> None:
    spares.replenish()


@shared_task
@_one_at_a_time
def pack_snapshots() -> None:
    storage.pack_cold_snapshots()


@shared_task
@_one_at_a_time
def free_storage() -> None:
    lapsed = transfers.abandon_lapsed()
    importing.drop_finished_copies()
    with suppress(Unavailable):
        erasing.erase_unused(seconds=30)
        if lapsed:
            erasing.remove_drafts()


@shared_task
@_one_at_a_time
def store_states() -> None:
    for name in reachable_names():
        uploading.start_if_due(name)


@shared_task
def free_node_disks() -> None:
    for name in reachable_names():
        background.start(("eviction", name), partial(eviction.free_disk, name))


@shared_task
@_one_at_a_time
def erase_states() -> None:
    garbage.collect()


@shared_task
@_one_at_a_time
def keep_checkpoints() -> None:
    if backlog.has("checkpoints"):
        rollback.finish_interrupted()
    checkpoint_collection.collect()


@shared_task
@_one_at_a_time
def measure_shared_blocks() -> None:
    shared_blocks.measure_changing()


@shared_task
def advance_jobs() -> None:
    job_steps.advance_all()


@shared_task
@_one_at_a_time
def advance_images() -> None:
    image_builds.advance_all()
    image_imports.advance_all()


@shared_task
def renew_credentials() -> None:
    renewal.start_due_renewals()


@shared_task
def wake_webhooks() -> None:
    sending.wake_up.set()


@shared_task
@_one_at_a_time
def check_identities() -> None:
    identity_checks.check_due()


@shared_task
def import_publication(publication_id: str) -> None:
    importing.import_publication(publication_id)


@shared_task
@_one_at_a_time
def tidy() -> None:
    idempotency.forget_old_keys()
    egress_rules.forget_old_denials()
    artifacts.expire_old()
    uploads.forget_old_uploads()
    previews.forget_old_previews()
    usage_history.forget_old_samples()
    erasing.find_unused()
    with suppress(Unavailable):
        erasing.remove_drafts()
    entries.collect()
    if settings.HAS_BUCKET:
        garbage.find_unused()
    parallel.on_each(reachable_names(), _tidy_node)


def _tidy_node(name: str) -> None:
    node_named(name).call(ForgetEnded(), timeout=600)
    images.collect_on(name)
