"""The OCI configuration of a sandbox.

A restore is refused under a configuration that differs from the snapshot's. So a sandbox's is kept with its
snapshot, with every path relative to its run folder, which moves when a backup is restored.
"""

import os
from pathlib import Path
from typing import Any

from runtimes.base.sizes import MIB
from runtimes.images.agents import GUEST_PATH
from runtimes.protocol.specs import Limits
from runtimes.storage.volumes import DURABLE_FOLDERS

Configuration = dict[str, Any]

ROOT, AGENT, INPUT, VOLUME = "rootfs", "views/agent", "views/input", "../volume"
# On the volume. gVisor keeps the content of /tmp in one file there, and so not in the session's memory.
TMP = "tmp"
MAX_OPEN_FILES = 8192
_TMP_HINT = "dev.gvisor.spec.mount.tmp"
# Within gVisor's own kernel. Without SYS_ADMIN and SYS_RESOURCE, even root is held to the limit on processes.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID")
]


def _bind(source: str, destination: str, *options: str) -> Configuration:
    return {"type": "bind", "source": source, "destination": destination, "options": ["bind", *options]}


def _tmpfs(destination: str, mode: str, size_bytes: int) -> Configuration:
    options = [f"mode={mode}", f"size={size_bytes}"]
    return {"type": "tmpfs", "source": "tmpfs", "destination": destination, "options": options}


def _rlimit(name: str, value: int) -> Configuration:
    return {"type": name, "soft": value, "hard": value}


def of_version_1(argv: list[str], limits: Limits) -> Configuration:
    """The configuration of snapshots from release 0.1.0, which store none. It must never change."""
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": ROOT},
        "process": {
            "args": argv,
            "cwd": "/",
            # Fresh pages are slow under gVisor, so the agent keeps the buffers that it frees.
            "env": [
                "PATH=/usr/bin:/bin",
                f"MALLOC_MMAP_THRESHOLD_={4 * MIB}",
                f"MALLOC_TRIM_THRESHOLD_={8 * MIB}",
            ],
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": True,
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            # Passing the host's limit on tasks kills the sandbox. Passing this one only fails the fork.
            "rlimits": [_rlimit("RLIMIT_NPROC", limits.processes), _rlimit("RLIMIT_NOFILE", MAX_OPEN_FILES)],
        },
        "mounts": [
            {"type": "proc", "source": "proc", "destination": "/proc"},
            _tmpfs("/dev/shm", "1777", limits.memory_mb * MIB // 2),
            _tmpfs("/run/stockade", "755", 32 * MIB),
            _bind(AGENT, GUEST_PATH, "ro"),
            _bind(INPUT, "/input", "ro"),
            *(_bind(f"{VOLUME}/{name}", destination, "rw") for name, destination in DURABLE_FOLDERS.items()),
        ],
        "linux": {"namespaces": [{"type": name} for name in ("pid", "mount", "ipc", "uts", "network")]},
    }


def for_new_sandbox(argv: list[str], limits: Limits, *, keep_replaced_files: bool) -> Configuration:
    configuration = of_version_1(argv, limits)
    # Without HOME, gVisor reads it from an /etc/passwd that the session may have broken.
    configuration["process"]["env"] += ["HOME=/root", *(["KEEP_REPLACED_FILES=1"] * keep_replaced_files)]
    configuration["mounts"][1:1] = [
        _tmpfs("/run", "755", limits.memory_mb * MIB // 4),
        _bind(f"{VOLUME}/{TMP}", "/tmp", "rw"),
    ]
    configuration["annotations"] = {f"{_TMP_HINT}.type": "tmpfs", f"{_TMP_HINT}.share": "container"}
    return configuration


def with_paths(configuration: Configuration, folder: Path, cgroup: str) -> Configuration:
    def absolute(path: str) -> str:
        return os.path.normpath(folder / path)

    mounts = [
        mount | {"source": absolute(mount["source"])} if mount["type"] == "bind" else mount
        for mount in configuration["mounts"]
    ]
    found: Configuration = configuration | {
        "mounts": mounts,
        "linux": configuration["linux"] | {"cgroupsPath": cgroup},
    }
    if "annotations" in configuration:
        found["annotations"] = found["annotations"] | {f"{_TMP_HINT}.source": absolute(f"{VOLUME}/{TMP}")}
    return found
