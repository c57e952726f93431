"""Whether there may be work of a kind, in one cheap query, so that the search for it can be skipped.

Each condition must hold whenever that search would find something. It may hold more often.
"""

from django.utils import timezone

from sessions.core import sql

_IN_TRANSIT = "'starting', 'suspending', 'resuming', 'stopping'"
_ROWS = {
    "live": [f"session WHERE state IN ({_IN_TRANSIT}, 'running', 'quarantined', 'queued')"],
    # A session that is queued, is frozen until there is room, or is to come back by itself.
    "waiting": [
        "session WHERE state = 'queued'",
        "session WHERE charged AND frozen_mb IS NOT NULL",
        "session WHERE returns",
    ],
    "expired": ["session WHERE expires_at <= %(now)s AND state NOT IN ('stopping', 'quarantined', 'ended')"],
    "overdue": [f"session WHERE state IN ({_IN_TRANSIT}) AND deadline < %(now)s"],
    "pauses": ["lifetime WHERE pauses_at <= %(now)s"],
    "departures": [
        "node WHERE state IN ('draining', 'drained') OR lost_at IS NOT NULL",
        "session WHERE returns AND moving",
        "session WHERE stranded",
        "strandedcopy",
    ],
    "cancels": ["command WHERE state = 'cancelling'"],
    "build_moves": ["session WHERE to_move"],
    "sizes": ["session WHERE charged", "session WHERE NOT measured"],
    "metering": ["session WHERE charged", "session WHERE state = 'queued'", "usageinterval"],
    "imports": ["publication WHERE state = 'importing'"],
    "jobs": ["job WHERE state IN ('queued', 'running')"],
    "images": [
        "session WHERE state = 'queued' AND reason = 'building_image'",
        "tenantimage WHERE state = 'importing' OR deleted_at IS NOT NULL OR tenant_id IS NULL",
    ],
    "renewals": ["credential WHERE renew_at <= %(now)s"],
    "garbage": [
        "transfer WHERE expires_at < %(now)s",
        "publication WHERE copy_bytes IS NOT NULL",
        "blob WHERE unused",
    ],
    "checkpoints": ["checkpoint"],
    "snapshots": ["session WHERE to_pack"],
    "unstored": [
        "session WHERE store_at IS NOT NULL AND NOT (state = 'ended') AND store_at <= %(now)s",
        "checkpoint WHERE store_at IS NOT NULL AND state = 'ready' AND store_at <= %(now)s",
    ],
    "cached": ["session WHERE cached_until IS NOT NULL", "checkpointcopy", "stalecopy"],
    "states": [
        "storedstate WHERE check_at <= %(now)s",
        "storedstate WHERE key_id IS NULL AND check_at IS NULL",
    ],
}
_CONDITIONS = {
    kind: " OR ".join(f"EXISTS (SELECT 1 FROM sandboxes_{rows})" for rows in any_of)
    for kind, any_of in _ROWS.items()
}


def among(*kinds: str) -> set[str]:
    (found,) = sql.rows(f"SELECT {', '.join(_CONDITIONS[kind] for kind in kinds)}", now=timezone.now())
    return {kind for kind, exists in zip(kinds, found, strict=True) if exists}


def has(kind: str) -> bool:
    return bool(among(kind))
