"""What this host can run and enforce. Nothing here changes it, or needs root."""

import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runtimes.contract import Unsupported
from runtimes.drivers.gvisor import cgroups
from runtimes.host import packages
from runtimes.layout import Layout
from runtimes.storage import builds
from runtimes.storage.apt_sources import Distribution, host_sources
from runtimes.storage.images import ImageStore
from runtimes.storage.tools import SetupError, find_tool

ARCHITECTURES = ("x86_64", "aarch64")
OLDEST_KERNEL = (4, 15)
LOOP_CONTROL = Path("/dev/loop-control")
CAP_SYS_ADMIN = 21
COMFORTABLE_FREE_BYTES = 5 * 2**30


@dataclass(frozen=True)
class Finding:
    """`pending` is a gap that the first start closes by itself. With a `fail`, no session can run."""

    subject: str
    status: Literal["ok", "pending", "warn", "fail"]
    detail: str
    fix: str = ""


def examine(layout: Layout) -> list[Finding]:
    findings = isolation()
    if platform.system() != "Linux":
        return findings
    return [*findings, _packages(), _runsc(layout), _image(layout), _disk_space(layout)]


def isolation() -> list[Finding]:
    """The conditions that Stockade cannot bring about by itself."""
    if platform.system() != "Linux":
        detail = f"gVisor needs Linux, and this is {platform.system()}."
        return [Finding("system", "fail", detail, "Run Stockade in a Linux virtual machine.")]
    return [_system(), _privilege(), _loop_devices(), _cgroups()]


def _system() -> Finding:
    description = f"Linux {platform.release()} on {platform.machine()}"
    if platform.machine() not in ARCHITECTURES:
        return Finding("system", "fail", f"gVisor does not run under {description}.", "Use x86-64 or ARM64.")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < OLDEST_KERNEL:
        oldest = ".".join(map(str, OLDEST_KERNEL))
        return Finding("system", "fail", f"{description} is too old.", f"Boot Linux {oldest} or later.")
    return Finding("system", "ok", description)


def _privilege() -> Finding:
    if os.geteuid() != 0:
        if find_tool("sudo"):
            return Finding("privilege", "ok", "The node needs root; `stockade up` will ask sudo for it.")
        detail = "The node needs root to mount volumes and create cgroups, and there is no sudo."
        return Finding("privilege", "fail", detail, "Install sudo, or run Stockade as root.")
    capabilities = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    in_user_namespace = Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]
    if in_user_namespace or not capabilities or not int(capabilities[1], 16) >> CAP_SYS_ADMIN & 1:
        detail = "This root may not mount filesystems, as is usual inside a container."
        return Finding(
            "privilege", "fail", detail, "Use a host, a virtual machine or a privileged container."
        )
    return Finding("privilege", "ok", "root")


def _loop_devices() -> Finding:
    fix = "Run `modprobe loop` as root. In a container, pass in /dev/loop-control and /dev/loop*."
    try:
        LOOP_CONTROL.stat()
        if os.geteuid() == 0:
            os.close(os.open(LOOP_CONTROL, os.O_RDONLY))
    except OSError as error:
        detail = f"Volumes need loop devices, and {LOOP_CONTROL} cannot be opened: {error.strerror}."
        return Finding("disk limits", "fail", detail, fix)
    return Finding("disk limits", "ok", "enforced with loop devices")


def _cgroups() -> Finding:
    try:
        version = cgroups.detect().version
    except Unsupported as error:
        return Finding("cgroups", "fail", str(error))
    return Finding("cgroups", "ok", f"v{version}: enforces CPU, memory and process limits, and freezes")


def _packages() -> Finding:
    missing = ", ".join(packages.missing_packages(packages.FOR_SESSIONS))
    if not missing:
        return Finding("packages", "ok", "installed")
    if find_tool("apt-get"):
        return Finding("packages", "pending", f"The first start installs {missing}.")
    return Finding("packages", "fail", f"Missing: {missing}.", "Install them with your package manager.")


def _runsc(layout: Layout) -> Finding:
    try:
        binary = find_tool("runsc")
        if binary and builds.release_of(version := builds.version_of(binary)) >= builds.OLDEST_RELEASE:
            return Finding("gVisor", "ok", f"{version} at {binary}")
        if _closed(layout.images / "builds"):
            return _unseen("gVisor", layout)
        if build := builds.BuildStore(layout.images).newest():
            return Finding("gVisor", "ok", f"{build.version}, kept in {layout.images}")
        distribution = Distribution.of_host()
        suite = builds.sources_with_runsc(host_sources(), distribution)[0].suite
    except SetupError as error:
        return Finding("gVisor", "fail", str(error), builds.HOW_TO_INSTALL)
    if distribution.codename in builds.RELEASES_WITHOUT_RUNSC:
        detail = f"There is no usable runsc on PATH, and {suite} has none that is new enough."
        return Finding("gVisor", "fail", detail, builds.HOW_TO_INSTALL)
    return Finding("gVisor", "pending", f"The first start fetches runsc from {suite}.")


def _image(layout: Layout) -> Finding:
    if _closed(layout.images / "images"):
        return _unseen("default image", layout)
    try:
        if image := ImageStore(layout.images).current_default():
            return Finding("default image", "ok", f"{image.digest[:19]}, {image.size_bytes // 2**20} MiB")
        return Finding(
            "default image", "pending", f"The first start builds it from {host_sources()[0].suite}."
        )
    except SetupError as error:
        return Finding("default image", "fail", str(error))


def _closed(folder: Path) -> bool:
    try:
        os.listdir(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _unseen(subject: str, layout: Layout) -> Finding:
    detail = f"Not checked: only root may look inside {layout.images}."
    return Finding(subject, "warn", detail, "Run this as root, with STOCKADE_IMAGES set to that folder.")


def _disk_space(layout: Layout) -> Finding:
    existing = next(folder for folder in (layout.data, *layout.data.parents) if os.path.exists(folder))
    free = shutil.disk_usage(existing).free
    detail = f"{free / 2**30:.1f} GiB free for {layout.data}"
    if free < COMFORTABLE_FREE_BYTES:
        return Finding("disk space", "warn", detail, "Free some, or point STOCKADE_DATA at a larger disk.")
    return Finding("disk space", "ok", detail)
