"""What the node asks of a runtime. tests/drivers/test_contract.py holds every driver to it."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runtimes.base.importer import Budget
from runtimes.protocol.specs import BuildInfo, Capabilities, Options, Origin, Spec


@dataclass(frozen=True)
class Inspection:
    alive: bool
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    out_of_memory: bool = False
    # Its volume has met an I/O error, and takes no more writes until it is attached afresh.
    disk_failed: bool = False
    # False where an idle sandbox costs nothing, or freezing it would disturb its programs.
    freezes_when_idle: bool = True
    # After `Unschedulable`: why it still has no machine.
    unplaced: str = ""


class ByteStream(Protocol):
    """The one way to the guest agent. `reader` ends when the sandbox does."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def close(self) -> None:
        """Let go of the stream. The sandbox runs on, and can be connected to again."""


class Runtime(Protocol):
    """A driver. A session has at most one sandbox at a time, and one volume, both named by the session's id.

    The node makes one call at a time for a session, apart from `inspect` and `set_cpu_weight`.
    Any call may raise RuntimeFailure.
    """

    name: str

    async def capabilities(self, options: Options) -> Capabilities:
        """RuntimeFailure says why this host cannot run these options. Asked often, so it must be quick."""

    def builds(self) -> list[BuildInfo]:
        """Each kept build, with the current one first."""

    async def recover(self) -> None:
        """Called once, first: wait for what a killed node left half done."""

    async def sessions(self) -> list[str]:
        """Every session that has a volume or a sandbox."""

    async def stored_bytes(self, session: str) -> int:
        """What its volume and its root overlay take on the host. It is 0, quickly, for another driver's."""

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        """Make a sandbox that has run no guest instruction, and the volume if it is new.

        It sees the folder `inputs`, read-only at /input. It changes only in a spare: see `mounts_input`.
        With an `origin` it is fit to restore that snapshot, or OriginGone is raised.
        It is refused while an earlier sandbox of the session may still be alive.
        """

    async def start(self, session: str) -> None:
        """Boot the agent in a created sandbox."""

    async def restore(self, session: str, folder: Path) -> None:
        """Run a created sandbox from the snapshot in `folder`."""

    async def connect(self, session: str) -> ByteStream: ...

    async def inspect(self, session: str) -> Inspection:
        """Works on a frozen sandbox, and leaves it frozen."""

    async def set_cpu_weight(self, session: str, weight: float) -> None:
        """Its claim on a busy host against other sandboxes, where a new one has 1.

        It leaves a frozen sandbox frozen, and does nothing if there is none.
        """

    async def resize(self, session: str, spec: Spec) -> None:
        """Give a running sandbox these limits. Each change is one that its `Driver.resizing` calls live."""

    async def freeze(self, session: str) -> None:
        """No guest instruction runs until it is thawed."""

    async def thaw(self, session: str) -> None: ...

    async def copy_output(self, session: str, draft: Path, paths: list[str] | None, budget: Budget) -> None:
        """Fill `draft` as `importer.copy_output` does, while nothing can write to /output, or fail.

        A sandbox is confirmed frozen first, and is left so; one that cannot freeze must have been stopped.
        Its files are as hostile as the guest.
        """

    async def flush(self, session: str) -> None:
        """Freeze it, with all that it has written in its volume, so that the volume can be copied."""

    async def snapshot(self, session: str, folder: Path) -> None:
        """Pause, save into `folder` and flush the volume. It stays paused, even if this fails."""

    async def check_snapshot(self, session: str, folder: Path) -> None:
        """Raise if what `snapshot` has just saved could never be restored. The sandbox may have gone on."""

    async def proceed(self, session: str) -> None:
        """Let it run, whether it is frozen, paused or neither."""

    async def stop(self, session: str) -> None:
        """Return once the sandbox is seen to be gone and holds nothing. The volume stays. Safe to repeat."""

    async def destroy(self, session: str) -> None:
        """Stop, and erase the volume. Safe to repeat."""

    async def copy_volume(self, session: str, checkpoint: str) -> None:
        """Make the checkpoint's volume a copy of the session's. The session waits, so it must be quick.

        There is no sandbox, or `snapshot` or `flush` has just paused it. Safe to repeat.
        """

    async def seal_checkpoint(self, checkpoint: str) -> None:
        """Make that copy durable, once its session has gone on. It never changes afterwards."""

    async def replace_volume(self, session: str, checkpoint: str) -> None:
        """Durably give a session a copy of the checkpoint's volume, in one step. Safe to repeat.

        The session has no sandbox, and may be new. Many may copy one checkpoint at once.
        """

    async def erase_checkpoint(self, checkpoint: str) -> None:
        """Safe to repeat. It does nothing, quickly, for another driver's."""

    async def checkpoint_bytes(self, checkpoint: str) -> int:
        """What its volume takes on the host, shared or not. It is 0, quickly, for another driver's."""
