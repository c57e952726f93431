"""Holds new sandboxes to STOCKADE_CPU_FEATURES, so that any node of a pool can restore their snapshots.

gVisor refuses a restore unless the host has each feature that the sandbox was booted with.
"""

from functools import cache

from runtimes.base import cpu_features
from runtimes.base.cpu_features import SETTING
from runtimes.base.tools import SetupError, run_tool
from runtimes.drivers.gvisor.features import Feature, features_of, first_release_with
from runtimes.images.builds import Build
from runtimes.protocol.specs import Origin

ANNOTATION = "dev.gvisor.internal.cpufeatures"
# What gVisor calls some of them. Linux does not list osxsave, and without it no program uses AVX.
_OTHER_NAMES = {"xsave": "osxsave", "clflushopt": "clfushopt"}


def for_origin() -> Origin:
    return cpu_features.for_origin(cpu_features.pinned() or cpu_features.of_host())


@cache
def _known_to(build: Build) -> list[str]:
    """It does not boot if it is given another name."""
    listing = run_tool([build.binary, "cpu-features"], purpose="list the CPU's features")
    return listing.replace(",", " ").split()


def annotations(build: Build) -> dict[str, str]:
    """Raises SetupError if they would have no effect."""
    if not (pinned := cpu_features.pinned()):
        return {}
    if Feature.PINS_CPU_FEATURES not in features_of(build.version):
        needed = first_release_with(Feature.PINS_CPU_FEATURES)
        raise SetupError(f"It would ignore {SETTING}, which needs gVisor {needed} or later.")
    if pinned != cpu_features.of_host() and "cpuid_fault" not in cpu_features.host_flags():
        raise SetupError(
            f"This CPU has no cpuid_fault, so programs would find the features that {SETTING} leaves out."
        )
    wanted = {*pinned, *(other for name, other in _OTHER_NAMES.items() if name in pinned)}
    return {ANNOTATION: ",".join(name for name in _known_to(build) if name in wanted)}


def check_in_guest() -> str:
    """A shell command that fails if the guest sees a feature that was left out."""
    hidden = sorted(set(cpu_features.of_host()).difference(cpu_features.pinned()))
    return f"! grep -m1 ^flags /proc/cpuinfo | grep -qwE '{'|'.join(hidden)}'" if hidden else "true"
