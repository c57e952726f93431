"""The CPU features of this host, which a snapshot needs of any host that restores it."""

import os
import re
from functools import cache
from pathlib import Path

from runtimes.base.tools import SetupError

SETTING = "STOCKADE_CPU_FEATURES"
# The key of a snapshot's origin that has them, separated by spaces.
ORIGIN_KEY = "cpu_features"

# Linux lists these for its own use, and an update of the kernel can take one away. No guest depends on them.
_KERNEL_FLAGS = re.compile(
    r"""(constant|nonstop)_tsc.* | tsc_(known_freq|reliable) | rep_good | nopl | xtopology | cpuid.*
    | extd_apicid | amd_dcm | aperfmperf | arch_perfmon | art | pebs | bts | rapl | up | eagerfpu | evtstrm
    | invpcid_single | pti | kaiser | retpoline.* | rsb_ctxsw | ibrs.* | ibpb.* | stibp.* | (virt_)?ssbd
    | .*_ppin | vmmcall | epb | cpb | hw_pstate | dtherm | ida | arat | pln | pts | hwp.* | hfi
    | split_lock_detect | user_shstk | cqm_.* | c(at|dp)_l. | mba | tpr_shadow | vnmi | flexpriority
    | ept.* | vpid | npt | nrip_save""",
    re.VERBOSE,
)


def flags_in(cpuinfo: str) -> frozenset[str]:
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", cpuinfo, re.MULTILINE)
    return frozenset(found[1].split() if found else ())


@cache
def host_flags() -> frozenset[str]:
    path = Path("/proc/cpuinfo")
    return flags_in(path.read_text() if path.exists() else "")


def _for_guests(flags: frozenset[str]) -> list[str]:
    return sorted(flag for flag in flags if not _KERNEL_FLAGS.fullmatch(flag))


@cache
def of_host() -> list[str]:
    return _for_guests(host_flags())


def pinned() -> list[str]:
    """The only ones that new sandboxes may see. Empty if they see all."""
    if not (named := frozenset(os.environ.get(SETTING, "").replace(",", " ").split())):
        return []
    if missing := sorted(set(features := _for_guests(named)) - host_flags()):
        raise SetupError(f"{SETTING} names what this host's /proc/cpuinfo lacks: {', '.join(missing)}.")
    if not features:
        raise SetupError(f"{SETTING} names only flags of the kernel's own, and no feature of the CPU.")
    return features


def for_origin(features: list[str]) -> dict[str, str]:
    return {ORIGIN_KEY: " ".join(features)}
