"""A host has one cgroup version, and the other tests use it. These check both against a folder."""

import pytest

from runtimes.contract import Unsupported
from runtimes.drivers import cgroups


def test_version_2_limits(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpuset cpu io memory pids\n")
    folder = tmp_path / "parent/child"
    folder.mkdir(parents=True)
    (folder / "memory.swap.max").touch()
    group = cgroups.detect(tmp_path).group("/parent/child")
    group.create(cpus=0.5, memory_bytes=1000, tasks=10)
    group.set_frozen(True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "cpu.max": "50000 100000",
        "memory.max": "1000",
        "memory.swap.max": "0",
        "pids.max": "10",
        "cgroup.freeze": "1",
    }
    assert (folder.parent / "cgroup.subtree_control").read_text() == "+cpu +memory +pids +cpuset"


def test_a_missing_controller_is_refused_with_its_name(tmp_path):
    for name in ("cpu", "cpuacct", "memory", "pids"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cgroup.procs").touch()
    with pytest.raises(Unsupported, match="controllers freezer are not available"):
        cgroups.detect(tmp_path)
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    with pytest.raises(Unsupported, match="controllers memory are not available"):
        cgroups.detect(tmp_path)
