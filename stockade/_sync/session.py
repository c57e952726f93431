# Written by scripts/unasync from stockade/_async/session.py.
"""A session: its lifecycle, commands, code, files and previews."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote

from stockade import errors
from stockade._references import choose
from stockade._retries import POLL_SECONDS, Wait
from stockade._sync.command import Command
from stockade._sync.execution import Execution
from stockade._sync.transport import Progress, Transport, chunks_of
from stockade.models import (
    Checkpoint,
    CodeOptions,
    CommandInfo,
    CommandOptions,
    Entry,
    ExecutionInfo,
    Json,
    Port,
    Preview,
    Publication,
    SessionChanges,
    SessionInfo,
)

_UNSETTLED = ("queued", "starting", "suspending", "resuming", "stopping")


def _segment(name: str) -> str:
    """httpx resolves `..` in a path, which would turn a DELETE into that of the session."""
    return quote(name, safe="").replace(".", "%2E")


class Session:
    """`info` is as last seen. Leaving a `with` block deletes it; otherwise it lasts, and sleeps when idle."""

    def __init__(self, api: Transport, info: SessionInfo) -> None:
        self._api, self.info, self.id = api, info, info.id

    def __repr__(self) -> str:
        return f"<Session {self.id} {self.info.name!r} {self.info.state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.delete()

    def _call(self, method: str, path: str = "", **options: Any) -> Any:
        return self._api.call(method, f"/sessions/{self.id}{path}", **options)

    def _update(self, method: str, path: str = "", **options: Any) -> SessionInfo:
        self.info = SessionInfo.from_json(self._call(method, path, **options))
        return self.info

    def _settle(self, wait: Wait | None = None) -> SessionInfo:
        while self.info.state in _UNSETTLED and not self.info.node_lost:
            self._update("GET", query={"wait_seconds": wait.next_poll() if wait else POLL_SECONDS})
        return self.info

    def refresh(self) -> SessionInfo:
        return self._update("GET")

    def change(self, **changes: Unpack[SessionChanges]) -> SessionInfo:
        return self._update("PATCH", body=dict(changes))

    def suspend(self, *, force: bool = False) -> SessionInfo:
        """A failed snapshot raises Conflict. `force` ends the processes in its way or, failing that, all."""
        self._update("POST", "/suspend", body={"force": force, "wait_seconds": 300})
        return self._settle()

    def resume(self) -> SessionInfo:
        self._update("POST", "/resume")
        return self._settle()

    def recover(self) -> SessionInfo:
        """Go back to `stored_at`. If its lost node returns, the newer data becomes a checkpoint."""
        return self._update("POST", "/recover")

    def delete(self) -> SessionInfo:
        return self._update("DELETE")

    def checkpoint(self, name: str = "", *, memory: bool = True) -> Checkpoint:
        """Save its memory and files. If memory cannot be saved this raises Conflict, unless it is off."""
        reply = self._call("POST", "/checkpoints", body={"name": name, "memory": memory})
        return Checkpoint.from_json(reply)

    def checkpoints(self) -> list[Checkpoint]:
        """Newest first."""
        return list(map(Checkpoint.from_json, self._api.items(f"/sessions/{self.id}/checkpoints")))

    def find_checkpoint(self, reference: str) -> Checkpoint:
        """By its id, its name, or the start of its id."""
        return choose(self.checkpoints(), reference)

    def _checkpoint_id(self, checkpoint: Checkpoint | str) -> str:
        return (self.find_checkpoint(checkpoint) if isinstance(checkpoint, str) else checkpoint).id

    def rollback(self, checkpoint: Checkpoint | str, *, memory: bool = True) -> SessionInfo:
        """Go back to one of its checkpoints. `memory` is for the checkpoint that first saves the present."""
        body = {"checkpoint": self._checkpoint_id(checkpoint), "memory": memory}
        self._update("POST", "/rollback", body=body)
        return self._settle()

    def fork(
        self,
        count: int = 1,
        *,
        checkpoint: Checkpoint | str | None = None,
        memory: bool = True,
        labels: dict[str, str] | None = None,
        credentials: list[str] | None = None,
    ) -> "list[Session]":
        """Copies of it, or of one of its checkpoints. Those that do not fit the quota are still queued."""
        body: Json = {"count": count, "memory": memory, "labels": labels, "credentials": credentials}
        if checkpoint is not None:
            body["checkpoint"] = self._checkpoint_id(checkpoint)
        reply = self._call("POST", "/forks", body=body | {"wait_seconds": 0})
        copies = [Session(self._api, SessionInfo.from_json(each)) for each in reply["items"]]
        for copy in copies:
            while copy.info.state in ("starting", "resuming"):
                copy._update("GET", query={"wait_seconds": POLL_SECONDS})
        return copies

    def _start(self, command: str | Sequence[str], wait_seconds: float, options: CommandOptions) -> Command:
        program = {"command": command} if isinstance(command, str) else {"argv": list(command)}
        reply = self._call("POST", "/commands", body={**program, **options, "wait_seconds": wait_seconds})
        return Command(self._api, self.id, CommandInfo.from_json(reply))

    def start(self, command: str | Sequence[str], **options: Unpack[CommandOptions]) -> Command:
        """A string is run by bash, and a list as it is."""
        return self._start(command, 0, options)

    def run(self, command: str | Sequence[str], **options: Unpack[CommandOptions]) -> CommandInfo:
        """Start it and wait for its end. An exit code other than 0 is no error."""
        return (self._start(command, POLL_SECONDS, options)).wait()

    def command(self, command_id: str) -> Command:
        return Command(
            self._api, self.id, CommandInfo.from_json(self._call("GET", f"/commands/{command_id}"))
        )

    def _start_code(self, code: str, wait_seconds: float, options: CodeOptions) -> Execution:
        reply = self._call(
            "POST", "/executions", body={"code": code, **options, "wait_seconds": wait_seconds}
        )
        return Execution(self._api, self.id, ExecutionInfo.from_json(reply))

    def start_code(self, code: str, **options: Unpack[CodeOptions]) -> Execution:
        """Python, in a Jupyter kernel that keeps its variables from one call to the next."""
        return self._start_code(code, 0, options)

    def run_code(self, code: str, **options: Unpack[CodeOptions]) -> ExecutionInfo:
        """Start it and wait for its end. An exception in the code is not raised, but returned as `error`."""
        return (self._start_code(code, POLL_SECONDS, options)).wait()

    def execution(self, execution_id: str) -> Execution:
        reply = self._call("GET", f"/executions/{execution_id}")
        return Execution(self._api, self.id, ExecutionInfo.from_json(reply))

    def delete_kernel(self, name: str = "default") -> None:
        """Its variables are lost, and the next code starts a new one."""
        self._call("DELETE", f"/kernels/{_segment(name)}", repeatable=False)

    def ports(self) -> list[Port]:
        """Those that listen. It does not resume the session, which has none while it is suspended."""
        return [Port.from_json(each) for each in (self._call("GET", "/ports"))["items"]]

    def preview(
        self, port: int, *, access: Literal["members", "link"] = "members", expires_at: datetime | None = None
    ) -> Preview:
        """An address for the web app on a port. One for members that never expires is made only once."""
        if access == "members" and not expires_at:
            for each in reversed(self.previews()):
                if (each.port, each.access, each.expires_at) == (port, access, None) and each.url:
                    return each
        body = {"port": port, "access": access, "expires_at": expires_at}
        made = Preview.from_json(self._call("POST", "/previews", body=body))
        if made.url:
            return made
        # The first reply was lost, and with it the link's secret.
        self.revoke_preview(made)
        return Preview.from_json(self._call("POST", "/previews", body=body, repeatable=False))

    def previews(self) -> list[Preview]:
        """Newest first."""
        return list(map(Preview.from_json, self._api.items(f"/sessions/{self.id}/previews")))

    def revoke_preview(self, preview: Preview | str) -> None:
        preview_id = preview if isinstance(preview, str) else preview.id
        self._call("DELETE", f"/previews/{_segment(preview_id)}", repeatable=False)

    def write(self, path: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        self._call("PUT", "/files", query={"path": path}, content=lambda: data)

    def read(self, path: str) -> bytes:
        """The exact bytes, or ReviewRequired."""
        with self._api.stream(
            "GET", f"/sessions/{self.id}/files", query={"path": path}, read=True
        ) as response:
            return response.content

    def read_text(self, path: str) -> str:
        """Safe text, which every tenant allows. Past 256 KiB, its head and tail."""
        return str((self._call("GET", "/files", query={"path": path, "as": "text"}))["text"])

    def upload(self, source: str | Path, path: str, *, progress: Progress | None = None) -> None:
        """One file, streamed. `progress` is told how many bytes have gone."""
        query = {"path": path, "executable": bool(Path(source).stat().st_mode & 0o100)}
        self._call("PUT", "/files", query=query, content=lambda: chunks_of(Path(source), progress))

    def download(self, path: str, target: str | Path, *, progress: Progress | None = None) -> None:
        self._api.save(f"/sessions/{self.id}/files", {"path": path}, Path(target), progress)

    def entry(self, path: str) -> Entry:
        return Entry.from_json(self._call("GET", "/entry", query={"path": path}))

    def entries(self, path: str = "/workspace") -> list[Entry]:
        return [
            Entry.from_json(each) for each in self._api.items(f"/sessions/{self.id}/directory", path=path)
        ]

    def make_directory(self, path: str) -> None:
        self._call("PUT", "/directory", query={"path": path})

    def remove(self, path: str, *, recursive: bool = False) -> None:
        self._call("DELETE", "/files", query={"path": path, "recursive": recursive}, repeatable=False)

    def publish(self, *paths: str, note: str = "") -> Publication:
        """Send /output, or these paths within it, for review."""
        reply = self._call("POST", "/publications", body={"paths": list(paths) or None, "note": note})
        while reply["state"] == "importing":
            reply = self._api.call(
                "GET", f"/publications/{reply['id']}", query={"wait_seconds": POLL_SECONDS}
            )
        if reply["state"] != "done":
            raise errors.Conflict(reply["reason"], reply["reason_detail"])
        return Publication.from_json(reply)
