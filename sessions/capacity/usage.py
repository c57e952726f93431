"""What tenants use now. It is summed from the rows each time, so it cannot drift."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields

from runtimes.base.sizes import MIB
from sessions.core import sql
from sessions.models import Checkpoint, Session, Tenant


@dataclass
class Usage:
    # The sessions that count against the quota: their sandbox has not been confirmed stopped.
    running: int = 0
    queued: int = 0
    sessions: int = 0
    quarantined: int = 0
    cpus: float = 0
    memory_mb: int = 0
    gpus: int = 0
    volume_bytes: int = 0
    snapshot_bytes: int = 0
    output_bytes: int = 0
    checkpoint_bytes: int = 0
    upload_bytes: int = 0
    artifact_bytes: int = 0
    image_bytes: int = 0
    # Uploads and publications in progress, and content that has yet to be erased.
    temporary_bytes: int = 0

    @property
    def storage_bytes(self) -> int:
        of_sessions = self.volume_bytes + self.snapshot_bytes + self.output_bytes + self.checkpoint_bytes
        return of_sessions + self.upload_bytes + self.artifact_bytes + self.image_bytes + self.temporary_bytes

    @property
    def storage_mb(self) -> int:
        return math.ceil(self.storage_bytes / MIB)


_FIELDS = [field.name for field in fields(Usage)]
# One statement, so that bytes on their way from one table to the next are not missed.
_USAGE = """
SELECT tenant.id, {columns} FROM (
    SELECT id, artifact_bytes FROM sandboxes_tenant WHERE {the_tenant}
) AS tenant LEFT JOIN (
    SELECT tenant_id, COUNT(*) AS sessions,
        COUNT(*) FILTER (WHERE state = 'queued') AS queued,
        COUNT(*) FILTER (WHERE state = 'quarantined') AS quarantined,
        SUM(volume_bytes - repeated_bytes) FILTER (WHERE volume_bytes > repeated_bytes) AS volume_bytes,
        SUM(snapshot_bytes) AS snapshot_bytes, SUM(output_bytes) AS output_bytes
    FROM sandboxes_session WHERE {its} AND state IN %(unended)s GROUP BY tenant_id
) AS unended ON unended.tenant_id = tenant.id LEFT JOIN (
    SELECT tenant_id, COUNT(*) FILTER (WHERE frozen_mb IS NULL) AS running,
        SUM(cpus) FILTER (WHERE frozen_mb IS NULL) AS cpus, SUM(memory_mb) AS memory_mb, SUM(gpus) AS gpus
    FROM sandboxes_session WHERE {its} AND charged GROUP BY tenant_id
) AS charged ON charged.tenant_id = tenant.id LEFT JOIN (
    SELECT tenant_id, SUM(charged_bytes) AS checkpoint_bytes
    FROM sandboxes_checkpoint WHERE {its} AND state IN %(stored)s GROUP BY tenant_id
) AS checkpoints ON checkpoints.tenant_id = tenant.id LEFT JOIN (
    SELECT tenant_id, SUM(size) AS upload_bytes FROM sandboxes_upload WHERE {its} GROUP BY tenant_id
) AS uploads ON uploads.tenant_id = tenant.id LEFT JOIN (
    SELECT tenant_id, SUM(size_bytes) AS image_bytes FROM sandboxes_tenantimage WHERE {its} GROUP BY tenant_id
) AS images ON images.tenant_id = tenant.id LEFT JOIN (
    SELECT tenant_id, SUM(size) AS temporary_bytes FROM (
        SELECT tenant_id, size FROM sandboxes_transfer WHERE {its}
        UNION ALL SELECT tenant_id, size FROM sandboxes_blob WHERE {its} AND unused
        UNION ALL SELECT (SELECT tenant_id FROM sandboxes_session WHERE id = session_id), copy_bytes
        FROM sandboxes_publication WHERE copy_bytes IS NOT NULL
    ) AS sizes GROUP BY tenant_id
) AS passing ON passing.tenant_id = tenant.id
"""
_OF_ONE = _USAGE.format(columns=", ".join(_FIELDS), the_tenant="id = %(id)s", its="tenant_id = %(id)s")
_OF_ALL = _USAGE.format(columns=", ".join(_FIELDS), the_tenant="TRUE", its="TRUE")


def usage_by_tenant(tenants: Iterable[Tenant] | None = None) -> dict[int, Usage]:
    """By tenant id, for these tenants at least."""
    ids = [tenant.pk for tenant in tenants or ()]
    statement, only = (_OF_ONE, ids[0]) if len(ids) == 1 else (_OF_ALL, None)
    # A tenant that is made meanwhile must not fail the count.
    usages: dict[int, Usage] = defaultdict(Usage)
    for key, *sums in sql.rows(statement, id=only, unended=Session.UNENDED, stored=Checkpoint.STORED):
        found = {name: total or 0 for name, total in zip(_FIELDS, sums, strict=True)}
        cpus = round(found.pop("cpus") + 0.0, 3)
        usages[key] = Usage(cpus=cpus, **{name: int(total) for name, total in found.items()})
    return usages


def usage_of(tenant: Tenant) -> Usage:
    return usage_by_tenant([tenant])[tenant.pk]
