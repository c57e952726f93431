# Written by scripts/unasync from stockade/_async/execution.py.
"""Code that has been sent to a kernel."""

from collections.abc import Iterator

from stockade._retries import Wait
from stockade._sync.command import Command
from stockade._sync.transport import Transport
from stockade.models import ExecutionInfo, Output


class Execution:
    """`info` is as last seen."""

    def __init__(self, api: Transport, session_id: str, info: ExecutionInfo) -> None:
        self._api, self.info, self.id = api, info, info.id
        self._path = f"/sessions/{session_id}/executions/{info.id}"
        self._command = Command(api, session_id, info)

    def refresh(self, wait_seconds: float = 0) -> ExecutionInfo:
        reply = self._api.call("GET", self._path, query={"wait_seconds": wait_seconds})
        self.info = ExecutionInfo.from_json(reply)
        return self.info

    def wait(self, timeout: float | None = None) -> ExecutionInfo:
        """If its session is suspended, this wakes it, or raises an error that says why it may not."""
        wait = Wait(timeout, "The code was still running")
        while not self.info.finished:
            self.refresh(wait.next_poll())
        return self.info

    def cancel(self) -> ExecutionInfo:
        """Interrupt it. The kernel keeps its variables."""
        self.info = ExecutionInfo.from_json(self._api.call("POST", f"{self._path}/cancel"))
        return self.wait()

    def stream(self, *, wake: bool = True) -> Iterator[Output]:
        """What it prints, as a command's `stream` gives it. Afterwards `info` has its results."""
        yield from self._command.stream(wake=wake)
        self.refresh()
