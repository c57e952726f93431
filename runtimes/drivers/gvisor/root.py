"""A sandbox's root filesystem: the host's overlayfs, with the image below and the session's layer above."""

import os
import re
import shutil
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.errors import RuntimeFailure
from runtimes.guest import root_layer
from runtimes.images.image_store import Image


def mount(image: Image, volume: Path, target: Path) -> None:
    upper, work = root_layer.prepare(str(volume), image.digest)
    folders = {"lowerdir": str(image.rootfs), "upperdir": upper, "workdir": work}
    options = ",".join(name + "=" + re.sub(r"([\\,:])", r"\\\1", path) for name, path in folders.items())
    target.mkdir()
    syscalls.mount(
        "overlay",
        target,
        syscalls.NO_SUID | syscalls.NO_DEVICES,
        "overlay",
        f"{options},{root_layer.OPTIONS}",
    )
    # overlayfs falls back to this without an error.
    if os.statvfs(target).f_flag & os.ST_RDONLY:
        raise RuntimeFailure("The root filesystem could be mounted only read-only.")
    root_layer.clear_mount_points(str(target))


def empty_tmp(folder: Path) -> None:
    """No sandbox sees this folder, so it holds gVisor's own file and nothing else."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
