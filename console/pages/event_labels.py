"""Display titles and details for audit events."""

from typing import Any

from sessions.egress import egress_rules
from sessions.models import Event

# Other kinds are shown by their own names.
TITLES = {
    "artifact_withdrawn": "Approval withdrawn",
    "artifacts_expired": "Old artifacts erased",
    "build_move_failed": "Could not move to the current build",
    "build_move_requested": "Move to the current build requested",
    "capacity_changed": "Host capacity changed",
    "credential_created": "Credential added",
    "egress_denied": "Connection denied",
    "egress_rule_added": "Network rule added",
    "egress_rule_removed": "Network rule removed",
    "holders_ended": "Processes ended for a snapshot",
    "key_rotated": "Encryption key rotated",
    "orphan_stopped": "Orphaned sandbox stopped",
    "publication_done": "Output published",
    "publication_quarantined": "Publication stopped as unsafe",
    "renewal_failed": "Credential renewal failed",
    "renewal_recovered": "Credential renewal recovered",
    "session_left_queue": "Removed from the queue",
    "session_queued": "Session queued",
    "session_starting": "Session admitted",
    "stop_retried": "Unconfirmed stop retried",
    "user_offboarded": "User off-boarded",
}
_IDS = (
    "artifact",
    "job",
    "publication",
    "upload",
    "command",
    "invitation",
    "rule",
    "terminal",
    "token",
    "via_token",
)
_KEYS = {"revoked": "withdrawn"}
_REASONS = {
    "host_capacity": "the host is at capacity",
    "made_way": "preempted while idle",
    "never_fits": "larger than its quota or the host",
    "tenant_quota": "the tenant is at its quota",
    "unaccounted": "found running while recorded as suspended",
    "yielded": "yielded to another tenant",
}


def _value(event: Event, key: str, value: Any) -> Any:
    if key in _IDS and isinstance(value, str):
        return value[:8]
    if key == "reason" and event.kind == "egress_denied":
        return egress_rules.REASONS.get(value, value)
    if key == "reason" and isinstance(value, str) and value.startswith(("job_", "input_", "step_")):
        return value.replace("_", " ")
    if key == "reason" and isinstance(value, str) and value in _REASONS:
        return _REASONS[value]
    if value is None and (
        event.kind in ("capacity_changed", "default_quota_changed") or key == "runtime_classes"
    ):
        return "the default"
    if key == "runtime_classes":
        return ", ".join(value) or "none"
    if key in ("quota", "transfer_to") and isinstance(value, dict):
        unset = "the default" if key == "quota" else ""
        return ", ".join(f"{name}={each}" for name, each in value.items()) or unset
    if key == "holders":
        return ", ".join(f"pid {holder['pid']} ({holder['command']})" for holder in value)
    if key == "egress" and value == []:
        return "no access"
    if event.kind == "session_changed" and key in ("credentials", "egress") and not value:
        return "none" if key == "credentials" else "all hosts that the tenant allows"
    if key in ("credentials", "egress", "hosts", "revoked") and isinstance(value, list):
        return ", ".join(value)
    return value


def details_of(event: Event) -> list[tuple[str, Any]]:
    """The event's non-empty details, with ids shortened as on other pages."""
    formatted = ((key, _value(event, key, value)) for key, value in event.detail.items())
    return [
        (_KEYS.get(key, key.replace("_", " ")), value)
        for key, value in formatted
        if value not in (None, "", [], {})
    ]
