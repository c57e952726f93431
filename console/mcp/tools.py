"""The server with all of its tools."""

from console.mcp import (  # noqa: F401  They register their tools.
    checkpoint_tools,
    code_tools,
    command_tools,
    file_tools,
    preview_tools,
    session_tools,
)
from console.mcp.server import session_manager

__all__ = ["session_manager"]
