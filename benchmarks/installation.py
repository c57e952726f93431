"""A temporary installation and its API client. It shares only the image store with the real one."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

from console.common.children import CODE_FOLDER, stockade_command
from runtimes import drivers
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.base.tools import SetupError
from runtimes.images import garbage
from runtimes.storage.pool import Pool

SPARES = 2
TENANT = "bench"
START_SECONDS = 900
_INHERITED = ("STOCKADE_RUNSC", "STOCKADE_RUNTIMES", "STOCKADE_DOCKER", "STOCKADE_MICROVM")
# So that a hundred sessions fit, and none is suspended while it is measured.
_SETTINGS = {
    "CAPACITY_CPUS": 1000,
    "CAPACITY_MEMORY_MB": 10**6,
    "IDLE_SECONDS": 86400,
    "SPARES": SPARES,
    "MAX_PUBLISHED_FILES": 100_000,
    "REQUESTS_PER_MINUTE": 10**6,
}
_QUOTA = {"max_running": 256, "max_sessions": 10_000, "cpus": 1000, "memory_mb": 10**6, "storage_mb": 10**7}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_idle(session: dict[str, Any]) -> bool:
    """Frozen or, on a build of gVisor that is never frozen, idle for long enough to have been frozen."""
    if session["frozen"] or not session["suspends_at"]:
        return bool(session["frozen"])
    left = datetime.fromisoformat(session["suspends_at"]).timestamp() - time.time()
    return bool(session["idle_seconds"] - left > 2 * NodeSettings.freeze_seconds)


def wait_until(condition: Callable[[], Any], seconds: float = 120, pause: float = 0.1) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting after {seconds} s.")
        time.sleep(pause)
    return value


class Refused(RuntimeError):
    def __init__(self, call: str, reply: bytes) -> None:
        super().__init__(f"{call}: {reply[:300]!r}")
        self.code = str(json.loads(reply)["code"])


class Api:
    """One connection that is kept alive. A heavier client would be a large part of what is measured."""

    def __init__(self, port: int, token: str) -> None:
        self.port, self.token = port, token
        self._headers = {"Authorization": f"Bearer {token}"}
        self._connection = HTTPConnection("127.0.0.1", port, timeout=400)
        self._used_at = 0.0

    def __call__(self, method: str, path: str, content: bytes | None = None, /, **body: Any) -> Any:
        return json.loads(self.fetch(method, path, content or json.dumps(body).encode()) or "null")

    def fetch(self, method: str, path: str, content: bytes | None = None) -> bytes:
        # The server may have closed it by now.
        if time.monotonic() - self._used_at > 20:
            self._connection.close()
        try:
            self._connection.request(method, f"/api/v1{path}", content, self._headers)
            response = self._connection.getresponse()
            reply = response.read()
        except BaseException:
            self._connection.close()
            raise
        self._used_at = time.monotonic()
        if response.status >= 300:
            raise Refused(f"{method} {path}", reply)
        return reply

    def another(self) -> "Api":
        """For another thread."""
        return Api(self.port, self.token)

    def session(self, **fields: Any) -> str:
        """Create a session and return its API path."""
        created = self("POST", "/sessions", wait_seconds=300, **fields)
        if created["state"] != "running":
            raise RuntimeError(f"The session is {created['state']}. {created['reason_detail']}")
        return f"/sessions/{created['id']}"

    def run(self, session: str, expected: str = "", **fields: Any) -> str:
        done = self("POST", f"{session}/commands", wait_seconds=300, **fields)
        if done["exit_code"] != 0 or expected not in done["stdout"]:
            raise RuntimeError(f"The command is {done['state']}: {done['stderr']}")
        return str(done["stdout"])

    def viewer(
        self, session: str, command: str | None = None, terminal: str | None = None
    ) -> ClientConnection:
        terminal = terminal or self("POST", f"{session}/terminals", command=command)["id"]
        address = f"ws://127.0.0.1:{self.port}/ws/terminals/{terminal}"
        return connect(address, additional_headers=self._headers, proxy=None, compression=None)

    def delete_all(self) -> None:
        states = ("queued", "starting", "running", "suspending", "suspended", "resuming")
        while found := self("GET", f"/sessions?state={'&state='.join(states)}")["items"]:
            for session in found:
                self("DELETE", f"/sessions/{session['id']}")


class Installation:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.port = layout, free_port()
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("STOCKADE_") or name.startswith(_INHERITED)
        }
        settings = _SETTINGS | {"DATA": layout.data, "IMAGES": layout.images}
        self._env = kept | {f"STOCKADE_{name}": str(value) for name, value in settings.items()}
        self._log = layout.data / "up.log"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self._log.open("wb") as log:
            argv = [*stockade_command("up"), "--keep-running", "--port", str(self.port)]
            self.process = process = subprocess.Popen(
                argv,
                cwd=CODE_FOLDER,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(
            lambda: "Stockade is running" in self._log.read_text() or process.poll() is not None,
            START_SECONDS,
        )
        if process.poll() is not None:
            raise SetupError(f"The benchmark's installation did not start:\n{self._log.read_text()[-2000:]}")
        token = subprocess.check_output(stockade_command("token"), cwd=CODE_FOLDER, env=self._env, text=True)
        self.operator = Api(self.port, token.strip())
        self.member = self.new_member(TENANT, quota=_QUOTA)

    def new_member(self, name: str, **tenant_fields: Any) -> Api:
        """A member of a new tenant of that name."""
        self.operator("POST", "/tenants", slug=name, exports="open", **tenant_fields)
        self.operator("POST", f"/tenants/{name}/members", username=name, role="member")
        return Api(self.port, self.operator("POST", f"/tenants/{name}/tokens", username=name)["token"])

    def pid(self, name: str) -> int:
        return int(re.findall(rf"started {name} \(pid (\d+)\)", self._log.read_text())[-1])

    def wait_for_spares(self) -> None:
        """Booting a spare would take CPU from the next sample, whether ours or a peer's."""
        wait_until(lambda: (now := self.operator("GET", "/capacity"))["spares"] == now["spares_wanted"])

    def remove(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()

        async def destroy_all() -> None:
            for name in drivers.enabled():
                if (self.layout.node / name).exists():
                    runtime = await asyncio.to_thread(drivers.host_of(name).prepare, self.layout, print)
                    await runtime.recover()
                    for session in await runtime.sessions():
                        await runtime.destroy(session)

        asyncio.run(destroy_all())
        if self.layout.node.exists():
            garbage.forget(self.layout.images, self.layout.data)
        Pool(self.layout.node).detach()
        shutil.rmtree(self.layout.data)


@contextmanager
def temporary(parent: Path, store: Path) -> Iterator[Installation]:
    installation = Installation(Layout(Path(tempfile.mkdtemp(prefix="stockade-bench-", dir=parent)), store))
    try:
        installation.start()
        yield installation
    finally:
        installation.remove()
