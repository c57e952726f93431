"""The system packages that the node runs."""

import os
from collections.abc import Mapping, Sequence

from runtimes.base.tools import Progress, SetupError, find_tool, run_tool

# Each maps a program to the package that holds it.
FOR_SESSIONS = {"mkfs.ext4": "e2fsprogs", "mkfs.xfs": "xfsprogs", "mount": "mount", "losetup": "mount"}
FOR_IMAGES = {"mmdebstrap": "mmdebstrap", "setpriv": "util-linux", "unshare": "util-linux"}
FOR_IMPORTS = {"skopeo": "skopeo"}

# Unattended upgrades often hold the lock during a new machine's first minutes.
APT_GET = ("apt-get", "--quiet", "-o", "DPkg::Lock::Timeout=600")


def missing_packages(programs: Mapping[str, str]) -> list[str]:
    return sorted({package for program, package in programs.items() if find_tool(program) is None})


def install(packages: Sequence[str], progress: Progress) -> None:
    if not packages:
        return
    names = ", ".join(packages)
    if find_tool("apt-get") is None:
        raise SetupError(f"This host lacks {names} and has no apt. Install them with its package manager.")
    if os.geteuid() != 0:
        raise SetupError(f"This host lacks {names}. Run: sudo apt-get install {' '.join(packages)}")
    progress(f"Installing system packages: {names}")
    try:
        run_tool([*APT_GET, "update"], purpose="refresh the package lists")
    except SetupError as error:
        # One broken third-party repository fails the update, yet the distribution's lists are fresh.
        progress(f"{error}\nTrying with the lists that apt has.")
    run_tool([*APT_GET, "install", "--yes", "--no-install-recommends", *packages], purpose=f"install {names}")
