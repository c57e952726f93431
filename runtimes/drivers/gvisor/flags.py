"""Translates a runtime class's options into the flags that a build of runsc supports."""

import re
from collections.abc import Collection
from pathlib import Path

from runtimes.base import programs
from runtimes.base.errors import Unsupported
from runtimes.protocol.specs import Options

KVM = Path("/dev/kvm")

_known: dict[Path, set[str]] = {}


async def for_options(binary: Path, options: Options) -> list[str]:
    if options["platform"] == "kvm" and not KVM.exists():
        raise Unsupported(f"The platform kvm needs {KVM}, which this host lacks. Choose systrap.")
    if binary not in _known:
        # Some releases list them on stderr.
        listing = await programs.run(["sh", "-c", '"$0" flags 2>&1; true', binary], seconds=60)
        _known[binary] = set(re.findall(r"^\s+--?([\w-]+)", listing, re.MULTILINE))
    return choose(_known[binary], options)


def choose(known: Collection[str], options: Options) -> list[str]:
    needed = {
        "network": "none",
        "platform": options["platform"],
        "directfs": "true" if options["directfs"] == "on" else "false",
    }
    for name in (*needed, "overlay2"):
        if name not in known:
            raise Unsupported(f"This build of runsc has no --{name}, so Stockade cannot confine it as asked.")
    # Set explicitly where a build has them, so that a new default cannot open the host to the guest.
    wanted = {"cpu-num-from-quota": "true", "host-uds": "none", "host-fifo": "none", "allow-suid": "false"}
    # With `exclusive`, git misses a write through mmap, and a file's time changes at each snapshot.
    wanted["file-access-mounts"] = "shared"
    # The default leaves a mount in the state folder, which then cannot be removed.
    wanted["gofer-network-namespace"] = "new"
    chosen = needed | {name: value for name, value in wanted.items() if name in known}
    return [f"--{name}={value}" for name, value in chosen.items()]
