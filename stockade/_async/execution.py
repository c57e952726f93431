"""Code that has been sent to a kernel."""

from collections.abc import AsyncIterator

from stockade._async.command import AsyncCommand
from stockade._async.transport import AsyncTransport
from stockade._retries import Wait
from stockade.models import ExecutionInfo, Output


class AsyncExecution:
    """`info` is as last seen."""

    def __init__(self, api: AsyncTransport, session_id: str, info: ExecutionInfo) -> None:
        self._api, self.info, self.id = api, info, info.id
        self._path = f"/sessions/{session_id}/executions/{info.id}"
        self._command = AsyncCommand(api, session_id, info)

    async def refresh(self, wait_seconds: float = 0) -> ExecutionInfo:
        reply = await self._api.call("GET", self._path, query={"wait_seconds": wait_seconds})
        self.info = ExecutionInfo.from_json(reply)
        return self.info

    async def wait(self, timeout: float | None = None) -> ExecutionInfo:
        """If its session is suspended, this wakes it, or raises an error that says why it may not."""
        wait = Wait(timeout, "The code was still running")
        while not self.info.finished:
            await self.refresh(wait.next_poll())
        return self.info

    async def cancel(self) -> ExecutionInfo:
        """Interrupt it. The kernel keeps its variables."""
        self.info = ExecutionInfo.from_json(await self._api.call("POST", f"{self._path}/cancel"))
        return await self.wait()

    async def stream(self, *, wake: bool = True) -> AsyncIterator[Output]:
        """What it prints, as a command's `stream` gives it. Afterwards `info` has its results."""
        async for output in self._command.stream(wake=wake):
            yield output
        await self.refresh()
