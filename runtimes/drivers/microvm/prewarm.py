"""Boot snapshots of emulated machines, taken before they have mounted a session's disks.

They save each start some seconds. Not for KVM: every guest would share one layout of kernel memory.
"""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from runtimes.base.durable import sync_path
from runtimes.drivers.microvm import qemu
from runtimes.drivers.microvm.machine import Machine

MAX_KEPT = 8


def path_for(store: Path, machine: Machine) -> Path:
    """The cache path, keyed by everything that the guest has seen while booting."""
    plan = machine.plan
    seen = plan.identity() | {
        "input disk": os.path.getsize(plan.disks["input"]),
        "volume": machine.volume.stat().st_size,
        "build": plan.build,
        "devices": qemu.devices(plan.accelerator, plan.limits, overlay=plan.overlay),
    }
    name = hashlib.sha256(repr(seen).encode() + machine.initramfs.read_bytes()).hexdigest()[:32]
    return store / "microvm-head-starts" / name


def touch(saved: Path) -> bool:
    """Mark a snapshot as recently used. Returns whether it exists."""
    with suppress(FileNotFoundError):
        os.utime(saved)
        return True
    return False


def new_draft(saved: Path) -> Path:
    """An abandoned draft is evicted like any other entry."""
    saved.parent.mkdir(mode=0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=saved.parent))


def keep(draft: Path, saved: Path) -> None:
    for path in (*draft.iterdir(), draft):
        sync_path(path)
    try:
        draft.rename(saved)
    except OSError:
        # Another sandbox was first.
        shutil.rmtree(draft)
    with suppress(FileNotFoundError):
        for old in sorted(saved.parent.iterdir(), key=os.path.getmtime)[:-MAX_KEPT]:
            shutil.rmtree(old)
