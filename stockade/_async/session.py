"""A session: its lifecycle, commands, code, files and previews."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote

from stockade import errors
from stockade._async.command import AsyncCommand
from stockade._async.execution import AsyncExecution
from stockade._async.transport import AsyncTransport, Progress, chunks_of
from stockade._references import choose
from stockade._retries import POLL_SECONDS, Wait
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


class AsyncSession:
    """`info` is as last seen. Leaving a `with` block deletes it; otherwise it lasts, and sleeps when idle."""

    def __init__(self, api: AsyncTransport, info: SessionInfo) -> None:
        self._api, self.info, self.id = api, info, info.id

    def __repr__(self) -> str:
        return f"<Session {self.id} {self.info.name!r} {self.info.state}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.delete()

    async def _call(self, method: str, path: str = "", **options: Any) -> Any:
        return await self._api.call(method, f"/sessions/{self.id}{path}", **options)

    async def _update(self, method: str, path: str = "", **options: Any) -> SessionInfo:
        self.info = SessionInfo.from_json(await self._call(method, path, **options))
        return self.info

    async def _settle(self, wait: Wait | None = None) -> SessionInfo:
        while self.info.state in _UNSETTLED and not self.info.node_lost:
            await self._update("GET", query={"wait_seconds": wait.next_poll() if wait else POLL_SECONDS})
        return self.info

    async def refresh(self) -> SessionInfo:
        return await self._update("GET")

    async def change(self, **changes: Unpack[SessionChanges]) -> SessionInfo:
        return await self._update("PATCH", body=dict(changes))

    async def suspend(self, *, force: bool = False) -> SessionInfo:
        """A failed snapshot raises Conflict. `force` ends the processes in its way or, failing that, all."""
        await self._update("POST", "/suspend", body={"force": force, "wait_seconds": 300})
        return await self._settle()

    async def resume(self) -> SessionInfo:
        await self._update("POST", "/resume")
        return await self._settle()

    async def recover(self) -> SessionInfo:
        """Go back to `stored_at`. If its lost node returns, the newer data becomes a checkpoint."""
        return await self._update("POST", "/recover")

    async def delete(self) -> SessionInfo:
        return await self._update("DELETE")

    async def checkpoint(self, name: str = "", *, memory: bool = True) -> Checkpoint:
        """Save its memory and files. If memory cannot be saved this raises Conflict, unless it is off."""
        reply = await self._call("POST", "/checkpoints", body={"name": name, "memory": memory})
        return Checkpoint.from_json(reply)

    async def checkpoints(self) -> list[Checkpoint]:
        """Newest first."""
        return list(map(Checkpoint.from_json, await self._api.items(f"/sessions/{self.id}/checkpoints")))

    async def find_checkpoint(self, reference: str) -> Checkpoint:
        """By its id, its name, or the start of its id."""
        return choose(await self.checkpoints(), reference)

    async def _checkpoint_id(self, checkpoint: Checkpoint | str) -> str:
        return (await self.find_checkpoint(checkpoint) if isinstance(checkpoint, str) else checkpoint).id

    async def rollback(self, checkpoint: Checkpoint | str, *, memory: bool = True) -> SessionInfo:
        """Go back to one of its checkpoints. `memory` is for the checkpoint that first saves the present."""
        body = {"checkpoint": await self._checkpoint_id(checkpoint), "memory": memory}
        await self._update("POST", "/rollback", body=body)
        return await self._settle()

    async def fork(
        self,
        count: int = 1,
        *,
        checkpoint: Checkpoint | str | None = None,
        memory: bool = True,
        labels: dict[str, str] | None = None,
        credentials: list[str] | None = None,
    ) -> "list[AsyncSession]":
        """Copies of it, or of one of its checkpoints. Those that do not fit the quota are still queued."""
        body: Json = {"count": count, "memory": memory, "labels": labels, "credentials": credentials}
        if checkpoint is not None:
            body["checkpoint"] = await self._checkpoint_id(checkpoint)
        reply = await self._call("POST", "/forks", body=body | {"wait_seconds": 0})
        copies = [AsyncSession(self._api, SessionInfo.from_json(each)) for each in reply["items"]]
        for copy in copies:
            while copy.info.state in ("starting", "resuming"):
                await copy._update("GET", query={"wait_seconds": POLL_SECONDS})
        return copies

    async def _start(
        self, command: str | Sequence[str], wait_seconds: float, options: CommandOptions
    ) -> AsyncCommand:
        program = {"command": command} if isinstance(command, str) else {"argv": list(command)}
        reply = await self._call(
            "POST", "/commands", body={**program, **options, "wait_seconds": wait_seconds}
        )
        return AsyncCommand(self._api, self.id, CommandInfo.from_json(reply))

    async def start(self, command: str | Sequence[str], **options: Unpack[CommandOptions]) -> AsyncCommand:
        """A string is run by bash, and a list as it is."""
        return await self._start(command, 0, options)

    async def run(self, command: str | Sequence[str], **options: Unpack[CommandOptions]) -> CommandInfo:
        """Start it and wait for its end. An exit code other than 0 is no error."""
        return await (await self._start(command, POLL_SECONDS, options)).wait()

    async def command(self, command_id: str) -> AsyncCommand:
        return AsyncCommand(
            self._api, self.id, CommandInfo.from_json(await self._call("GET", f"/commands/{command_id}"))
        )

    async def _start_code(self, code: str, wait_seconds: float, options: CodeOptions) -> AsyncExecution:
        reply = await self._call(
            "POST", "/executions", body={"code": code, **options, "wait_seconds": wait_seconds}
        )
        return AsyncExecution(self._api, self.id, ExecutionInfo.from_json(reply))

    async def start_code(self, code: str, **options: Unpack[CodeOptions]) -> AsyncExecution:
        """Python, in a Jupyter kernel that keeps its variables from one call to the next."""
        return await self._start_code(code, 0, options)

    async def run_code(self, code: str, **options: Unpack[CodeOptions]) -> ExecutionInfo:
        """Start it and wait for its end. An exception in the code is not raised, but returned as `error`."""
        return await (await self._start_code(code, POLL_SECONDS, options)).wait()

    async def execution(self, execution_id: str) -> AsyncExecution:
        reply = await self._call("GET", f"/executions/{execution_id}")
        return AsyncExecution(self._api, self.id, ExecutionInfo.from_json(reply))

    async def delete_kernel(self, name: str = "default") -> None:
        """Its variables are lost, and the next code starts a new one."""
        await self._call("DELETE", f"/kernels/{_segment(name)}", repeatable=False)

    async def ports(self) -> list[Port]:
        """Those that listen. It does not resume the session, which has none while it is suspended."""
        return [Port.from_json(each) for each in (await self._call("GET", "/ports"))["items"]]

    async def preview(
        self, port: int, *, access: Literal["members", "link"] = "members", expires_at: datetime | None = None
    ) -> Preview:
        """An address for the web app on a port. One for members that never expires is made only once."""
        if access == "members" and not expires_at:
            for each in reversed(await self.previews()):
                if (each.port, each.access, each.expires_at) == (port, access, None) and each.url:
                    return each
        body = {"port": port, "access": access, "expires_at": expires_at}
        made = Preview.from_json(await self._call("POST", "/previews", body=body))
        if made.url:
            return made
        # The first reply was lost, and with it the link's secret.
        await self.revoke_preview(made)
        return Preview.from_json(await self._call("POST", "/previews", body=body, repeatable=False))

    async def previews(self) -> list[Preview]:
        """Newest first."""
        return list(map(Preview.from_json, await self._api.items(f"/sessions/{self.id}/previews")))

    async def revoke_preview(self, preview: Preview | str) -> None:
        preview_id = preview if isinstance(preview, str) else preview.id
        await self._call("DELETE", f"/previews/{_segment(preview_id)}", repeatable=False)

    async def write(self, path: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        await self._call("PUT", "/files", query={"path": path}, content=lambda: data)

    async def read(self, path: str) -> bytes:
        """The exact bytes, or ReviewRequired."""
        async with self._api.stream(
            "GET", f"/sessions/{self.id}/files", query={"path": path}, read=True
        ) as response:
            return response.content

    async def read_text(self, path: str) -> str:
        """Safe text, which every tenant allows. Past 256 KiB, its head and tail."""
        return str((await self._call("GET", "/files", query={"path": path, "as": "text"}))["text"])

    async def upload(self, source: str | Path, path: str, *, progress: Progress | None = None) -> None:
        """One file, streamed. `progress` is told how many bytes have gone."""
        query = {"path": path, "executable": bool(Path(source).stat().st_mode & 0o100)}
        await self._call("PUT", "/files", query=query, content=lambda: chunks_of(Path(source), progress))

    async def download(self, path: str, target: str | Path, *, progress: Progress | None = None) -> None:
        await self._api.save(f"/sessions/{self.id}/files", {"path": path}, Path(target), progress)

    async def entry(self, path: str) -> Entry:
        return Entry.from_json(await self._call("GET", "/entry", query={"path": path}))

    async def entries(self, path: str = "/workspace") -> list[Entry]:
        return [
            Entry.from_json(each)
            for each in await self._api.items(f"/sessions/{self.id}/directory", path=path)
        ]

    async def make_directory(self, path: str) -> None:
        await self._call("PUT", "/directory", query={"path": path})

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        await self._call("DELETE", "/files", query={"path": path, "recursive": recursive}, repeatable=False)

    async def publish(self, *paths: str, note: str = "") -> Publication:
        """Send /output, or these paths within it, for review."""
        reply = await self._call("POST", "/publications", body={"paths": list(paths) or None, "note": note})
        while reply["state"] == "importing":
            reply = await self._api.call(
                "GET", f"/publications/{reply['id']}", query={"wait_seconds": POLL_SECONDS}
            )
        if reply["state"] != "done":
            raise errors.Conflict(reply["reason"], reply["reason_detail"])
        return Publication.from_json(reply)
