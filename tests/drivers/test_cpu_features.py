import pytest

from runtimes.base import cpu_features
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.drivers.gvisor import selection
from runtimes.drivers.gvisor.features import Feature
from tests import builds
from tests.stack import Stack, shared_store

HOST = cpu_features.of_host()


def test_the_kernel_s_own_flags_are_no_part_of_what_a_snapshot_needs(monkeypatch):
    cpuinfo = "model name\t: flags\nflags\t\t: sse2 constant_tsc avx ibrs_enhanced\nvmx flags\t: ept\n"
    monkeypatch.setattr(cpu_features, "host_flags", lambda: cpu_features.flags_in(cpuinfo))
    monkeypatch.setenv(cpu_features.SETTING, "sse2, avx pti")
    assert cpu_features.pinned() == ["avx", "sse2"]
    for wrong, message in ("sse2,avx2", "lacks: avx2"), ("pti", "no feature of the CPU"):
        monkeypatch.setenv(cpu_features.SETTING, wrong)
        with pytest.raises(SetupError, match=message):
            cpu_features.pinned()


def test_a_build_that_would_ignore_the_setting_is_refused(monkeypatch):
    if builds.has(Feature.PINS_CPU_FEATURES):
        pytest.skip("This build of gVisor applies it.")
    monkeypatch.setenv(cpu_features.SETTING, ",".join(HOST))
    with pytest.raises(SetupError, match="would ignore STOCKADE_CPU_FEATURES, which needs gVisor 20250820"):
        selection.BuildSelector(Layout(shared_store(), shared_store()), print).choose(fetch=False)


@pytest.mark.soak
def test_programs_find_only_the_pinned_features_before_and_after_a_wake():
    if not (builds.has(Feature.PINS_CPU_FEATURES) and {"avx2", "cpuid_fault"} <= cpu_features.host_flags()):
        pytest.skip("It needs a later gVisor, and a CPU with AVX2 and CPUID faulting.")
    pinned = [name for name in HOST if name != "avx2" and not name.startswith(("avx512", "amx"))]
    with Stack(CPU_FEATURES=",".join(pinned)) as stack:
        session = stack.member(stack.tenant()).session()
        session.sh("x=42", shell="main")
        for _ in range(2):
            seen = cpu_features.flags_in(session.sh("cat /proc/cpuinfo"))
            assert {"avx", "xsave"} <= seen <= set(pinned)
            # The loader asks the CPU itself.
            levels = session.sh("/lib64/ld-linux-x86-64.so.2 --help")
            assert "x86-64-v2 (supported" in levels
            assert "x86-64-v3 (supported" not in levels
            assert session.suspend()["kept"] == "snapshot"
        assert session.sh("echo $x", shell="main") == "42"
