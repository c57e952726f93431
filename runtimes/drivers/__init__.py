"""The drivers, and the options that a runtime class may give each. Importing this loads none of them."""

import importlib
import math
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from types import ModuleType
from typing import Literal

from runtimes.base.tools import SetupError
from runtimes.protocol.specs import Limits, Spec

KUBERNETES_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
NO_GPUS = "none"
# With a domain, so that it cannot be `memory` or another resource that a Pod is already limited by.
_GPU_RESOURCE = re.compile(
    rf"{NO_GPUS}|{KUBERNETES_NAME.pattern}/[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?", re.ASCII
)

# What a sandbox needs before it has a new limit. A restore keeps its processes, and a restart its files.
Resizing = Literal["live", "restore", "restart", "impossible"]


@dataclass(frozen=True)
class Option:
    summary: str
    # The default is first. There is no free text, so an option cannot carry a flag to the runtime.
    choices: tuple[str, ...]
    # It names something in a cluster, so the choices are only examples. A pattern, and it in words.
    names: tuple[re.Pattern[str], str] | None = None
    # The choices that give a session root, whatever its class says.
    giving_root: tuple[str, ...] = ()

    def objection(self, value: str) -> str | None:
        if self.names:
            pattern, advice = self.names
            return None if pattern.fullmatch(value) else advice
        return None if value in self.choices else f"Choose from: {', '.join(self.choices)}."


@dataclass(frozen=True)
class Driver:
    title: str
    needs_root: bool
    # Takes the sandbox's spec, the name of a limit, and its old and new values.
    resizing: Callable[[Spec, str, float, float], Resizing]
    options: dict[str, Option] = field(default_factory=dict)
    # Much of a wake's time goes into making the empty sandbox.
    prewarms_restores: bool = False
    # A sandbox sees the host's folder of inputs, and not a copy that is made as it is created.
    mounts_input: bool = False
    # For a limit on CPUs, the number that a sandbox boots with. Limits with the same number change live.
    cpus_at_boot: Callable[[float], float] = float
    writable_root: bool = False
    # A snapshot is all in its folder, leaves its sandbox able to go on, and restores under any session's id.
    copies_memory: bool = False
    # A copy of a volume takes no room until it is written to.
    shares_blocks: bool = False
    # The node can freeze a sandbox, and so measure it too. Otherwise /output is fenced by a stop.
    can_freeze: bool = True
    # Its sandboxes take the CPUs, memory and disk of the node's own machine.
    uses_host_capacity: bool = True
    # A scheduler may have no machine for a sandbox yet. See `Unschedulable`.
    awaits_placement: bool = False
    survives_broken_channel: bool = False
    survives_host_restart: bool = False
    # A sandbox has more than loopback, and a network policy closes it.
    has_network_interface: bool = False
    # A backup finds volumes in the node's folder, exports them with `backup_of`, or cannot have them.
    volumes: Literal["local", "exported", "remote"] = "local"
    # The folder of the store that keeps its builds, if they are kept there.
    build_folder: str | None = None
    # Those that the kernel must have, each with its use.
    filesystems: dict[str, str] = field(default_factory=dict)

    @property
    def has_local_volumes(self) -> bool:
        return self.volumes == "local"


def _gvisor_cpus(cpus: float) -> int:
    """gVisor counts its CPUs as it starts, at least two, and runs no more threads of a process at once."""
    return max(2, math.ceil(cpus))


def _resizing_gvisor(spec: Spec, name: str, old: float, new: float) -> Resizing:
    if name == "cpus":
        return "restore" if _gvisor_cpus(new) > _gvisor_cpus(old) else "live"
    # The limit on processes is an rlimit, which a snapshot holds.
    return "restart" if name == "processes" else "restore" if name == "disk_mb" else "live"


def _resizing_docker(spec: Spec, name: str, old: float, new: float) -> Resizing:
    if name == "disk_mb" or spec.options.get("oci_runtime", "runc") in ("runc", "crun"):
        return "live"
    return "restore" if spec.keeps_memory and name != "processes" else "restart"


def _resizing_microvm(spec: Spec, name: str, old: float, new: float) -> Resizing:
    """A snapshot holds the machine's processors, memory and disks."""
    return "live" if name == "cpus" and math.ceil(new) == math.ceil(old) else "restart"


def _resizing_kubernetes(spec: Spec, name: str, old: float, new: float) -> Resizing:
    """The node may not change a volume claim, and a Pod has no limit on processes."""
    return "impossible" if name == "disk_mb" else "live" if name == "processes" else "restart"


