"""Every kind of audit event with its title, and the search for them."""

import re

from django.db.models import Q

# The title of each is its name as a sentence.
_PLAIN = """
recovery_code_used recovery_codes_renewed second_factor_added second_factor_removed second_factor_reset
agent_error artifact_approved artifact_downloaded artifact_previewed artifact_rejected backup_restored
command_cancelling command_finished command_refused command_signalled command_started credential_changed
credential_revoked credential_used default_quota_changed directory_made file_deleted file_downloaded
file_edited
file_moved file_read file_written image_reinstated image_revoked installation_moved invitation_accepted
invitation_created invitation_revoked job_cancelled job_created job_failed job_succeeded login_link_issued
member_added member_removed node_restart_requested orphan_erased output_blocked output_read password_changed
port_connected process_killed publication_failed publication_requested resume_refused retention_set
role_changed runtime_build_reinstated runtime_build_revoked runtime_class_changed runtime_class_created
runtime_class_deleted session_changed session_created session_frozen session_held session_paused
session_image_built
session_quarantined session_resumed session_resuming session_started session_stayed_awake session_suspended
session_suspending session_thawed session_transferred share_granted share_removed sign_in_failed signed_in
signed_out snapshot_failed tenant_changed tenant_created tenant_deleted terminal_closing terminal_finished
terminal_opened terminal_refused terminal_viewed timeout_set token_issued token_revoked upload_created
upload_deleted upload_expired upload_previewed user_activated user_deactivated user_locked_out
node_added node_address_changed node_lost node_replaced node_returned node_stopped
webhook_created webhook_deleted webhook_paused webhook_redelivered webhook_resumed webhook_tested
node_cordoned node_drained node_draining node_removed node_uncordoned session_recovered
"""
TITLES = {kind: kind.replace("_", " ").capitalize() for kind in _PLAIN.split()} | {
    "artifact_withdrawn": "Approval withdrawn",
    "artifacts_expired": "Old artifacts erased",
    "build_move_failed": "Could not move to the current build",
    "build_move_requested": "Move to the current build requested",
    "capacity_changed": "Host capacity changed",
    "checkpoint_created": "Checkpoint taken",
    "checkpoint_deleted": "Checkpoint deleted",
    "checkpoint_failed": "Checkpoint failed",
    "credential_created": "Credential added",
    "egress_allowance_used": "One-time allowance used",
    "egress_allowed_once": "Denial allowed once",
    "credential_test_started": "Credential test started",
    "credential_tested": "Credential tested",
    "egress_denied": "Connection denied",
    "egress_rule_added": "Network rule added",
    "egress_rule_removed": "Network rule removed",
    "gateway_ca_adopted": "Gateway CA adopted for all nodes",
    "gateway_ca_changed": "Gateway CA changed",
    "group_mapped": "Group mapped to a role",
    "group_unmapped": "Group mapping removed",
    "holders_ended": "Processes ended for a snapshot",
    "identity_linked": "Account linked to the identity provider",
    "identity_unlinked": "Account unlinked from the identity provider",
    "image_deleted": "Image deleted",
    "image_import_failed": "Image import failed",
    "image_import_started": "Image import started",
    "image_imported": "Image imported",
    "image_name_removed": "Image name removed",
    "image_name_set": "Image name set",
    "kernel_created": "Kernel created",
    "kernel_deleted": "Kernel deleted",
    "kernel_restarted": "Kernel restarted",
    "key_rotated": "Encryption key rotated",
    "last_manager_lost": "Tenant left without a manager",
    "node_leaving": "Node asked to be drained",
    "node_restarted": "Node restarted after its drain",
    "orphan_stopped": "Orphaned sandbox stopped",
    "preview_created": "Preview created",
    "preview_opened": "Preview opened",
    "preview_revoked": "Preview revoked",
    "publication_done": "Output published",
    "publication_quarantined": "Publication stopped as unsafe",
    "renewal_failed": "Credential renewal failed",
    "renewal_stopped": "Credential renewal failed for good",
    "renewal_recovered": "Credential renewal recovered",
    "rollback_failed": "Rollback failed",
    "rollback_requested": "Rollback requested",
    "resize_failed": "Resize failed",
    "session_ended": "Session deleted",
    "session_forked": "Session forked",
    "session_env_changed": "Session variables changed",
    "session_left_queue": "Removed from the queue",
    "session_node_lost": "Session waits for its lost node",
    "session_node_returned": "Session's node returned",
    "session_queued": "Session queued",
    "session_rolled_back": "Session rolled back",
    "session_resized": "Session resized",
    "session_starting": "Session admitted",
    "session_stopping": "Session being deleted",
    "ssh_connected": "Connected over ssh",
    "stop_retried": "Unconfirmed stop retried",
    "template_created": "Template added",
    "template_deleted": "Template deleted",
    "template_failed": "Template failed to build",
    "template_ready": "Template ready",
    "template_replaced": "Template replaced",
    "template_shared": "Template shared",
    "template_unshared": "Template no longer shared",
    "user_offboarded": "User off-boarded",
}
# Changes that share a kind, and are told apart by a key of their details.
_CHANGES = {
    "Exports changed": ("tenant_changed", "exports"),
    "Labels changed or erased": ("session_changed", "labels"),
    "Quota changed": ("tenant_changed", "quota"),
    "Session credentials changed": ("session_changed", "credentials"),
    "Session network changed": ("session_changed", "egress"),
    "Session renamed": ("session_changed", "name"),
    "Tenant activated or deactivated": ("tenant_changed", "active"),
}
# Other words that people look for them by.
_SYNONYMS = {
    "login_link_issued": "sign in",
    "sign_in_failed": "signin login log",
    "signed_in": "signin login log",
    "signed_out": "signout logout log",
    "token_issued": "created",
    "token_revoked": "revocation deleted",
}
SUGGESTIONS = sorted({*TITLES.values(), *_CHANGES})

_ENDING = re.compile(r"(?<=\w\w)(ing|ed|es|e|s)$")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def search(text: str) -> Q:
    """The events of exactly this kind or title, or else those with all its words, in any order and form."""
    if exact := [kind for kind, title in TITLES.items() if text.lower() in (kind, title.lower())]:
        return Q(kind__in=exact)
    stems = [_ENDING.sub("", word) for word in _words(text)]

    def matches(*names: str) -> bool:
        words = _words(" ".join(names))
        return bool(stems) and all(any(word.startswith(stem) for word in words) for stem in stems)

    kinds = [kind for kind, title in TITLES.items() if matches(kind, title, _SYNONYMS.get(kind, ""))]
    # By part of its name too, for a kind that only an earlier release recorded.
    found = Q(kind__in=kinds) | Q(kind__icontains=text.replace(" ", "_"))
    for title, (kind, key) in _CHANGES.items():
        if matches(title, kind):
            found |= Q(kind=kind, detail__has_key=key)
    return found
