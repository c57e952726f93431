"""A sandbox of runsc alone: the same image, agent and flags, with no cgroup, disk limit or checksum."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from console.bench.usage import descendants
from runtimes.contract import MIB, Limits
from runtimes.drivers import fifos, with_defaults
from runtimes.drivers.gvisor import bundle, flags
from runtimes.drivers.gvisor.runsc import Runsc
from runtimes.layout import Layout
from runtimes.node.link import Link
from runtimes.node.streams import Transfer
from runtimes.storage.agents import AgentStore, boot_argv
from runtimes.storage.builds import BuildStore
from runtimes.storage.images import DEFAULT_NAME, ImageStore
from runtimes.storage.volumes import DURABLE_FOLDERS, USER_ID

LIMITS = Limits(cpus=1, memory_mb=1024, disk_mb=10240, processes=512, output_mb=128)


class Bare:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._folder = layout, Path(tempfile.mkdtemp(prefix="bare-", dir=layout.data))
        self._runsc = Runsc(self._folder, uuid.uuid4().hex)
        self._link: Link | None = None

    async def boot(self) -> None:
        store, folder = self._layout.images, self._folder
        image, build, agents = (
            ImageStore(store).named(DEFAULT_NAME),
            BuildStore(store).ensure_current(print),
            AgentStore(store),
        )
        agent = agents.by_digest(agents.ensure_current())
        assert image
        assert agent
        for name in ("scratch", "input", "snapshot", *DURABLE_FOLDERS):
            (folder / name).mkdir()
            os.chown(folder / name, USER_ID, USER_ID)
        configuration = bundle.configuration(
            rootfs=image.rootfs,
            argv=boot_argv(agent),
            agent=agent,
            volume=folder,
            inputs=folder / "input",
            cgroup="",
            limits=LIMITS,
        )
        (folder / "config.json").write_text(json.dumps(configuration))
        self._runsc.use(
            build.binary,
            [*await flags.for_options(build.binary, with_defaults("gvisor", {})), "--ignore-cgroups"],
        )
        await self._launch("run")
        shell = {
            "type": "terminal",
            "name": "shell",
            "argv": ["bash", "-l"],
            "user": "user",
            "cols": 80,
            "rows": 24,
        }
        assert self._link
        self._link.open(shown := Transfer(), shell)
        await shown.read()

    async def _launch(self, *arguments: str | Path) -> None:
        with fifos.guest_ends(self._folder) as stdio:
            await self._runsc(*arguments, "--detach", "--bundle", self._folder, stdio=stdio)
        self._link = Link(
            await fifos.connect(self._folder),
            claim=lambda _: Transfer(),
            accept=lambda: None,
            on_notice=print,
            on_broken=lambda _: None,
        )
        if not await self._link.greet({"memory_bytes": LIMITS.memory_mb * MIB, "allow_root": True}, 60):
            raise RuntimeError("The bare sandbox did not answer.")

    async def restore_and_echo(self) -> None:
        await self._launch("restore", "--image-path", self._folder / "snapshot")
        assert self._link
        self._link.open(
            command := Transfer(), {"type": "command", "argv": ["echo", "up"], "user": "user", "stdin": False}
        )
        if await command.read() != b"up\n":
            raise RuntimeError("The bare sandbox printed something else.")

    async def suspend(self) -> None:
        shutil.rmtree(self._folder / "snapshot")
        (self._folder / "snapshot").mkdir()
        await self._runsc("pause")
        await self._runsc(
            "checkpoint", "--leave-running", "--compression=none", "--image-path", self._folder / "snapshot"
        )
        await self.stop()

    def pids(self) -> set[int]:
        found = set()
        for path in self._folder.glob("state/*.state"):
            state = json.loads(path.read_bytes())
            found |= descendants({state["sandbox"]["pid"], state["goferPid"]})
        return found

    async def stop(self) -> None:
        if self._link:
            self._link.close()
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.05)
        self._runsc.remove_socket()
        shutil.rmtree(self._folder / "state", ignore_errors=True)
        for path in (*self._folder.glob("*-guest"), *self._folder.glob("scratch/*")):
            path.unlink()
