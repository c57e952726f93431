"""The settings of the containers. None has a bind, a device, a network or a log."""

from runtimes.base.sizes import MIB
from runtimes.drivers.docker.engine import Json
from runtimes.drivers.docker.engine_info import NATIVE
from runtimes.protocol.specs import Limits, Spec, host_memory_mb
from runtimes.storage.volumes import USER_ID

INSTALLATION, SESSION, STORE, DIGEST = (
    f"stockade.{name}" for name in ("installation", "session", "store", "digest")
)
MAX_OPEN_FILES = 8192
JOB_MEMORY_MB, JOB_PROCESSES = 512, 32


def mount(volume: str, target: str, *, read_only: bool = False, labels: Json | None = None) -> Json:
    # Without NoCopy, the engine would fill an empty volume from the image.
    options = {"NoCopy": True, "Labels": labels or {}}
    return {
        "Type": "volume",
        "Source": volume,
        "Target": target,
        "ReadOnly": read_only,
        "VolumeOptions": options,
    }


def _hardened(image: str, argv: list[str], labels: Json, mounts: list[Json], **host: object) -> Json:
    return {
        "Image": image,
        "Cmd": argv,
        "Labels": labels,
        "User": f"{USER_ID}:{USER_ID}",
        "WorkingDir": "/",
        "HostConfig": {
            "Mounts": mounts,
            "NetworkMode": "none",
            "ReadonlyRootfs": True,
            "Privileged": False,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "none"},
            "RestartPolicy": {"Name": "no"},
            # Explicit, since an engine's defaults may differ.
            "IpcMode": "private",
            "CgroupnsMode": "private",
            "Init": False,
            **host,
        },
    }


def resource_limits(spec: Spec, oci_runtime: str) -> Json:
    limits = spec.limits
    memory_bytes = host_memory_mb(limits.memory_mb, spec.overhead_mb) * MIB
    # One extra for the agent. Under gVisor a process takes up to four of the host's tasks.
    tasks = limits.processes + 1 if oci_runtime in NATIVE else 4 * limits.processes + 256
    # Not NanoCpus, which is refused if it is more than the engine's cores.
    cpu = {"CpuPeriod": 100_000, "CpuQuota": round(limits.cpus * 100_000)}
    return {"Memory": memory_bytes, "MemorySwap": memory_bytes, "PidsLimit": tasks, **cpu}


def _tmpfs(limits: Limits) -> dict[str, str]:
    """Their files count as memory, so together with /dev/shm they leave some for programs."""
    owned = f"nosuid,nodev,uid={USER_ID},gid={USER_ID}"
    return {
        "/tmp": f"{owned},exec,mode=1777,size={min(limits.memory_mb // 2, limits.disk_mb) * MIB}",
        "/var/tmp": f"{owned},exec,mode=1777,size={limits.memory_mb * MIB // 8}",
        "/run/stockade": f"{owned},noexec,mode=755,size={32 * MIB}",
    }


def sandbox(
    spec: Spec, oci_runtime: str, image: str, argv: list[str], labels: Json, mounts: list[Json]
) -> Json:
    ulimits = {"nofile": MAX_OPEN_FILES, "core": 0}
    # The host's kernel counts this one by user, across all containers.
    if oci_runtime not in NATIVE:
        ulimits["nproc"] = spec.limits.processes + 1
    settings = _hardened(
        image,
        argv,
        labels,
        mounts,
        Runtime=oci_runtime,
        Tmpfs=_tmpfs(spec.limits),
        ShmSize=spec.limits.memory_mb * MIB // 4,
        Ulimits=[{"Name": name, "Soft": value, "Hard": value} for name, value in ulimits.items()],
        ExtraHosts=["sandbox:127.0.0.1"],
        # Otherwise the guest would be shown the host's name servers and domains.
        Dns=["127.0.0.1"],
        DnsSearch=["."],
        **resource_limits(spec, oci_runtime),
    )
    # With StdinOnce, the agent's input would end for good when the node restarts.
    return settings | {
        "Hostname": "sandbox",
        "Env": ["PATH=/usr/bin:/bin"],
        "OpenStdin": True,
        "StdinOnce": False,
    }


def holder(image: str, labels: Json, mounts: list[Json]) -> Json:
    """It never runs. The archive API reaches a volume only through a container."""
    return _hardened(image, ["/never-started"], labels, mounts, ReadonlyRootfs=False)


def job(image: str, argv: list[str], labels: Json, mounts: list[Json]) -> Json:
    """It runs Stockade's own code alone, and must read files that the guest has made unreadable."""
    memory = dict.fromkeys(("Memory", "MemorySwap"), JOB_MEMORY_MB * MIB)
    host = {"Runtime": "runc", "CapAdd": ["DAC_OVERRIDE"], "PidsLimit": JOB_PROCESSES, **memory}
    return _hardened(image, argv, labels, mounts, **host) | {"User": "0:0"}
