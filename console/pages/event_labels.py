"""Display titles and details for audit events."""

from typing import Any

from console.pages import event_kinds
from sessions.egress import egress_rules
from sessions.models import Event

TITLES = event_kinds.TITLES
_IDS = (
    "artifact",
    "job",
    "publication",
    "upload",
    "command",
    "invitation",
    "rule",
    "template",
    "terminal",
    "token",
    "via_token",
)
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_KEYS = {"revoked": "withdrawn"}
_REASONS = {
    "drained": "its node is being drained",
    "host_capacity": "the host is at capacity",
    "made_way": "preempted while idle",
    "never_fits": "larger than its quota or the host",
    "node_lost": "its node was lost",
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
    if key in ("labels", "quota", "transfer_to") and isinstance(value, dict):
        unset = {"labels": "none", "quota": "the default"}.get(key, "")
        return ", ".join(f"{name}={each}" for name, each in value.items()) or unset
    if key == "holders":
        return ", ".join(f"pid {holder['pid']} ({holder['command']})" for holder in value)
    if key == "egress" and value == []:
        return "no access"
    if event.kind == "session_changed" and key in ("credentials", "egress") and not value:
        return "none" if key == "credentials" else "all hosts that the tenant allows"
    if event.kind.endswith("_changed") and value in _EMPTY:
        # Or erasing a setting would look like no change at all.
        return "none"
    if key in ("credentials", "egress", "hosts", "methods", "paths", "revoked") and isinstance(value, list):
        return ", ".join(value)
    return value


def details_of(event: Event) -> list[tuple[str, Any]]:
    """The event's non-empty details, with ids shortened as on other pages."""
    formatted = ((key, _value(event, key, value)) for key, value in event.detail.items())
    return [(_KEYS.get(key, key.replace("_", " ")), value) for key, value in formatted if value not in _EMPTY]
