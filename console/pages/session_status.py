"""A session's state and the reason for it, as display text."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.utils import timezone
from django.utils.text import get_text_list

from console.pages.filters import duration, humanize, label
from sessions.lifecycle.managing import LiveState, live_states
from sessions.lifecycle.transitions import idle_seconds_applied
from sessions.models import Session

State = Session.State

LOST_MEMORY_SHOWN_FOR = timedelta(minutes=15)

_STATES = {
    State.STARTING: "Starting its sandbox.",
    State.SUSPENDING: "Saving its memory and files.",
    State.RESUMING: "Resuming.",
    State.STOPPING: "Stopping, and erasing its files.",
    State.QUARANTINED: "Its sandbox could not be confirmed as stopped, so it cannot be used.",
}
_REASONS = {
    "requested": "Suspended on request.",
    "max_awake": "Suspended because it reached its maximum awake time.",
    "time_up": "Suspended because its timeout expired.",
    "shutdown": "Suspended when Stockade was stopped.",
    "published": "Stopped so that its /output could be published.",
    "checkpointed": "Stopped so that its files could be copied into a checkpoint.",
    "rollback": "Suspended for a rollback.",
    "drained": "Suspended because its node was drained.",
    "recovered": "Recovered from its last stored state, because its node was lost.",
    "backup": "Suspended for a backup.",
    "build_changed": "Stopped so that it can move to a later build of its runtime.",
    "revoked": "Suspended because access, its image or its runtime was withdrawn.",
    "out_of_memory": "Stopped because it ran out of memory.",
    "disk_failed": "Stopped because the host could not write to its volume.",
    "storage_quota": "Suspended because it kept writing while its tenant was over its storage quota.",
    "crashed": "Its sandbox crashed.",
    "agent_failed": "Stopped because its sandbox stopped responding.",
    "host_restarted": "Stopped by a restart of the host.",
    "start_failed": "It could not start.",
    "made_way": "Preempted while idle, to free capacity for queued sessions.",
    "yielded": "Suspended because its tenant was above its fair share. It resumes when there is room.",
    "never_fits": "Removed from the queue because it exceeds the tenant's quota or the host's capacity.",
    "timed_out": "Stopped because a state change timed out.",
    "unaccounted": "Suspended because it was found running while recorded as suspended.",
    "interrupted": "Stopped because a state change was interrupted.",
}
_END_REASONS = {
    "expired": "Expired.",
    "job_succeeded": "Deleted because its job succeeded.",
    "job_failed": "Deleted because its job failed.",
    "job_cancelled": "Deleted because its job was cancelled.",
    "start_failed": "Deleted because it did not start in time.",
    "input_failed": "Deleted because its uploads could not be copied to /input.",
}
_AWAKE_BECAUSE = {
    "command": "a command is running",
    "terminal": "a terminal is in use",
    "cpu": "it is using the CPU",
    "network": "it has network traffic",
    "hold": "Keep awake is on",
    "snapshot_failed": "its snapshot is failing",
}
_NO_MEMORY = {
    "snapshot_damaged": "Its snapshot was damaged.",
    "runtime_gone": "The runtime or image that its snapshot needs is gone.",
    "image_revoked": "Memory from a revoked image is not trusted.",
    "runtime_revoked": "Memory from a revoked runtime build is not trusted.",
    "restore_failed": "Its snapshot could not be restored.",
    "snapshot_failed": "No snapshot could be taken.",
    "files_only": "Its processes were not saved.",
    "published": "Publishing stopped its processes.",
    "class_changed": "Its runtime class has changed since the snapshot.",
    "no_snapshot": "It had no snapshot.",
}


def why_no_memory(resume: dict[str, Any]) -> str:
    cause = _NO_MEMORY.get(resume["reason"], "" if resume["detail"] else f"{humanize(resume['reason'])}.")
    return f"{cause} {resume['detail'] or ''}".strip()


@dataclass(frozen=True)
class SessionStatus:
    session: Session
    live: LiveState

    @property
    def sentence(self) -> str:
        session = self.session
        if self.live.node_lost:
            return "Waiting for its node." if self.live.node_lost.may_return else "Its node is gone."
        if session.moving and not self.live.place:
            return "Moving to another node, with its memory."
        if self.live.revocation and session.state == State.SUSPENDED:
            return self.live.revocation.summary
        if session.state == State.RUNNING and not self.live.place:
            reasons = [_AWAKE_BECAUSE.get(reason, reason) for reason in self.live.awake_because]
            if reasons:
                return f"Awake because {get_text_list(reasons, 'and')}."
            return "Idle, and using no CPU." if self.live.frozen else "Idle." if self.live.suspends_at else ""
        if place := self.live.place:
            number = "" if place.waiting_for == "image" else f"Number {place.position:,} in the queue. "
            return number + place.detail
        if session.state == State.ENDED:
            return _END_REASONS.get(session.reason, "Deleted.")
        if session.seed and session.seed.session_id == session.pk and session.state in Session.IN_TRANSIT:
            return f"Rolling back to {label(str(session.seed))}."
        if session.state != State.SUSPENDED:
            return _STATES.get(State(session.state), "")
        if session.reason == "requested" and not session.generation:
            return "Removed from the queue before it first ran."
        if session.reason == "idle":
            return f"Suspended after {duration(idle_seconds_applied(session))} idle."
        return _REASONS.get(session.reason) or f"Suspended: {humanize(session.reason).lower()}."

    @property
    def why_no_memory(self) -> str:
        """Why the last resume started from the files alone; empty if it did not."""
        resume = self.session.last_resume
        return why_no_memory(resume) if resume and not resume["memory"] else ""

    @property
    def just_lost_memory(self) -> bool:
        since = self.session.awake_since
        return bool(self.why_no_memory and since and timezone.now() - since < LOST_MEMORY_SHOWN_FOR)

    @property
    def is_held(self) -> bool:
        return self.session.hold_until is not None and self.session.hold_until > timezone.now()


def get_statuses(sessions: list[Session]) -> list[SessionStatus]:
    """Refresh the sessions from the node, without resuming them."""
    return list(map(SessionStatus, sessions, live_states(sessions)))
