"""What this host can run and enforce. Nothing here needs root, or changes it but to load a module."""

import errno
import os
import platform
import re
import shutil
import sys
from pathlib import Path

from runtimes import drivers
from runtimes.base import disk_space, packages, syscalls
from runtimes.base.errors import Unsupported
from runtimes.base.findings import Finding, is_unreadable, not_checked
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError, find_tool, run_tool
from runtimes.drivers import cgroups
from runtimes.images import unprivileged_build
from runtimes.images.apt_sources import host_sources
from runtimes.images.image_store import DEFAULT_NAME, ImageStore

ARCHITECTURES = ("x86_64", "aarch64")
OLDEST_KERNEL = (5, 6)
LOOP_CONTROL = Path("/dev/loop-control")
FILESYSTEMS = Path("/proc/filesystems")
CAP_SYS_ADMIN = 21
REBUILD_ADVICE = "The next start tries to build the new one, as does `stockade image build default`."
COMFORTABLE_FREE_BYTES = 5 * 2**30


def examine(layout: Layout) -> list[Finding]:
    findings = [*isolation(), *_python()]
    if drivers.need_root():
        if platform.system() != "Linux":
            return findings
        findings.append(_packages())
    for name in drivers.enabled():
        findings += drivers.host_of(name).examine(layout)
        findings.append(_copies(drivers.DRIVERS[name]))
    return [*findings, _image(layout), _disk_space(layout)]


def isolation() -> list[Finding]:
    """The conditions that Stockade cannot bring about by itself."""
    if not drivers.need_root():
        return []
    if platform.system() != "Linux":
        detail = f"The node needs Linux, and this is {platform.system()}."
        return [Finding("system", "fail", detail, "Run Stockade in a Linux virtual machine.")]
    return [_system(), _privilege(), _loop_devices(), _filesystems(), _cgroups()]


def _system() -> Finding:
    description = f"Linux {platform.release()} on {platform.machine()}"
    if platform.machine() not in ARCHITECTURES:
        return Finding(
            "system", "fail", f"The node does not run under {description}.", "Use x86-64 or ARM64."
        )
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


def _filesystems() -> Finding:
    uses = {"xfs": "the pool of volumes"}
    for name in drivers.enabled():
        uses |= drivers.DRIVERS[name].filesystems
    missing = [kind for kind in uses if not _has_filesystem(kind)]
    if not missing:
        return Finding("filesystems", "ok", " and ".join(uses))
    lacks = " or ".join(f"{kind} (for {uses[kind]})" for kind in missing)
    fix = (
        f"Run `modprobe -a {' '.join(missing)}` as root on the host. If that fails, reboot if the kernel "
        "has been upgraded, or install this kernel's modules, or boot the distribution's standard kernel."
    )
    if os.geteuid() == 0:
        return Finding("filesystems", "fail", f"The kernel cannot mount {lacks}.", fix)
    # Only root can try, and a container does not see its host's modules.
    return Finding("filesystems", "warn", f"No kernel module was found for {lacks}.", fix)


def _has_filesystem(kind: str) -> bool:
    if kind in FILESYSTEMS.read_text().split():
        return True
    try:
        if os.geteuid() == 0:
            syscalls.load_filesystem(kind)
        else:
            run_tool(["modprobe", "--dry-run", f"fs-{kind}"], purpose=f"find the module for {kind}")
    except SetupError:
        return False
    except OSError as error:
        # A root that may not mount has a finding of its own.
        return error.errno != errno.ENODEV
    return True


def _cgroups() -> Finding:
    try:
        hierarchy = cgroups.detect()
    except Unsupported as error:
        return Finding("cgroups", "fail", str(error))
    kind = "v2, delegated by systemd" if hierarchy.under_systemd else f"v{hierarchy.version}"
    return Finding("cgroups", "ok", f"{kind}: enforces CPU, memory and process limits, and freezes")


def _copies(driver: drivers.Driver) -> Finding:
    subject = f"{driver.title} copies"
    if not driver.shares_blocks:
        detail = "Checkpoints, rollbacks and forks are plain copies of all files, without memory."
        return Finding(subject, "warn", detail, "For shared blocks and memory, use gVisor or a microVM.")
    if _loop_devices().status == "ok" and _has_filesystem("xfs"):
        return Finding(subject, "ok", "share blocks in the pool, whatever the host's own filesystem")
    detail = "This host cannot mount the pool, which holds these volumes and shares their blocks."
    return Finding(subject, "warn", detail, "Fix the above, or use Docker, which makes plain copies.")


def _python() -> list[Finding]:
    if sys.version_info.releaselevel == "final":
        return []
    detail = f"Python {platform.python_version()} is a pre-release, and may lack security fixes."
    fix = "Before you serve tenants, install a released Python, remove .venv, and start again."
    return [Finding("Python", "warn", detail, fix)]


def _packages() -> Finding:
    missing = ", ".join(packages.missing_packages(packages.FOR_SESSIONS))
    if not missing:
        return Finding("packages", "ok", "installed")
    if find_tool("apt-get"):
        return Finding("packages", "pending", f"The first start installs {missing}.")
    return Finding("packages", "fail", f"Missing: {missing}.", "Install them with your package manager.")


def _image(layout: Layout) -> Finding:
    if is_unreadable(layout.images / "images"):
        return not_checked("default image", layout)
    try:
        if image := ImageStore(layout.images).current_default():
            return Finding("default image", "ok", f"{image.digest[:19]}, {image.size_bytes // 2**20} MiB")
        if ImageStore(layout.images).named(DEFAULT_NAME):
            return Finding("default image", "warn", "It is from an earlier release.", REBUILD_ADVICE)
        if os.geteuid() != 0 and not drivers.need_root() and (why := unprivileged_build.why_unavailable()):
            return Finding("default image", "fail", why, unprivileged_build.IMPORT_ADVICE)
        return Finding(
            "default image", "pending", f"The first start builds it from {host_sources()[0].suite}."
        )
    except SetupError as error:
        return Finding("default image", "fail", str(error))


def _disk_space(layout: Layout) -> Finding:
    existing = next(folder for folder in (layout.data, *layout.data.parents) if os.path.exists(folder))
    total, _, free = shutil.disk_usage(existing)
    detail = f"{free / 2**30:.1f} GiB free for {layout.data}"
    advice = "Free some, or point STOCKADE_DATA at a larger disk."
    if free < disk_space.DATABASE_RESERVE_BYTES:
        return Finding("disk space", "fail", f"The disk is full, and writes fail: {detail}", advice)
    if free < max(COMFORTABLE_FREE_BYTES, total // (disk_space.STORED_PER_FREE_BYTE + 1)):
        return Finding("disk space", "warn", f"{detail}, so writes may soon be refused", advice)
    return Finding("disk space", "ok", detail)
