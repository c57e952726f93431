"""The peers that Stockade is compared with. Each server listens only on loopback, and requires a secret."""

import asyncio
import importlib.util
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

from benchmarks.installation import free_port, wait_until
from benchmarks.sampling import PeerUnavailable
from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.tools import find_tool
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.engine import Engine
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.storage.volumes import USER_ID

HARDENED = (
    *("--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *(
        "--user=1000:1000",
        "--pids-limit=512",
        "--memory=1g",
        "--memory-swap=1g",
        "--cpus=1",
        "--tmpfs=/tmp:exec",
    ),
)
_TERMINADO = """
import asyncio, os, sys, terminado, tornado.web
async def main():
    manager = terminado.UniqueTermManager(shell_command=["bash", "-c", sys.argv[2]])
    routes = [("/" + os.environ["SECRET"], terminado.TermSocket, {"term_manager": manager})]
    tornado.web.Application(routes).listen(int(sys.argv[1]), "127.0.0.1")
    await asyncio.Event().wait()
asyncio.run(main())
"""
_SWEREX = """
import os, sys, swerex.server
sys.argv += ["--host", "127.0.0.1", "--auth-token", os.environ["SECRET"]]
swerex.server.main()
"""


def _serve(cleanup: ExitStack, package: str, port: int, script: str, *arguments: str) -> str:
    if importlib.util.find_spec(package) is None:
        raise PeerUnavailable(
            f"{package} is not installed. Run `pip install --no-deps -r requirements/bench.txt`."
        )
    secret, devnull = secrets.token_hex(16), subprocess.DEVNULL
    env = {
        "SECRET": secret,
        "PATH": "/usr/bin:/bin",
        "HOME": "/nonexistent",
        "PYTHONPATH": ":".join(sys.path),
    }
    process = subprocess.Popen(
        [sys.executable, "-c", script, *arguments], env=env, stdin=devnull, stdout=devnull, stderr=devnull
    )
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)

    def listens() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return process.poll() is not None

    wait_until(listens)
    if process.poll() is not None:
        raise PeerUnavailable(f"{package}'s server exited with {process.returncode}.")
    return secret


def terminado(cleanup: ExitStack, command: str) -> ClientConnection:
    secret = _serve(cleanup, "terminado", port := free_port(), _TERMINADO, str(port), command)
    origin: Any = f"http://127.0.0.1:{port}"
    return cleanup.enter_context(
        connect(f"ws://127.0.0.1:{port}/{secret}", origin=origin, proxy=None, compression=None)
    )


def swerex(cleanup: ExitStack) -> Callable[[], object]:
    """Runs `true` in its persistent shell."""
    secret = _serve(cleanup, "swerex", port := free_port(), _SWEREX, "--port", str(port))
    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.remote import RemoteRuntime

    run = cleanup.enter_context(asyncio.Runner()).run
    runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=secret)
    run(runtime.create_session(CreateBashSessionRequest()))
    return lambda: run(runtime.run_in_session(BashAction(command="true", check="raise")))


class Docker:
    """Runs containers with the same root filesystem as a session."""

    def __init__(self, layout: Layout) -> None:
        if (program := find_tool("docker")) is None:
            raise PeerUnavailable("The `docker` command is not installed.")
        try:
            self._engine = Engine(address := Address.from_environment())
            if not address.socket_path:
                raise PeerUnavailable("The Docker engine must be on this machine.")
            self._store = layout.images
            with self._engine.translating_errors():
                described = self._engine.describe()
                self.version, self._runtimes = described["ServerVersion"], described["Runtimes"]
                self._image = self._imported(DEFAULT_NAME)
        except RuntimeFailure as failure:
            raise PeerUnavailable(f"{failure} Set STOCKADE_DOCKER_HOST.") from None
        self._url, self._command = address.url, [str(program), "--host", address.url]

    def _imported(self, name: str) -> str:
        image = ImageStore(self._store).named(name)
        assert image
        return ImageCache(self._engine, self._store, "bench").image(image)

    def run(self, *argv: str, options: tuple[str, ...] = (), image: str = "", runtime: str = "runc") -> str:
        command = ["run", "--rm", f"--runtime={runtime}", *HARDENED, *options, image or self._image, *argv]
        return subprocess.run([*self._command, *command], capture_output=True, text=True, check=True).stdout

    def executor(self, cleanup: ExitStack, *options: str, **choices: str) -> Callable[..., None]:
        """Runs a program in a container that is already up, through the SDK."""
        import docker

        started = self.run("sleep", "86400", options=("--detach", *options), **choices)
        container = docker.DockerClient(self._url, version="auto", timeout=400).containers.get(
            started.strip()
        )
        cleanup.callback(container.remove, force=True)

        def execute(*argv: str) -> None:
            if (done := container.exec_run(list(argv))).exit_code:
                raise RuntimeError(f"It failed in the container: {done.output!r}")

        return execute

    def shell(self, cleanup: ExitStack, image: str, runtime: str, workspace: Path) -> Callable[[str], None]:
        """Runs commands in a container that has a new folder of the host as its /workspace."""
        if runtime not in self._runtimes:
            raise PeerUnavailable(f"The Docker engine has no runtime called {runtime}.")
        workspace.mkdir()
        os.chown(workspace, USER_ID, USER_ID)
        options = (f"--volume={workspace}:/workspace", "--workdir=/workspace", "--env=HOME=/tmp")
        return partial(
            self.executor(cleanup, *options, image=self._imported(image), runtime=runtime), "bash", "-c"
        )
