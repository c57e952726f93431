"""The audit trail in plain words."""

from typing import Any

from sessions import egress
from sessions.models import Event

# For the kinds whose own names say too little.
TITLES = {
    "artifact_withdrawn": "Approval withdrawn",
    "artifacts_expired": "Old artifacts erased",
    "credential_created": "Credential added",
    "egress_denied": "Connection refused",
    "egress_rule_added": "Network rule added",
    "egress_rule_removed": "Network rule removed",
    "key_rotated": "Encryption key rotated",
    "publication_done": "Output published",
    "publication_quarantined": "Publication stopped as unsafe",
    "renewal_failed": "Credential renewal failed",
    "renewal_recovered": "Credential renewal works again",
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


def _value(event: Event, key: str, value: Any) -> Any:
    if key in _IDS and isinstance(value, str):
        return value[:8]
    if key == "reason" and event.kind == "egress_denied":
        return egress.REASONS.get(value, value)
    if key == "reason" and isinstance(value, str) and value.startswith(("job_", "input_", "step_")):
        return value.replace("_", " ")
    if key == "egress" and value == []:
        return "no host"
    if event.kind == "session_changed" and key in ("credentials", "egress") and not value:
        return "none" if key == "credentials" else "all that the tenant allows"
    if key in ("credentials", "egress", "hosts", "revoked") and isinstance(value, list):
        return ", ".join(value)
    return value


def details_of(event: Event) -> list[tuple[str, Any]]:
    """Without the empty ones, and with ids as short as other pages show them."""
    worded = ((key, _value(event, key, value)) for key, value in event.detail.items())
    return [
        (_KEYS.get(key, key.replace("_", " ")), value)
        for key, value in worded
        if value not in (None, "", [], {})
    ]
