"""What a webhook can subscribe to, and which audit events each kind comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sessions.models import Checkpoint, Event

Detail = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    title: str
    # The only details that are sent. Never list one whose text a sandbox can choose, such as a path, a host
    # or an error: it would leave without review.
    fields: tuple[str, ...]
    # The console's page for it, below the public URL.
    page: str
    # By default, the audit events of its own name.
    sources: tuple[str, ...] = ()
    # Gives the details from the event's, or None if this event is not one.
    derive: Callable[[Detail], Detail | None] = dict


def _awaiting_review(detail: Detail) -> Detail | None:
    pending = detail["artifacts"] - detail["auto_approved"]
    return detail | {"artifacts": pending} if pending else None


def _memory_lost(detail: Detail) -> Detail | None:
    return {"reason": detail["memory_lost"]} if "memory_lost" in detail else None


def _before_recovery(detail: Detail) -> Detail | None:
    return detail if detail.get("purpose") == Checkpoint.Kind.BEFORE_RECOVERY else None


_SESSION, _JOB, _PUBLICATION = "/sessions/{session}", "/jobs/{job}", "/publications/{publication}"
_ARTIFACT, _TEMPLATE = "/artifacts/{artifact}", "/template/{template}"
_CREDENTIALS, _MEMBERS = "/tenants/{tenant}/credentials", "/tenants/{tenant}/members"

KINDS = {
    "review_requested": Kind(
        "Artifacts await review",
        ("publication", "artifacts"),
        "/tenants/{tenant}/reviews",
        ("publication_done",),
        _awaiting_review,
    ),
    "artifact_approved": Kind("Artifact approved", ("artifact",), _ARTIFACT),
    "artifact_rejected": Kind("Artifact rejected", ("artifact",), _ARTIFACT),
    "artifact_withdrawn": Kind("Approval withdrawn", ("artifact",), _ARTIFACT),
    "publication_done": Kind("Output published", ("publication", "artifacts", "auto_approved"), _PUBLICATION),
    "publication_failed": Kind(
        "Publication failed",
        ("publication", "reason"),
        _PUBLICATION,
        ("publication_failed", "publication_quarantined"),
    ),
    "job_succeeded": Kind("Job succeeded", ("job",), _JOB),
    "job_failed": Kind("Job failed", ("job", "reason"), _JOB),
    "job_cancelled": Kind("Job cancelled", ("job",), _JOB),
    "memory_lost": Kind(
        "Session lost its memory",
        ("reason",),
        _SESSION,
        ("session_suspended", "session_resumed", "session_started", "session_recovered"),
        _memory_lost,
    ),
    "session_created": Kind("Session created", (), _SESSION),
    "session_suspended": Kind("Session suspended", ("reason", "kept"), _SESSION),
    "session_resumed": Kind("Session resumed", ("memory",), _SESSION),
    "session_quarantined": Kind("Session quarantined", ("reason",), _SESSION),
    "session_node_lost": Kind("Session waits for its lost node", ("stored_at",), _SESSION),
    "session_node_returned": Kind("Session's node returned", (), _SESSION),
    "session_recovered": Kind("Session recovered", ("stored_at", "age_seconds", "memory"), _SESSION),
    "recovered_data_kept": Kind(
        "Newer data of a recovered session kept",
        ("checkpoint", "memory"),
        "/sessions/{session}/checkpoints",
        ("checkpoint_created",),
        _before_recovery,
    ),
    "session_ended": Kind("Session deleted", ("reason",), _SESSION),
    "egress_denied": Kind("Connection denied", ("reason",), "/tenants/{tenant}/network"),
    "renewal_failed": Kind("Credential renewal failed", ("credential", "owner"), _CREDENTIALS),
    "renewal_stopped": Kind("Credential renewal failed for good", ("credential", "owner"), _CREDENTIALS),
    "renewal_recovered": Kind("Credential renewal recovered", ("credential", "owner"), _CREDENTIALS),
    "template_ready": Kind("Template ready", ("template", "name"), _TEMPLATE),
    "template_failed": Kind("Template failed to build", ("template", "name", "reason"), _TEMPLATE),
    "member_added": Kind("Member added", ("username", "role"), _MEMBERS),
    "member_removed": Kind("Member removed", ("username",), _MEMBERS),
    "role_changed": Kind("Role changed", ("username", "role"), _MEMBERS),
}
# Nothing subscribes to a test: it goes to one webhook, on request.
_ALL = KINDS | {"webhook_tested": Kind("Test message", ("webhook",), "/tenants/{tenant}/webhooks/{webhook}")}


def named(name: str) -> Kind:
    return _ALL[name]


def sources_of(name: str) -> tuple[str, ...]:
    return named(name).sources or (name,)


def details_of(name: str, event: Event) -> Detail | None:
    """What may be sent about the event as this kind, or None if it is not of this kind."""
    if event.kind not in sources_of(name) or (detail := named(name).derive(event.detail)) is None:
        return None
    return {field: detail.get(field) for field in named(name).fields}
