"""The plain runsc baseline: the same image, agent and flags, with no cgroup, disk limit or checksum."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.usage import descendants
from runtimes.base import syscalls
from runtimes.base.durable import sync_tree
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.drivers import fifos, with_defaults
from runtimes.drivers.gvisor import bundle, flags, root
from runtimes.drivers.gvisor.runsc import Runsc
from runtimes.drivers.gvisor.selection import BuildSelector
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer
from runtimes.images.agents import BOOT_ARGV, AgentStore
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.protocol.specs import Limits
from runtimes.storage.volumes import DURABLE_FOLDERS, USER_ID

LIMITS = Limits(cpus=1, memory_mb=1024, disk_mb=10240, processes=512, output_mb=128)


class BareRunsc:
    def __init__(self, layout: Layout, memory_mb: int = LIMITS.memory_mb) -> None:
        self._limits = replace(LIMITS, memory_mb=memory_mb)
        self._layout, self._folder = layout, Path(tempfile.mkdtemp(prefix="bare-", dir=layout.data), "run")
        self._runsc = Runsc(self._folder, uuid.uuid4().hex)
        self._link: Link | None = None

    async def boot(self) -> None:
        store, folder = self._layout.images, self._folder
        image, build, agents = (
            ImageStore(store).named(DEFAULT_NAME),
            await asyncio.to_thread(BuildSelector(self._layout, print).choose, fetch=False),
            AgentStore(store),
        )
        agent = agents.by_digest(agents.ensure_current())
        assert image
        assert agent
        volume = folder.with_name("volume")
        for path in (
            folder / bundle.INPUT,
            folder / "snapshot",
            *(volume / name for name in (bundle.TMP, *DURABLE_FOLDERS)),
        ):
            path.mkdir(parents=True)
            os.chown(path, USER_ID, USER_ID)
        (folder / bundle.AGENT).symlink_to(agent)
        root.mount(image, volume, folder / bundle.ROOT)
        configuration = bundle.for_new_sandbox(BOOT_ARGV, self._limits, keep_replaced_files=False)
        (folder / "config.json").write_text(json.dumps(bundle.with_paths(configuration, folder, cgroup="")))
        self._runsc.use(
            build.binary,
            [
                *await flags.for_options(build.binary, with_defaults("gvisor", {})),
                "--ignore-cgroups",
                "--overlay2=none",
            ],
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
        if not await self._link.handshake(
            {"memory_bytes": self._limits.memory_mb * MIB, "allow_root": True}, 60
        ):
            raise RuntimeError("The bare sandbox did not answer.")

    async def restore_and_echo(self) -> None:
        await self._launch("restore", "--image-path", self._folder / "snapshot")
        if await self._start(["echo", "up"]).read() != b"up\n":
            raise RuntimeError("The bare sandbox printed something else.")

    async def run(self, argv: list[str]) -> None:
        if (await self._start(argv).result())["exit_code"]:
            raise RuntimeError("A command failed in the bare sandbox.")

    def _start(self, argv: list[str]) -> Transfer:
        assert self._link
        self._link.open(
            command := Transfer(), {"type": "command", "argv": argv, "user": "user", "stdin": False}
        )
        return command

    async def checkpoint(self) -> None:
        shutil.rmtree(self._folder / "snapshot")
        (self._folder / "snapshot").mkdir()
        await self._runsc(
            "checkpoint", "--leave-running", "--compression=none", "--image-path", self._folder / "snapshot"
        )

    async def suspend(self) -> None:
        await self._runsc("pause")
        await self.checkpoint()
        await self.stop()
        # As Stockade does. Otherwise the next sample's fsyncs would wait behind this snapshot.
        sync_tree(self._folder / "snapshot")

    async def remove(self) -> None:
        await self.stop()
        syscalls.unmount(self._folder / bundle.ROOT, lazily=True)

    def pids(self) -> set[int]:
        return descendants(self._runsc.pids())

    async def stop(self) -> None:
        if self._link:
            self._link.close()
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.05)
        self._runsc.remove_socket()
        shutil.rmtree(self._folder / "state", ignore_errors=True)
        for path in (*self._folder.glob("*-guest"), *self._folder.glob(f"../volume/{bundle.TMP}/*")):
            path.unlink()
