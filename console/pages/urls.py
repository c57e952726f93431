from django.urls import URLPattern, URLResolver, include, path

from console.pages import (
    audit,
    catalog,
    commands,
    credentials,
    files,
    invitations,
    members,
    network,
    operator,
    reference,
    session,
    session_list,
    sharing,
    signin,
    terminals,
    tokens,
)

_SESSION = [
    path("status", session.status, name="status"),
    path("suspend", session.suspend, name="suspend"),
    path("resume", session.resume, name="resume"),
    path("hold", session.hold, name="hold"),
    path("delete", session.delete, name="delete-session"),
    path("settings", session.session_settings, name="session-settings"),
    path("events", session.events, name="session-events"),
    path("terminals", terminals.open_terminal, name="open-terminal"),
    path("terminals/<terminal_id>/close", terminals.close_terminal, name="close-terminal"),
    path("terminals/<terminal_id>/recording", terminals.download_recording, name="recording"),
    path("recordings", terminals.recordings, name="recordings"),
    path("commands", commands.list_commands, name="commands"),
    path("commands/<command_id>", commands.show_command, name="command"),
    path("commands/<command_id>/cancel", commands.cancel_command, name="cancel-command"),
    path("files", files.browse_or_upload, name="files"),
    path("files/download", files.download_file, name="download-file"),
    path("files/delete", files.delete_file, name="delete-file"),
    path("sharing", sharing.list_shares, name="sharing"),
    path("sharing/<username>/remove", sharing.unshare, name="unshare"),
]

_TENANT = [
    path("credentials", credentials.list_credentials, name="credentials"),
    path("credentials/new", credentials.new_credential, name="new-credential"),
    path("credentials/<username>/<name>", credentials.change_credential, name="change-credential"),
    path("credentials/<username>/<name>/revoke", credentials.revoke_credential, name="revoke-credential"),
    path("network", network.show_network, name="network"),
    path("network/allow", network.allow, name="allow"),
    path("network/packages", network.allow_packages, name="allow-packages"),
    path("members", members.list_members, name="members"),
    path("members/<username>/role", members.change_role, name="change-role"),
    path("members/<username>/remove", members.remove_member, name="remove-member"),
    path("people", members.add_person, name="add-person"),
    path("services", members.add_service, name="add-service"),
    path("invitations", members.invite, name="invite"),
    path("invitations/<invitation_id>/revoke", members.revoke_invitation, name="revoke-invitation"),
    path("tokens", tokens.list_tokens, name="tokens"),
    path("tokens/<token_id>/revoke", tokens.revoke_token, name="revoke-token"),
    path("audit", audit.tenant_audit, name="audit"),
    path("settings", operator.tenant_settings, name="tenant-settings"),
    path("delete", operator.delete_tenant, name="delete-tenant"),
]

_STANDING = [
    path("revoke", catalog.set_revoked, {"revoked": True}, name="revoke"),
    path("reinstate", catalog.set_revoked, {"revoked": False}, name="reinstate"),
]

_OPERATOR: list[URLPattern | URLResolver] = [
    path("tenants", operator.list_tenants, name="tenants"),
    path("people", operator.list_people, name="people"),
    path("people/<username>/activate", operator.set_active, {"active": True}, name="activate"),
    path("people/<username>/deactivate", operator.set_active, {"active": False}, name="deactivate"),
    path("tokens", tokens.list_operator_tokens, name="operator-tokens"),
    path("tokens/<token_id>/revoke", tokens.revoke_token, name="revoke-operator-token"),
    path("images", catalog.show_catalog, name="catalog"),
    path("images/<digest>/", include((_STANDING, "image")), {"kind": "image"}),
    path("runtime-builds/<digest>/", include((_STANDING, "build")), {"kind": "runtime_build"}),
    path("audit", audit.whole_audit, name="whole-audit"),
]

urlpatterns = [
    path("", session_list.list_sessions, name="sessions"),
    path("sessions/new", session_list.new_session, name="new-session"),
    path("sessions/<session_id>", terminals.show_terminal, name="session"),
    path("sessions/<session_id>/", include(_SESSION)),
    path("login", signin.sign_in, name="sign-in"),
    path("login/link/<secret>", signin.sign_in_by_link, name="login-link"),
    path("logout", signin.sign_out, name="sign-out"),
    path("account", signin.account, name="account"),
    path("invitations/<secret>", invitations.accept_invitation, name="invitation"),
    path("tenants/<slug>/", include(_TENANT)),
    path("egress-rules/<rule_id>/remove", network.remove_rule, name="remove-rule"),
    path("", include("console.pages.uploads")),
    path("operator/", include(_OPERATOR)),
    path("api/v1/docs", reference.api_reference, name="api-reference"),
]
