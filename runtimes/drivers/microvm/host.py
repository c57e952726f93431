"""Set-up and `stockade doctor` checks for the microVM driver."""

from runtimes.base.errors import Unsupported
from runtimes.base.findings import Finding, is_unreadable, not_checked
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError
from runtimes.drivers.contract import Runtime
from runtimes.drivers.microvm import builds, disks, qemu
from runtimes.drivers.microvm.driver import MicrovmRuntime
from runtimes.images.apt_sources import Distribution, host_sources
from runtimes.images.image_store import DEFAULT_NAME, ImageStore


def prepare(layout: Layout, progress: Progress) -> Runtime:
    try:
        qemu.accelerator()
    except Unsupported as error:
        # The driver still serves: it says why its classes are unavailable, and can erase old sessions.
        progress(str(error))
        return MicrovmRuntime(layout)
    builds.BuildStore(layout.images).ensure_current(progress)
    if image := ImageStore(layout.images).named(DEFAULT_NAME):
        disks.of_image(image.rootfs)
    return MicrovmRuntime(layout)


def examine(layout: Layout) -> list[Finding]:
    return [_accelerator(), _build(layout)]


def _accelerator() -> Finding:
    try:
        if qemu.accelerator() == "kvm":
            return Finding("microVM", "ok", f"{qemu.KVM} is there.")
    except Unsupported as error:
        return Finding("microVM", "fail", str(error))
    fix = f"Unset {qemu.EMULATION} before it runs anything that you do not trust."
    return Finding("microVM", "warn", f"It runs on {qemu.EMULATION_BOUNDARY}.", fix)


def _build(layout: Layout) -> Finding:
    if is_unreadable(layout.images / builds.FOLDER):
        return not_checked("QEMU", layout)
    try:
        if build := builds.BuildStore(layout.images).current():
            return Finding("QEMU", "ok", f"{build.version} in {layout.images}")
        if Distribution.of_host().family != "debian":
            detail = f"The guest's kernel is Debian's {builds.KERNEL_PACKAGE}, and this host is not Debian."
            return Finding("QEMU", "fail", detail, f"Copy {builds.FOLDER} from the store of a Debian host.")
        return Finding("QEMU", "pending", f"The first start fetches it from {host_sources()[0].suite}.")
    except SetupError as error:
        return Finding("QEMU", "fail", str(error))
