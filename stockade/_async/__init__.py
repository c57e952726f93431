"""The client's source. `scripts/unasync` writes `stockade._sync` from it."""

from stockade._async.client import AsyncClient
from stockade._async.command import AsyncCommand
from stockade._async.execution import AsyncExecution
from stockade._async.session import AsyncSession

__all__ = ["AsyncClient", "AsyncCommand", "AsyncExecution", "AsyncSession"]
