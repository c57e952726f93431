"""What a sandbox is made from, and what a runtime can give it."""

from dataclasses import dataclass, field

# Those that a runtime may fail to enforce.
LIMIT_NAMES = frozenset({"cpus", "memory_mb", "disk_mb", "processes", "output_mb"})

# What a driver needs in order to restore a snapshot. It has at least the digests `build` and `image`.
Origin = dict[str, str]
# In the origin of a sandbox whose root filesystem is on its volume. Before version 2, it was in memory.
LASTING_ROOT: Origin = {"root": "volume"}
# A runtime class's choices among those in `runtimes.drivers.DRIVERS`. One that is left out has its default.
Options = dict[str, str]


@dataclass(frozen=True)
class Limits:
    cpus: float
    memory_mb: int
    disk_mb: int
    processes: int
    output_mb: int
    # Stored limits from before there were GPUs have none.
    gpus: int = 0


@dataclass(frozen=True)
class Spec:
    image: str
    image_digest: str
    limits: Limits
    env: dict[str, str]
    allow_root: bool
    driver: str = "gvisor"
    options: Options = field(default_factory=dict)
    overhead_mb: int = 192
    # Without it, a suspension stops the sandbox and keeps its files.
    keeps_memory: bool = True


@dataclass(frozen=True)
class Capabilities:
    keeps_memory: bool
    enforces: frozenset[str]
    # The runtime's own memory for each sandbox.
    overhead_mb: int = 0
    allows_root: bool = True
    # What stands between the guest and the host, in a few words.
    boundary: str = ""
    # False for a set-up that is only good for tests.
    isolates: bool = True


@dataclass(frozen=True)
class BuildInfo:
    digest: str
    version: str
    # Why the operator should replace it, and how.
    warning: str = ""


def has_lasting_root(origin: Origin) -> bool:
    return LASTING_ROOT.items() <= origin.items()


def host_memory_mb(memory_mb: int, overhead_mb: int) -> int:
    """The host's limit for a sandbox. The eighth is time for the agent to kill a hog before the host does."""
    return memory_mb + memory_mb // 8 + overhead_mb
