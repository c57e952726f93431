"""What an engine can enforce, from its own description of itself."""

import hashlib

from runtimes.base.errors import Unsupported
from runtimes.drivers.docker.engine import Json
from runtimes.protocol.specs import BuildInfo, Capabilities

OLDEST_API = (1, 41)
# The runtimes that share the host's kernel.
NATIVE = ("runc", "crun")
# A runtime's memory for each sandbox, and its boundary.
_RUNTIMES = {
    "runsc": (192, "gVisor's own kernel, in a container"),
    "kata": (256, "a virtual machine, in a container"),
    **dict.fromkeys(NATIVE, (32, "namespaces and seccomp, on the host's kernel")),
}


def build_of(info: Json) -> BuildInfo:
    """The API does not tell a runtime's own version, so the engine's stands for it."""
    version = f"Docker {info['ServerVersion']}"
    return BuildInfo(f"sha256:{hashlib.sha256(version.encode()).hexdigest()}", version)


def require_confinement(info: Json) -> None:
    security = [option.split(",") for option in info.get("SecurityOptions") or []]
    needs = {
        "Linux containers": info.get("OSType") == "linux",
        "API 1.41 (Docker 20.10) or later": tuple(map(int, info["ApiVersion"].split("."))) >= OLDEST_API,
        "seccomp": any("name=seccomp" in parts and "profile=unconfined" not in parts for parts in security),
        "cgroups": info.get("CgroupDriver") != "none",
        "memory limits": info.get("MemoryLimit"),
        "process limits": info.get("PidsLimit"),
    }
    if lacking := [name for name, met in needs.items() if not met]:
        raise Unsupported(f"The Docker engine cannot confine a sandbox. It lacks: {', '.join(lacking)}.")


def capabilities(info: Json, oci_runtime: str) -> Capabilities:
    require_confinement(info)
    if oci_runtime not in info["Runtimes"]:
        raise Unsupported(
            f"The Docker engine has no runtime named {oci_runtime}. Add it to `runtimes` in daemon.json."
        )
    # With swap unlimited, a sandbox could go past its memory.
    limits = {"cpus": info.get("CpuCfsQuota"), "memory_mb": info.get("SwapLimit")}
    overhead_mb, boundary = _RUNTIMES[oci_runtime]
    return Capabilities(
        # Not runc, whose CRIU would take hostile processes apart as the root of the engine's host.
        keeps_memory=oci_runtime == "runsc" and bool(info.get("ExperimentalBuild")),
        enforces=frozenset({"processes", "output_mb", *(name for name, held in limits.items() if held)}),
        overhead_mb=overhead_mb,
        allows_root=False,
        boundary=boundary,
    )
