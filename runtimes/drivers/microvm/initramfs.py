"""What the guest kernel runs first: it mounts the image and the agent, and hands over to `guest.microvm`."""

import shlex
import stat
from pathlib import Path

from runtimes.drivers.microvm.builds import DOCKER_FOLDER
from runtimes.images.agents import BOOT_ARGV, GUEST_PATH, PYTHON_ARGV
from runtimes.protocol.specs import Limits
from runtimes.storage.volumes import DURABLE_FOLDERS

_INIT = """#!/busybox sh
set -e
/busybox mount -t sysfs sysfs /sys
/busybox mount -t devtmpfs dev /dev
for module in /*.ko; do /busybox insmod $module; done
for disk in /sys/block/vd*; do
    read -r serial <$disk/serial || :
    eval "$serial=/dev/${{disk##*/}}"
done
/busybox mount -t ext4 -o ro $image /new
/busybox mount -t ext4 -o ro $agent /new{agent}
export PATH=/usr/bin:/bin
exec /busybox switch_root /new {command}
"""


def _entry(name: str, mode: int, content: bytes = b"") -> bytes:
    """In cpio's newc format."""
    fields = (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))


def assemble(build: Path, image_digest: str, limits: Limits, *, docker: bool) -> bytes:
    settings = {
        "folders": DURABLE_FOLDERS,
        "processes": limits.processes,
        "memory_mb": limits.memory_mb,
        "image": image_digest,
        "agent": GUEST_PATH,
        "python": PYTHON_ARGV,
        "docker": docker,
    }
    *python, run_agent = BOOT_ARGV
    set_up = f"import sys; sys.path.append({GUEST_PATH!r}); from runtimes.guest import agent, microvm"
    command = shlex.join([*python, f"{set_up}; microvm.main({settings!r}); {run_agent}"])
    folders = ("initramfs", DOCKER_FOLDER) if docker else ("initramfs",)
    files = {path.name: path.read_bytes() for folder in folders for path in (build / folder).iterdir()}
    files["init"] = _INIT.format(agent=GUEST_PATH, command=command).encode()
    entries = [_entry(name, stat.S_IFDIR | 0o755) for name in ("sys", "dev", "new")]
    entries += [_entry(name, stat.S_IFREG | 0o755, content) for name, content in files.items()]
    return b"".join([*entries, _entry("TRAILER!!!", 0)])
