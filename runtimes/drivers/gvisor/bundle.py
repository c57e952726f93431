"""The OCI configuration of a sandbox."""

from pathlib import Path
from typing import Any

from runtimes.contract import MIB, Limits
from runtimes.storage.agents import GUEST_PATH
from runtimes.storage.volumes import DURABLE_FOLDERS

MAX_OPEN_FILES = 8192
# Within gVisor's own kernel. Without SYS_ADMIN and SYS_RESOURCE, even root is held to the limit on processes.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID")
]


def _bind(source: Path, destination: str, access: str) -> dict[str, Any]:
    return {"type": "bind", "source": str(source), "destination": destination, "options": ["bind", access]}


def _tmpfs(destination: str, mode: str, size_bytes: int) -> dict[str, Any]:
    options = [f"mode={mode}", f"size={size_bytes}"]
    return {"type": "tmpfs", "source": "tmpfs", "destination": destination, "options": options}


def _rlimit(name: str, value: int) -> dict[str, Any]:
    return {"type": name, "soft": value, "hard": value}


def configuration(
    *, rootfs: Path, argv: list[str], agent: Path, volume: Path, inputs: Path, cgroup: str, limits: Limits
) -> dict[str, Any]:
    """A snapshot restores only under the mounts that it was taken with, so change those with care."""
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": str(rootfs)},
        "process": {
            "args": argv,
            "cwd": "/",
            # Fresh pages are dear under gVisor, so the agent keeps the buffers that it frees.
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
            _bind(agent, GUEST_PATH, "ro"),
            _bind(inputs, "/input", "ro"),
            *(_bind(volume / name, destination, "rw") for name, destination in DURABLE_FOLDERS.items()),
        ],
        "linux": {
            "cgroupsPath": cgroup,
            "namespaces": [{"type": name} for name in ("pid", "mount", "ipc", "uts", "network")],
        },
    }
