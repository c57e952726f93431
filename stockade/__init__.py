"""The client for Stockade's REST API. See docs/harnesses.md."""

from typing import TYPE_CHECKING, Any

from stockade._sync.client import Client
from stockade._sync.command import Command
from stockade._sync.execution import Execution
from stockade._sync.session import Session
from stockade.errors import (
    Conflict,
    Forbidden,
    Invalid,
    NotApproved,
    NotFound,
    ReviewRequired,
    StockadeError,
    TooLarge,
    TooMany,
    Unauthenticated,
    Unavailable,
    WaitTimedOut,
)
from stockade.models import (
    Artifact,
    Checkpoint,
    CommandInfo,
    Credential,
    Delivery,
    Denial,
    Entry,
    ExecutionError,
    ExecutionInfo,
    Image,
    Notice,
    Output,
    Port,
    Preview,
    Publication,
    Result,
    Rule,
    SessionInfo,
    Template,
    Webhook,
)

if TYPE_CHECKING:
    from stockade._async import AsyncClient, AsyncCommand, AsyncExecution, AsyncSession

__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncCommand",
    "AsyncExecution",
    "AsyncSession",
    "Checkpoint",
    "Client",
    "Command",
    "CommandInfo",
    "Conflict",
    "Credential",
    "Delivery",
    "Denial",
    "Entry",
    "Execution",
    "ExecutionError",
    "ExecutionInfo",
    "Forbidden",
    "Image",
    "Invalid",
    "NotApproved",
    "NotFound",
    "Notice",
    "Output",
    "Port",
    "Preview",
    "Publication",
    "Result",
    "ReviewRequired",
    "Rule",
    "Session",
    "SessionInfo",
    "StockadeError",
    "Template",
    "TooLarge",
    "TooMany",
    "Unauthenticated",
    "Unavailable",
    "WaitTimedOut",
    "Webhook",
]


def __getattr__(name: str) -> Any:
    """On demand, since asyncio would slow every start of the command line."""
    if name not in __all__:
        raise AttributeError(name)
    from stockade import _async

    return getattr(_async, name)
