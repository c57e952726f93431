# Written by scripts/unasync from stockade/_async/command.py.
"""A command that has been started."""

import base64
import json
from collections.abc import Iterator
from time import sleep
from typing import Literal

from stockade import errors
from stockade._retries import Retries, Wait
from stockade._sync.transport import CHUNK_BYTES, Transport
from stockade.models import CommandInfo, Json, Output

# For a server whose error events have no status.
_PASSING = ("node_unavailable", "node_slow", "not_started")


class Command:
    """`info` is as last seen."""

    def __init__(self, api: Transport, session_id: str, info: CommandInfo) -> None:
        self._api, self.info, self.id = api, info, info.id
        self._path = f"/sessions/{session_id}/commands/{info.id}"

    def refresh(self, wait_seconds: float = 0) -> CommandInfo:
        reply = self._api.call("GET", self._path, query={"wait_seconds": wait_seconds})
        self.info = CommandInfo.from_json(reply)
        return self.info

    def wait(self, timeout: float | None = None) -> CommandInfo:
        """If its session is suspended, this wakes it, or raises an error that says why it may not."""
        wait = Wait(timeout, "The command was still running")
        while not self.info.finished:
            self.refresh(wait.next_poll())
        return self.info

    def cancel(self) -> CommandInfo:
        self.info = CommandInfo.from_json(self._api.call("POST", f"{self._path}/cancel"))
        return self.wait()

    def send(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """For one started with `stdin=True`. It waits for a program that reads slowly."""
        rest = memoryview(data.encode() if isinstance(data, str) else data)
        while True:
            body = {
                "base64": base64.b64encode(rest[:CHUNK_BYTES]).decode(),
                "close": close and len(rest) <= CHUNK_BYTES,
            }
            try:
                self._api.call("POST", f"{self._path}/stdin", body=body, repeatable=False)
                if not (rest := rest[CHUNK_BYTES:]):
                    return
            except errors.Conflict as error:
                if error.code != "input_full":
                    raise

    def read(self, stream: Literal["stdout", "stderr"] = "stdout", offset: int = 0) -> bytes:
        """The exact bytes so far, up to a gap; or ReviewRequired."""
        query = {"stream": stream, "offset": offset}
        with self._api.stream("GET", f"{self._path}/output", query=query, read=True) as response:
            return response.content

    def stream(self, *, wake: bool = True) -> Iterator[Output]:
        """All of its output, from the start, with no gap or repeat if the connection breaks.

        It wakes the session as `wait` does. With `wake=False` it lasts through a suspension instead.
        """
        last_id, retries = "0-0", Retries(self._api.retry_seconds)
        while True:
            try:
                for event_id, name, data in self._events(last_id, wake):
                    if name == "error":
                        status = data.get("status") or (503 if data["code"] in _PASSING else 403)
                        raise errors.from_problem(data["code"], data["detail"], status)
                    last_id, retries = event_id, Retries(self._api.retry_seconds)
                    if name == "end":
                        self.refresh()
                        return
                    if name == "gap":
                        yield Output(data["stream"], "", data["bytes"])
                    elif name in ("stdout", "stderr"):
                        yield Output("stdout" if name == "stdout" else "stderr", data["text"])
                raise errors.Unavailable("interrupted", "The stream ended before the command did.")
            except errors.Unavailable as error:
                sleep(retries.pause_after(error))

    def _events(self, last_id: str, wake: bool) -> Iterator[tuple[str, str, Json]]:
        fields: dict[str, str] = {}
        with self._api.stream(
            "GET", f"{self._path}/stream", query={"wake": wake}, headers={"Last-Event-ID": last_id}
        ) as response:
            for line in response.iter_lines():
                if line:
                    name, _, fields[name] = line.partition(": ")
                elif "event" in fields:
                    yield fields["id"], fields.pop("event"), json.loads(fields["data"])
                # The opening comment is no heartbeat: as one, it would renew the retries for ever.
                elif fields.get("") != "open":
                    yield fields.get("id", last_id), "heartbeat", {}
