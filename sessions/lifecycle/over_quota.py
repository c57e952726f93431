"""Holds sessions to `storage_mb` in the runtime classes where nothing can refuse their writes."""

from contextlib import suppress

from sessions.capacity import storage, usage
from sessions.capacity.quotas import quota_of
from sessions.core.actors import SYSTEM
from sessions.core.errors import Refusal, TooMany
from sessions.lifecycle import operations
from sessions.models import Session


def measure_and_suspend() -> None:
    """Suspends each that has grown while its tenant is over its quota."""
    running = Session.objects.filter(state=Session.State.RUNNING, volume_bytes__gt=0)
    sizes = running.values_list("pk", "volume_bytes", "unenforced")
    before = {key: size for key, size, unenforced in sizes if "disk_mb" in unenforced}
    storage.measure_changing()
    for session in running.filter(pk__in=before).select_related("tenant"):
        if session.volume_bytes > before[session.pk]:
            tenant = session.tenant
            try:
                storage.check(tenant, usage.usage_of(tenant).storage_bytes, quota_of(tenant))
            except TooMany as refusal:
                with suppress(Refusal):
                    operations.suspend_session(
                        session, actor=SYSTEM, reason=refusal.code, force=True, wait_seconds=0
                    )