DRIVERS = {
    "gvisor": Driver(
        "gVisor",
        needs_root=True,
        resizing=_resizing_gvisor,
        prewarms_restores=True,
        mounts_input=True,
        cpus_at_boot=_gvisor_cpus,
        copies_memory=True,
        shares_blocks=True,
        writable_root=True,
        build_folder="builds",
        filesystems={"overlay": "a sandbox's root filesystem"},
        options={
            "platform": Option(
                "How system calls are caught. kvm needs hardware virtualisation, and is best on bare metal.",
                ("systrap", "kvm", "ptrace"),
            ),
            "directfs": Option(
                "Off makes file access slower, and leaves the sandbox fewer of the host's system calls.",
                ("on", "off"),
            ),
        },
    ),
    "docker": Driver(
        "Docker",
        needs_root=False,
        resizing=_resizing_docker,
        volumes="exported",
        options={
            "oci_runtime": Option(
                "The engine must have a runtime of this name.", ("runc", "runsc", "kata", "crun")
            ),
        },
    ),
    "microvm": Driver(
        "microVM",
        needs_root=True,
        copies_memory=True,
        shares_blocks=True,
        resizing=_resizing_microvm,
        writable_root=True,
        build_folder="microvm-builds",
        options={
            "docker": Option(
                "On runs Docker inside each session whose image has it. It needs root to be allowed.",
                ("off", "on"),
                giving_root=("on",),
            ),
        },
    ),
    "kubernetes": Driver(
        "Kubernetes",
        needs_root=False,
        resizing=_resizing_kubernetes,
        can_freeze=False,
        uses_host_capacity=False,
        awaits_placement=True,
        survives_broken_channel=True,
        survives_host_restart=True,
        has_network_interface=True,
        volumes="remote",
        options={
            "runtime_class": Option(
                "The RuntimeClass that its Pods run under. The cluster must have one of this name.",
                (os.environ.get("STOCKADE_KUBERNETES_RUNTIME_CLASS", "").strip() or "gvisor",),
                names=(KUBERNETES_NAME, "Use lower-case letters, digits, - and dots."),
            ),
            "gpu_resource": Option(
                f"The extended resource that `limits.gpus` asks for, such as nvidia.com/gpu, or {NO_GPUS}.",
                (os.environ.get("STOCKADE_KUBERNETES_GPU_RESOURCE", "").strip() or NO_GPUS,),
                names=(
                    _GPU_RESOURCE,
                    f"Use a domain, a slash and a name, such as nvidia.com/gpu, or {NO_GPUS}.",
                ),
            ),
        },
    ),
}


def enabled() -> list[str]:
    """The drivers that this installation runs. The first gives the default runtime class."""
    names = os.environ.get("STOCKADE_RUNTIMES", "").replace(",", " ").split() or ["gvisor"]
    for name in names:
        if name not in DRIVERS:
            raise SetupError(f"STOCKADE_RUNTIMES names {name!r}. Choose from: {', '.join(DRIVERS)}.")
    return list(dict.fromkeys(names))


def need_root() -> bool:
    return any(DRIVERS[name].needs_root for name in enabled())


def use_host_capacity() -> bool:
    return any(DRIVERS[name].uses_host_capacity for name in enabled())


def with_defaults(driver: str, options: dict[str, str]) -> dict[str, str]:
    return {name: option.choices[0] for name, option in DRIVERS[driver].options.items()} | options


def gpu_resource(driver: str, options: dict[str, str]) -> str | None:
    name = with_defaults(driver, options).get("gpu_resource", NO_GPUS)
    return None if name == NO_GPUS else name


def changes_needing(way: Resizing, spec: Spec, limits: Limits) -> list[str]:
    """The names of the limits that a sandbox of `spec` can get only in that way."""

    def way_for(name: str, old: float, new: float) -> Resizing:
        if name == "output_mb":
            return "live"
        # Its processes may hold more than that, and its memory-backed folders keep their sizes.
        if name == "memory_mb" and new < old:
            return "restart"
        return DRIVERS[spec.driver].resizing(spec, name, old, new)

    before = asdict(spec.limits)
    changed = {name: new for name, new in asdict(limits).items() if new != before[name]}
    return [name for name, new in changed.items() if way_for(name, before[name], new) == way]


def fixed_at_boot(spec: Spec) -> Spec:
    """Without what a booted sandbox can still be given, so that no program in it could tell."""
    cpus = DRIVERS[spec.driver].cpus_at_boot(spec.limits.cpus)
    return replace(spec, env={}, limits=replace(spec.limits, cpus=cpus, output_mb=0))


def host_of(driver: str) -> ModuleType:
    """The module with its `examine(layout)`, which gives findings, and `prepare(layout, progress)`."""
    return importlib.import_module(f"{__name__}.{driver}.host")


def backup_of(driver: str) -> ModuleType:
    """For `exported` volumes: the module with `saved_files(layout, session, scratch)`."""
    return importlib.import_module(f"{__name__}.{driver}.backup")
