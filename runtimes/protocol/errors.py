"""The one error that a call to the node can end in."""

from typing import Literal

# The only codes that a guest may choose. It could otherwise pose as the node, with `not_running`.
GuestCode = Literal[
    "agent_too_old", "bad_cwd", "connection_refused", "directory_exists", "no_attributes", "no_bash",
    "no_ssh_server", "not_a_file", "other_filesystem", "shell_busy", "shell_user", "too_many_processes",
    "too_many_shells", "too_many_watches", "unknown_user", "watch_not_found", "watch_overflowed",
]  # fmt: skip
ErrorCode = Literal[
    GuestCode,
    # The call itself.
    "bad_message", "node_error", "node_slow", "node_unavailable", "too_large", "too_many_streams",
    # The session.
    "guest_error", "host_disk_full", "interrupted", "not_running", "session_ended",
    "stale_order", "start_failed", "stop_unconfirmed", "wrong_run",
    # Commands and terminals.
    "command_finished", "input_full", "offset_dropped", "output_dropped", "stdin_closed", "terminal_finished",
    "terminal_gone", "too_many_commands", "too_many_terminals",
    # Files.
    "bad_path", "directory_not_empty", "disk_full", "fence_unconfirmed", "file_not_found", "import_failed",
    "input_failed", "is_a_directory", "not_a_directory", "permission_denied",
    # Checkpoints.
    "comparison_failed", "too_many_comparisons",
    # The bucket.
    "image_wanted",
    "not_on_node", "not_storable", "state_damaged", "state_missing", "storage_unavailable", "wrong_key",
]  # fmt: skip


class NodeError(Exception):
    """`code` is stable, and `detail` names the cause."""

    def __init__(self, code: ErrorCode, detail: str) -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail


def node_unavailable(
    detail: str = "The node is not running. Try again, or start `stockade node`.",
) -> NodeError:
    return NodeError("node_unavailable", detail)
