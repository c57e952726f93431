"""What each tenant stores now: the database's last total, and how its running volumes have grown since."""

import time
from dataclasses import dataclass, field

from runtimes.base.disk_space import LIGHT_WRITER_WINDOW_SECONDS
from runtimes.protocol.node import StorageQuota
from runtimes.storage.allowances import TenantUse

_UNLIMITED = 2**62


@dataclass
class _Volume:
    tenant: str
    size: int
    # The part of its tenant's total that is this volume, with its /input.
    counted: int
    input_bytes: int = 0
    # What it shared with a checkpoint as it started, which its tenant is charged for already.
    inherited: int = 0

    @property
    def uncounted(self) -> int:
        return self.size + self.input_bytes - self.counted


@dataclass
class _Tenant:
    quota: int
    total: int
    in_bucket: int = 0
    # The least that it has stored since the window began.
    least: int = _UNLIMITED
    since: float = field(default_factory=time.monotonic)


class Ledger:
    def __init__(self) -> None:
        self._volumes: dict[str, _Volume] = {}
        self._tenants: dict[str, _Tenant] = {}

    def open(
        self,
        session: str,
        size: int,
        *,
        quota: StorageQuota | None = None,
        room: int = _UNLIMITED,
        shared: int = 0,
    ) -> None:
        """Until it has a quota, a session is a tenant of its own that may add `room`."""
        self._volumes[session] = _Volume(session, size, counted=size, inherited=shared)
        self._tenants[session] = _Tenant(size + room, size)
        if quota:
            self.set_quota(quota)

    def close(self, session: str) -> None:
        volume = self._volumes.pop(session)
        self._tenants[volume.tenant].total += volume.uncounted
        self._tenants.pop(session, None)

    def set_quota(self, quota: StorageQuota) -> None:
        tenant = self._tenants.setdefault(quota.tenant, _Tenant(0, 0))
        tenant.quota, tenant.total = quota.quota_bytes, quota.stored_bytes
        tenant.in_bucket = quota.bucket_bytes
        for key, counted in quota.volume_bytes.items():
            if volume := self._volumes.get(key.hex):
                volume.tenant, volume.counted = quota.tenant, counted or volume.inherited
                self._tenants.pop(key.hex, None)

    def note_size(self, session: str, size: int) -> None:
        self._volumes[session].size = size

    def note_input(self, session: str, size: int) -> None:
        if volume := self._volumes.get(session):
            volume.input_bytes = size

    def tenant_of(self, session: str) -> str:
        return self._volumes[session].tenant

    def tenants(self) -> dict[str, TenantUse]:
        """Those with a running volume."""
        stored: dict[str, int] = {}
        for volume in self._volumes.values():
            stored.setdefault(volume.tenant, self._tenants[volume.tenant].total)
            stored[volume.tenant] += volume.uncounted
        return {name: self._use(self._tenants[name], size) for name, size in stored.items()}

    def _use(self, tenant: _Tenant, stored: int) -> TenantUse:
        if (now := time.monotonic()) - tenant.since > LIGHT_WRITER_WINDOW_SECONDS:
            tenant.least, tenant.since = stored, now
        tenant.least = min(tenant.least, stored)
        return TenantUse(tenant.quota, stored, stored - tenant.in_bucket, stored - tenant.least)
