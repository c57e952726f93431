"""QEMU's command line. A snapshot restores only on the same devices, so change them with care."""

import math
import os
import platform
import re
from pathlib import Path

from runtimes.base.errors import Unsupported
from runtimes.drivers.microvm.builds import LOADER
from runtimes.protocol.specs import Limits

KVM = Path("/dev/kvm")
EMULATION = "STOCKADE_MICROVM_EMULATION"
EMULATION_BOUNDARY = "QEMU's software emulation, which is no security boundary"
# The guest kernel's own memory, and QEMU's.
KERNEL_MB, QEMU_MB = 64, 192
ENVIRONMENT = {"QEMU_MODULE_DIR": "/build/lib"}
READ_ONLY_DISKS = ("image", "agent", "input")


def accelerator() -> str:
    """`kvm` or `tcg`, by the setting. It never falls back from one to the other."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unsupported("The microVM needs Linux on x86-64.")
    setting = os.environ.get(EMULATION, "")
    if setting not in ("", "0", "1"):
        raise Unsupported(f"{EMULATION} must be 0 or 1, not {setting!r}.")
    if setting == "1":
        return "tcg"
    if not KVM.is_char_device():
        raise Unsupported(
            f"The microVM needs {KVM}, which this host lacks. Turn on hardware virtualisation, or choose "
            f"another runtime. For tests only, {EMULATION}=1 runs it with no security boundary."
        )
    return "kvm"


def guest_memory_mb(limits: Limits) -> int:
    """The extra eighth gives the agent time to kill the largest process before the guest's kernel does."""
    return limits.memory_mb + limits.memory_mb // 8 + KERNEL_MB


def _kernel_arguments(accelerator: str) -> str:
    arguments = "console=ttyS0 quiet loglevel=1 panic=-1 reboot=t cryptomgr.notests random.trust_cpu=on"
    if accelerator == "kvm":
        return arguments
    # An emulated guest that measures its clock on a busy host hangs.
    megahertz = re.search(r"^cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    kilohertz = int(float(megahertz[1]) * 1000) if megahertz else 2_000_000
    return f"{arguments} tsc_early_khz={kilohertz} tsc=reliable no_timer_check mitigations=off"


def _disk(name: str, options: str) -> list[str]:
    drive = f"id={name},file=/{name},format=raw,if=none,{options}"
    return ["-drive", drive, "-device", f"virtio-blk-device,drive={name},serial={name}"]


def _port(name: str) -> list[str]:
    return [
        "-chardev",
        f"pipe,id={name},path=/{name}",
        "-device",
        f"virtserialport,chardev={name},name={name}",
    ]


def devices(accelerator: str, limits: Limits, *, overlay: bool) -> list[str]:
    """The machine as the guest sees it."""
    engine, model = {"kvm": ("kvm", "host,-vmx,-svm"), "tcg": ("tcg,tb-size=64", "Nehalem-v1,+rdrand")}[
        accelerator
    ]
    # A write that fails stops the machine, so that the filesystem never sees it fail.
    writable = "discard=unmap,werror=stop,rerror=stop"
    return [
        *("-machine", "microvm,rtc=on", "-accel", engine, "-cpu", model, "-nodefaults", "-nic", "none"),
        *("-m", str(guest_memory_mb(limits)), "-smp", str(math.ceil(limits.cpus))),
        *("-chardev", "pipe,id=console,path=/console", "-serial", "chardev:console"),
        *("-device", "virtio-serial-device,max_ports=3", *_port("channel"), *_port("control")),
        # Memory that the guest frees goes back to the host, and stays out of snapshots.
        *("-device", "virtio-balloon-device,free-page-reporting=on"),
        *(part for name in READ_ONLY_DISKS for part in _disk(name, "readonly=on,file.locking=off")),
        *(_disk("overlay", f"{writable},cache=unsafe") if overlay else ()),
        *_disk("volume", writable),
    ]


def command(accelerator: str, limits: Limits, monitor: int, *, restoring: bool, overlay: bool) -> list[str]:
    """Its paths are those in the jail."""
    return [
        *(f"/build/lib/{LOADER}", "--library-path", "/build/lib", "/build/qemu", "-L", "/build/firmware"),
        *("-no-user-config", "-display", "none", "-no-reboot"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-kernel", "/build/vmlinuz", "-initrd", "/initramfs", "-append", _kernel_arguments(accelerator)),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off", "-mon", "monitor,mode=control"),
        *("-chardev", "pipe,id=events,path=/events", "-mon", "events,mode=control"),
        *devices(accelerator, limits, overlay=overlay),
        *(("-incoming", "defer") if restoring else ()),
    ]
