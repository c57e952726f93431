"""One run of QEMU, and its run folder. All that a later node needs in order to adopt it is there."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from runtimes.base import programs
from runtimes.base.durable import read_json, write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.base.waiting import in_background
from runtimes.drivers import fifos
from runtimes.drivers.cgroups import Cgroup
from runtimes.drivers.microvm import control, disks, jail, monitor, qemu
from runtimes.protocol.specs import Limits
from runtimes.storage import writers

BOOT_SECONDS, WAKE_SECONDS = 180, 30
_PIPES = ("console.in", "console.out", "control.in", "control.out", "events.in", "events.out")


@dataclass(frozen=True)
class Plan:
    accelerator: str
    limits: Limits
    build: str
    # Each of `qemu.READ_ONLY_DISKS`.
    disks: dict[str, str]
    # A machine from a version 1 volume writes its root to a disk of its own, which is in its snapshot.
    overlay: bool = True

    def identity(self) -> dict[str, object]:
        """Memory holds what the guest has read from its disks, so it is of no use with others."""
        return {
            "format": 1,
            "accelerator": self.accelerator,
            **{f"{name} disk": disks.identity(Path(path)) for name, path in self.disks.items()},
        }


class Machine:
    def __init__(self, folder: Path, volume: Path, cgroup: Cgroup) -> None:
        self.home, self.folder, self.cgroup = folder, folder / "run", cgroup
        self.volume, self.overlay = volume, self.folder / "overlay.ext4"
        self.initramfs = self.folder / "initramfs"
        # It exists while the guest is not paused, whether or not it is frozen.
        self.running = self.folder / "running"

    @property
    def plan(self) -> Plan:
        fields = read_json(self.folder / "plan.json")
        return Plan(**fields | {"limits": Limits(**fields["limits"])})

    def lay_out(self, plan: Plan) -> None:
        (self.folder / "jail").mkdir()
        write_json(self.folder / "plan.json", asdict(plan), sync=False)
        for name in _PIPES:
            os.mkfifo(self.folder / name, 0o600)

    def monitor(self) -> AbstractAsyncContextManager[monitor.Monitor]:
        return monitor.connected(self.folder / "monitor")

    def is_awake(self) -> bool:
        with suppress(FileNotFoundError):
            return self.running.exists() and bool(self.cgroup.pids()) and not self.cgroup.is_frozen()
        return False

    async def boot(self) -> None:
        """Boot until the guest waits for its first `wake`."""
        with self._with_console_output():
            self._launch(restoring=False)
            self.running.touch()
            await self._require("nothing", BOOT_SECONDS, "The microVM did not boot.")

    async def load(self, folder: Path) -> None:
        if self.plan.overlay:
            size_mb = read_json(folder / "machine.json")["disk size"]
            await asyncio.to_thread(disks.unpack, folder / "overlay", self.overlay, size_mb)
        with open(folder / "memory", "rb") as memory, self._with_console_output():
            self._launch(restoring=True)
            async with self.monitor() as qmp:
                await qmp.transfer("migrate-incoming", memory)
                self.running.touch()
                await qmp("cont")
            await self._require("nothing", WAKE_SECONDS, "The restored guest did not answer.")

    async def wake(self) -> None:
        """Call only once the guest is listening, or the time that it is sent would be stale."""
        with self._with_console_output():
            await self._require("wake", WAKE_SECONDS, "The microVM did not start the agent.")

    async def save(self, folder: Path) -> None:
        """It stays paused, even if this fails."""
        async with self.monitor() as qmp:
            self.running.unlink(missing_ok=True)
            await qmp("stop")
            with open(folder / "memory", "wb") as memory:
                await qmp.transfer("migrate", memory)
        identity = self.plan.identity()
        if self.plan.overlay:
            await asyncio.to_thread(disks.pack, self.overlay, folder / "overlay")
            identity["disk size"] = self.overlay.stat().st_size // MIB
        write_json(folder / "machine.json", identity, sync=False)

    async def unpause(self) -> None:
        for pid in self.cgroup.pids():
            writers.watch(self.volume, pid)
        async with self.monitor() as qmp:
            status = (await qmp("query-status")).get("status")
            if status not in ("running", "paused", "finish-migrate", "postmigrate"):
                raise RuntimeFailure(f"The sandbox is {status!s:.40}, and cannot go on.")
            if status != "running":
                # A node that was killed may have left its memory being saved.
                if (await qmp("query-migrate")).get("status"):
                    await qmp("migrate_cancel")
                    await qmp.wait_for_migration()
                await qmp("cont")
        self.running.touch()

    async def _require(self, action: str, seconds: float, otherwise: str) -> None:
        if not await control.call(self.folder, action, seconds):
            raise RuntimeFailure(otherwise)

    @contextmanager
    def _with_console_output(self) -> Iterator[None]:
        """Adds the last lines of the console to a failure within the block."""
        # A pipe that drops what nobody reads, since a guest could fill the host's disk through a file.
        console = os.open(self.folder / "console.out", os.O_RDWR | os.O_NONBLOCK)
        try:
            yield
        except RuntimeFailure as failure:
            printed = ""
            with suppress(BlockingIOError):
                printed = os.read(console, 65536).decode(errors="replace")
            printed = re.sub(r"(?s)(\[[ \d.]+\] )?Kernel panic.*", "", printed)
            last = " ".join(printed.strip().splitlines()[-2:])[-300:]
            raise RuntimeFailure(f"{failure} {last}".strip()) from None
        finally:
            os.close(console)

    def _launch(self, *, restoring: bool) -> None:
        with ExitStack() as held:
            channel, ends = held.enter_context(fifos.guest_ends(self.folder)), {}
            for name in _PIPES:
                ends[name] = os.open(self.folder / name, os.O_RDWR | os.O_NONBLOCK)
                held.callback(os.close, ends[name])
            os.write(ends["events.in"], b'{"execute": "qmp_capabilities"}')
            self._spawn(ends["console.out"], (*channel, *ends.values()), restoring)

    def _spawn(self, console: int, pipes: tuple[int, ...], restoring: bool) -> None:
        """It inherits the pipes, so that they are open even before QEMU has come to them."""
        plan = self.plan
        writable = {name: self.folder / name for name in _PIPES}
        writable |= {"channel.in": self.folder / "to-guest", "channel.out": self.folder / "from-guest"}
        own_disks = {"volume": self.volume} | ({"overlay": self.overlay} if plan.overlay else {})
        writable |= own_disks
        largest_snapshot = 2 * qemu.guest_memory_mb(plan.limits) * MIB
        with monitor.listen(self.folder / "monitor") as listener:
            request = {
                "argv": qemu.command(
                    plan.accelerator,
                    plan.limits,
                    listener.fileno(),
                    restoring=restoring,
                    overlay=plan.overlay,
                ),
                "env": qemu.ENVIRONMENT,
                "place": self.folder / "jail",
                "readable": {"build": plan.build, "initramfs": self.initramfs, **plan.disks},
                "writable": writable,
                "devices": ["/dev/null", "/dev/urandom", *([qemu.KVM] if plan.accelerator == "kvm" else [])],
                "file_bytes": max(largest_snapshot, *map(os.path.getsize, own_disks.values())),
            }
            process = subprocess.Popen(
                [sys.executable, "-IS", jail.__file__],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                pass_fds=(listener.fileno(), *pipes),
                env={},
                start_new_session=True,
            )
        in_background(_reap(process))
        writers.watch(self.volume, process.pid)
        assert process.stdin
        with process.stdin:
            self.cgroup.add(process.pid)
            process.stdin.write(json.dumps(request, default=str).encode())

    def disk_has_failed(self) -> bool:
        """QEMU says so only once, so the answer is kept."""
        failed = self.folder / "disk-failed"
        with suppress(OSError):
            pipe = os.open(self.folder / "events.out", os.O_RDONLY | os.O_NONBLOCK)
            try:
                events = os.read(pipe, 65536).splitlines()
            finally:
                os.close(pipe)
            if any(b"BLOCK_IO_ERROR" in event and b'"stop"' in event for event in events):
                # A rename needs no room on a full disk.
                self.running.rename(failed)
        return failed.exists()


async def _reap(process: subprocess.Popen[bytes]) -> None:
    await programs.wait_for_exit(process.pid)
    process.poll()
