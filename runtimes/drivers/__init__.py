"""The drivers, and the options that a runtime class may give each. Importing this loads none of them."""

import importlib
import os
import re
from dataclasses import dataclass, field
from types import ModuleType

from runtimes.base.tools import SetupError

KUBERNETES_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Option:
    summary: str
    # The default is first. There is no free text, so an option cannot carry a flag to the runtime.
    choices: tuple[str, ...]
    # It names something in a cluster, so the choices are only examples.
    is_name: bool = False

    def objection(self, value: str) -> str | None:
        if self.is_name:
            return None if KUBERNETES_NAME.fullmatch(value) else "Use lower-case letters, digits, - and dots."
        return None if value in self.choices else f"Choose from: {', '.join(self.choices)}."


@dataclass(frozen=True)
class Driver:
    title: str
    needs_root: bool
    options: dict[str, Option] = field(default_factory=dict)
    # Whether much of a wake's time goes into making the empty sandbox.
    creates_ahead: bool = False
    writable_root: bool = False
    # A scheduler puts its sandboxes on other machines. They take none of this one's room, cannot be frozen
    # or measured from it, and may live on when the stream to them breaks.
    in_cluster: bool = False


DRIVERS = {
    "gvisor": Driver(
        "gVisor",
        needs_root=True,
        creates_ahead=True,
        writable_root=True,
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
        options={
            "oci_runtime": Option(
                "The engine must have a runtime of this name.", ("runc", "runsc", "kata", "crun")
            ),
        },
    ),
    "microvm": Driver("microVM", needs_root=True, writable_root=True),
    "kubernetes": Driver(
        "Kubernetes",
        needs_root=False,
        in_cluster=True,
        options={
            "runtime_class": Option(
                "The RuntimeClass that its Pods run under. The cluster must have one of this name.",
                (os.environ.get("STOCKADE_KUBERNETES_RUNTIME_CLASS", "").strip() or "gvisor",),
                is_name=True,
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


def all_in_cluster() -> bool:
    return all(DRIVERS[name].in_cluster for name in enabled())


def with_defaults(driver: str, options: dict[str, str]) -> dict[str, str]:
    return {name: option.choices[0] for name, option in DRIVERS[driver].options.items()} | options


def host_of(driver: str) -> ModuleType:
    """The module with its `examine(layout)`, which gives findings, and `prepare(layout, progress)`."""
    return importlib.import_module(f"{__name__}.{driver}.host")
