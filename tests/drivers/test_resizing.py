"""Each driver gives a sandbox new limits in the way that it declares."""

from dataclasses import replace

import pytest

from runtimes.base.sizes import MIB
from runtimes.drivers import changes_needing
from tests.drivers.test_contract import SPEC, subject  # noqa: F401
from tests.lifecycle.test_resize import ALLOCATE
from tests.marks import soak

WAYS = ("live", "restore", "restart", "impossible")
RUNSC = {"driver": "docker", "options": {"oci_runtime": "runsc"}}


def with_limits(spec, **limits):
    return replace(spec, limits=replace(spec.limits, **limits))


@pytest.mark.parametrize(
    ("fields", "limits", "way"),
    [
        ({}, {"cpus": 2, "memory_mb": 512, "output_mb": 8}, "live"),
        ({}, {"cpus": 2.5, "disk_mb": 128}, "restore"),
        ({}, {"memory_mb": 128, "processes": 128}, "restart"),
        ({"driver": "docker"}, {"cpus": 8, "memory_mb": 512, "disk_mb": 128, "processes": 32}, "live"),
        (RUNSC, {"cpus": 2, "memory_mb": 512}, "restore"),
        (RUNSC | {"keeps_memory": False}, {"cpus": 2, "memory_mb": 512, "processes": 32}, "restart"),
        ({"driver": "microvm"}, {"cpus": 2, "memory_mb": 512, "disk_mb": 128, "processes": 32}, "restart"),
        ({"driver": "kubernetes"}, {"cpus": 2, "memory_mb": 512}, "restart"),
        ({"driver": "kubernetes"}, {"disk_mb": 128}, "impossible"),
    ],
)
def test_what_each_change_needs(fields, limits, way):
    spec = replace(SPEC, **fields)
    found = {each: changes_needing(each, spec, replace(spec.limits, **limits)) for each in WAYS}
    assert found == {each: list(limits) if each == way else [] for each in WAYS}


@pytest.mark.parametrize("subject", ["docker-runc"], indirect=True)
def test_a_running_container_gets_more_memory_and_processes(subject):  # noqa: F811
    def spawn():
        return subject.sh("python3 -c 'import threading as t, time; [t.Timer(1, int).start() for _ in range(90)]' 2>/dev/null; echo $?")  # fmt: skip

    subject.boot()
    assert spawn() == "1"
    subject.resize(with_limits(subject.spec, memory_mb=512, processes=128))
    subject.greet(512 * MIB)
    assert (subject.sh(f"{ALLOCATE}; echo $?"), spawn()) == ("0", "0")


@pytest.mark.parametrize("subject", soak("docker-runsc"), indirect=True)
def test_a_container_is_restored_with_more_memory(subject, tmp_path):  # noqa: F811
    subject.spec = with_limits(subject.spec, memory_mb=128)
    origin = subject.boot()
    subject.sh("echo scratch > /tmp/file")
    subject.snapshot(tmp_path)
    subject.stop()
    subject.create(with_limits(subject.spec, memory_mb=512), origin)
    subject.restore(tmp_path)
    subject.greet(512 * MIB)
    assert subject.sh(f"{ALLOCATE} && cat /tmp/file") == "scratch"


@pytest.mark.parametrize("subject", soak("microvm"), indirect=True)
def test_a_machine_changes_its_cpu_quota_live_and_boots_with_a_larger_disk(subject):  # noqa: F811
    subject.boot()
    subject.resize(with_limits(subject.spec, cpus=0.5))
    cgroup = subject.runtime._machine(subject.id).cgroup
    quota = next(path for path in map(cgroup._file, ("cpu.max", "cpu.cfs_quota_us")) if path.exists())
    assert quota.read_text().split()[0] == "50000"
    subject.sh("echo written > file; sync")
    subject.stop()
    subject.spec = with_limits(subject.spec, disk_mb=256)
    subject.boot()
    assert subject.sh("fallocate -l 150M big && cat file") == "written"
